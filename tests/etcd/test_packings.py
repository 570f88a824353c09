"""Snapshots as people keep them, and the sealed copies in them."""

import gzip
import io
import os
import random
import struct
import tarfile
import tempfile
import threading
import zipfile
from collections import Counter
from contextlib import suppress

import pytest

from service.etcd import bolt
from service.keys.key import Key
from service.operations import snapshots
from service.operations.errors import BadInput, Impossible
from tests.support.snapshots import COPY, snapshot_of, stored_copy

OLD, NEW = Key("aescbc", "old", bytes(32)), Key("secretbox", "new", bytes(32))


@pytest.fixture(scope="module")
async def plain(tmp_path_factory):
    first = {f"/{guest}/{COPY}": stored_copy(OLD) for guest in ("a", "b/c", "gone")}
    then = {f"/a/{COPY}": stored_copy(NEW), f"/gone/{COPY}": None, f"/d/{COPY}": b"k8s:enc:aescbc:v1:old:"}
    return (await snapshot_of(tmp_path_factory.mktemp("packings"), first, then)).read_bytes()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("snapshot.db")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.fixture(params=["file", "pipe"])
def give(request, tmp_path):
    """Gives the name of a file or a pipe with these pieces."""
    writers = []

    def write(path, pieces):
        with suppress(BrokenPipeError), path.open("wb") as file:
            file.writelines(pieces)

    def give(*pieces):
        path = tmp_path / os.urandom(4).hex()
        if request.param == "file":
            write(path, pieces)
        else:
            os.mkfifo(path)
            writers.append(threading.Thread(target=write, args=(path, pieces), daemon=True))
            writers[-1].start()
        return str(path)

    yield give
    for writer in writers:
        writer.join()


def names_in(name):
    with snapshots.opened(name) as snapshot:
        copies = snapshots.sealed_copies(snapshot)
    return {prefix: [key.name for key in copy.keys.values()] for prefix, copy in copies.items()}


LIVE = {"/a/": ["new"], "/b/c/": ["old"], "/d/": []}


def test_every_packing_gives_the_live_copy_of_each_prefix(plain, give):
    beside = {"backup/": b"", "__MACOSX/._db": b"\0\5\x16\7", "cluster.rkestate": b"{}" * 99}
    for content in (
        plain,
        gzip.compress(plain),
        gzip.compress(plain[:5000]) + gzip.compress(plain[5000:]),
        zipped({"db": plain}, zipfile.ZIP_STORED),
        zipped(beside | {"backup/db": plain}),
    ):
        assert names_in(give(content)) == LIVE


def test_a_pipe_is_kept_in_a_private_file_with_no_name(plain, give, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("spool")))
    with snapshots.opened(name := give(plain)) as snapshot:
        status = os.fstat(snapshot.file.fileno())
        assert not list(folder.iterdir())
        assert snapshot.file.name == name or (status.st_nlink, status.st_mode & 0o777) == (0, 0o600)


def test_one_copy_is_asked_for_by_its_prefix(plain, give):
    with snapshots.opened(give(plain)) as snapshot:
        prefix, copy = snapshots.sealed_copy(snapshot, "b/c")
        assert (prefix, list(copy.keys)) == ("/b/c/", [OLD.id])
        for prefix, error, words in (
            (None, BadInput, "3 guests; pick one with --prefix: /a/, /b/c/, /d/"),
            ("/gone", Impossible, "no sealed copy of the keys under /gone/"),
            ("/c", Impossible, "no sealed copy"),
            ("/d", Impossible, "itself encrypted"),
        ):
            with pytest.raises(error, match=words):
                snapshots.sealed_copy(snapshot, prefix)


def with_pages(plain, pages):
    """Its first page, saying that it is the newest and that the database has so many."""
    start = bytearray(plain[:4096])
    struct.pack_into("<QQ", start, 56, pages, 1 << 40)
    fnv = 0xCBF29CE484222325
    for byte in start[16:72]:
        fnv = (fnv ^ byte) * 0x100000001B3 % (1 << 64)
    struct.pack_into("<Q", start, 72, fnv)
    return bytes(start) + plain[4096:]


def test_what_cannot_be_used_says_why(plain, give):
    locked = bytearray(zipped({"db": plain}))
    locked[locked.rindex(b"PK\1\2") + 8] |= 1
    for content, words in (
        (b"", "it is empty"),
        (gzip.compress(plain)[:-20], "damaged or cut off"),
        (zipped({"db": plain})[:-20], "damaged or cut off"),
        (zipped({"a": plain, "b": plain}), "2 databases; pipe one from `unzip -p`: a, b"),
        (zipped({"notes": b"none"}), "no etcd database"),
        (zipped({"db": plain}, zipfile.ZIP_BZIP2), "kind of zip is not supported"),
        (bytes(locked), "has a password"),
        (gzip.compress(gzip.compress(plain)), "packed twice"),
        (tarred(plain), "tar -xOf"),
        (gzip.compress(with_pages(plain, (128 << 18) + 1)), "larger than the limit of 128 GiB"),
        (with_pages(plain, 128 << 18), "cut off after"),
    ):
        with pytest.raises(BadInput, match=words):
            names_in(give(content))


def test_an_archive_is_not_unpacked_beyond_what_its_start_allows(plain, give, monkeypatch):
    monkeypatch.setattr(bolt, "_MAX_SPARE_BYTES", 1 << 20)
    zeros = [gzip.compress(bytes(1 << 20))] * 8
    # To read as far as the last piece would give another error.
    for start, words in ((b"", "not a file that"), (plain, "added to its end")):
        with pytest.raises(BadInput, match=words):
            names_in(give(gzip.compress(start), *zeros, b"not gzip"))
    with pytest.raises(BadInput, match=r"does not end after|added to its end"):
        names_in(give(plain, bytes(8 << 20)))


def test_a_damaged_archive_gives_the_same_copies_or_our_own_error(plain, tmp_path):
    methods = (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED)
    packed = [gzip.compress(plain), *(zipped({"é": b"", "db": plain}, method) for method in methods)]
    rng, outcomes = random.Random(1), Counter()
    for _ in range(200):
        data = bytearray(rng.choice(packed))
        for _ in range(rng.choice([1, 1, 4])):
            at = rng.choice([rng.randrange(90), -rng.randrange(130), rng.randrange(len(data))])
            data[at] = rng.choice([0, 255, data[at] ^ 1 << rng.randrange(8)])
        (tmp_path / "damaged").write_bytes(data)
        try:
            assert names_in(str(tmp_path / "damaged")) == LIVE
            outcomes["read"] += 1
        except BadInput:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 15
