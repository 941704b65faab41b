"""How `psrt status` finds the jobs of this host without being told an address.

A worker binds an abstract socket whose name holds the scheduler's endpoint. Nothing listens on it, and the kernel
removes it with the process.
"""

import contextlib
import os
import re
import socket
from pathlib import Path

_PREFIX = "psrt-job"


def light(endpoint: str) -> socket.socket:
    beacon = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    with contextlib.suppress(OSError):
        beacon.bind(f"\0{_PREFIX}|{os.getpid()}|{endpoint}")
    return beacon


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
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return {}
    found = re.findall(rf"(\d+) @{_PREFIX}\|(\d+)\|(\S+)$", table, re.MULTILINE)
    return {endpoint: int(pid) for inode, pid, endpoint in found if _holds(pid, inode)}


def access_variables(pid: int) -> dict[str, str]:
    """What the job's launcher gave the process to get in with. `psrt run` makes up a token that nobody sees."""
    try:
        entries = Path("/proc", str(pid), "environ").read_bytes().split(b"\0")
    except OSError:
        return {}
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if name in ("PSRT_TOKEN", "PSRT_ENCRYPT")}
