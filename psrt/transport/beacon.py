"""How `psrt status` and newcomers find the jobs of this host without being told an address.

A worker binds an abstract socket whose name holds the scheduler's endpoint. Nothing listens on it, and the kernel
removes it with the process.
"""

import contextlib
import hashlib
import os
import re
import socket
from pathlib import Path

_PREFIX = "psrt-job"


def light(endpoint: str, prefix: str = _PREFIX) -> socket.socket:
    beacon = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    with contextlib.suppress(OSError):
        beacon.bind(f"\0{prefix}|{os.getpid()}|{endpoint}")
    return beacon


def _successor_prefix(root: str) -> str:
    return f"psrt-moved-{hashlib.blake2b(root.encode(), digest_size=8).hexdigest()}"


def light_for_successor(root: str, endpoint: str) -> socket.socket:
    return light(endpoint, _successor_prefix(root))


def successors(root: str) -> list[str]:
    """Where processes of this host have followed the job that began at `root`."""
    return sorted(_find(_successor_prefix(root)))


def _holds(pid: str, inode: str) -> bool:
    """Anyone may bind any name, so believe only a process of this user that has the socket open."""
    descriptors = Path("/proc", pid, "fd")
    with contextlib.suppress(OSError):
        if os.getuid() == descriptors.stat().st_uid:
            for descriptor in descriptors.iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(descriptor) == f"socket:[{inode}]":
                        return True
    return False


def jobs() -> dict[str, int]:
    """By scheduler endpoint, one of the job's processes."""
    return _find(_PREFIX)


def _find(prefix: str) -> dict[str, int]:
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return {}
    found = re.findall(rf"(\d+) @{prefix}\|(\d+)\|(\S+)$", table, re.MULTILINE)
    return {endpoint: int(pid) for inode, pid, endpoint in found if _holds(pid, inode)}


def access_variables(pid: int) -> dict[str, str]:
    """What the job's launcher gave the process to get in with. `psrt run` makes up a token that nobody sees."""
    try:
        entries = Path("/proc", str(pid), "environ").read_bytes().split(b"\0")
    except OSError:
        return {}
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name in ("PSRT_TOKEN", "PSRT_ENCRYPT")}
