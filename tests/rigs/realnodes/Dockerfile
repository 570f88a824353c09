# The images that the tests need beside Planekeeper's own. The context is the site's folder.

FROM scratch AS python
COPY --chown=0:0 base /
ENV PATH=/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8 PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels

FROM scratch AS pause
COPY --chown=0:0 root/usr/bin/catatonit /pause
USER 65535:65535
ENTRYPOINT ["/pause", "-P"]

FROM scratch AS kubernetes
ARG PROGRAM
COPY --chown=0:0 root/usr/local/bin/${PROGRAM} /usr/local/bin/
# It needs no library, but it does name a loader.
COPY --chown=0:0 root/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 /lib64/
ENV PATH=/usr/local/bin

FROM localhost/python:1 AS sandbox-kms
RUN python -m pip install --quiet --no-cache-dir --target=/plugin cryptography grpcio protobuf
COPY --chown=0:0 root/usr/bin/catatonit plugin/kms_plugin.py plugin/kms-plugin.sh /plugin/
# As a container's first process Python would ignore SIGTERM, on which real plugins exit.
ENTRYPOINT ["/plugin/catatonit", "--", "sh", "/plugin/kms-plugin.sh"]
