"""A config's bytes name its revision, so one changed byte restarts every apiserver."""

import base64

from hypothesis import example, given
from hypothesis import strategies as st

from service.keys import config
from service.keys.key import PLAINTEXT, Key

CONFIG = """\
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- providers:
  - secretbox:
      keys:
      - name: {name}
        secret: {secret}
  - identity: {{}}
  resources:
  - secrets
"""


@given(st.binary(min_size=6, max_size=6), st.binary(min_size=32, max_size=32))
@example(bytes(6), base64.b64decode("0" * 43 + "="))
@example(bytes(6), base64.b64decode("+1e3" + "0" * 39 + "="))
def test_a_generated_key_is_never_quoted_and_is_read_back(name, secret):
    key = Key("secretbox", f"key-{name.hex()}", secret)
    written = config.write({"secrets": (key, PLAINTEXT)})
    assert written.decode() == CONFIG.format(name=key.name, secret=base64.b64encode(secret).decode())
    assert config.parse(written) == {"secrets": (key, PLAINTEXT)}
