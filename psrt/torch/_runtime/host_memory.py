"""How much more memory this process may take."""

import re
from pathlib import Path

# A container's limit and what it uses, under cgroups 2 and 1. What it uses includes files that the kernel could drop.
_CONTAINERS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def _number(path: Path, label: str) -> int:
    return int(re.findall(rf"^{label}:?\s+(\d+)", path.read_text(), re.MULTILINE)[0])


def available_bytes() -> int:
    room = [1024 * _number(Path("/proc/meminfo"), "MemAvailable")]
    for folder, limit, used in _CONTAINERS:
        if (path := Path(folder, limit)).exists() and (text := path.read_text().strip()).isdigit():
            room.append(int(text) - _number(Path(folder, "memory.stat"), used))
    return min(room)
