"""Run a program with its own hostname and file tree, without root: `python isolate.py SPEC ARGUMENT...`.

SPEC is JSON: `program`, `root` (an empty folder), `hostname` (null keeps the machine's) and `mounts` (path
inside to path outside). This does what `unshare --user --map-root-user --uts --mount`, some bind mounts and
chroot would, in one short-lived interpreter that needs only the standard library.
"""

import ctypes
import json
import os
import socket
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWUSER = 0x00020000, 0x04000000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
FROM_HOST = ("/dev", "/proc", "/sys", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/hosts")


def enter(root: str, hostname: str | None, mounts: dict[str, str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int, what: str) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)

    def mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
        check(libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None), target)

    user, group = os.geteuid(), os.getegid()
    check(libc.unshare(CLONE_NEWUSER | CLONE_NEWUTS | CLONE_NEWNS), "unshare")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    if hostname:
        socket.sethostname(hostname)
    mount("none", "/", None, MS_REC | MS_PRIVATE)
    mount("tmpfs", root, b"tmpfs", 0)
    Path(root, "tmp").mkdir()
    # Sorted, so that a mount inside another comes after it.
    for inside, outside in sorted(mounts.items()):
        target = Path(root + inside)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.mkdir() if Path(outside).is_dir() else target.touch()
        mount(outside, str(target), None, MS_BIND | MS_REC)
    os.chroot(root)
    os.chdir("/")


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    program = f"/.sandbox/{Path(spec['program']).name}"
    shared = {path: path for path in FROM_HOST if Path(path).exists()}
    enter(spec["root"], spec["hostname"], {**shared, **spec["mounts"], program: spec["program"]})
    os.execv(program, [program, *sys.argv[2:]])
