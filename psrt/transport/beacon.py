"""How `psrt status` and newcomers find the jobs of this host without being told an address.

A worker binds an abstract socket whose name holds the scheduler's endpoint. Nothing listens on it, and the kernel
removes it with the process.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import socket
from pathlib import Path

from psrt import _native
from psrt.config import Config

_PREFIX, _KEY_PREFIX = "psrt-job", "psrt-key"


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
    return sorted(dict(_names(_successor_prefix(root))))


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
    return dict(_names(_PREFIX))


def _names(prefix: str) -> list[tuple[str, int]]:
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return []
    found = re.findall(rf"(\d+) @{prefix}\|(\d+)\|(\S+)$", table, re.MULTILINE)
    return [(endpoint, int(pid)) for inode, pid, endpoint in found if _holds(pid, inode)]


class Key:
    """Lets a job's owner in, on this host. The token is in an anonymous file, which no other user can open."""

    def __init__(self, endpoint: str, config: Config, job_key: str) -> None:
        self._file = os.fdopen(_native.anonymous_file(_KEY_PREFIX), "w")
        json.dump({"token": config.token or job_key, "encrypts": config.encrypts}, self._file)
        self._file.flush()
        self._beacon = light(f"{endpoint}|{self._file.fileno()}", _KEY_PREFIX)

    def close(self) -> None:
        self._beacon.close()
        self._file.close()


def with_owners_key(config: Config, endpoint: str) -> Config:
    """Unless it has a token. A host has several addresses, so failing the very endpoint, its port will do."""
    keys = [] if config.token else [(*name.rpartition("|")[::2], pid) for name, pid in _names(_KEY_PREFIX)]
    for place, descriptor, pid in sorted(keys, key=lambda key: key[0] != endpoint):
        if place.rpartition(":")[2] == endpoint.rpartition(":")[2]:
            with contextlib.suppress(OSError, ValueError):  # it has just ended
                return dataclasses.replace(config, **json.loads(Path(f"/proc/{pid}/fd/{descriptor}").read_text()))
    return config
