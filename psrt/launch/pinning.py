"""Which cores each worker process gets. Pinning is an optimisation, so nothing here fails a launch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from psrt.config import Config
from psrt.log import listing, logger

Cpus = frozenset[int]


def _select(text: str, allowed: Cpus) -> Cpus:
    """Those of `allowed` that a list such as `1,4-5` names. Raises ValueError."""
    spans = []
    for item in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        span = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", item)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise ValueError(f"{item!r} is not a core or a range of cores")
        spans.append(range(int(span[1]), int(span[2] or span[1]) + 1))
    return frozenset(cpu for cpu in allowed if any(cpu in span for span in spans))


def _groups(system: Path, pattern: str, allowed: Cpus) -> list[Cpus]:
    """The sets that the kernel lists, or none unless they cover `allowed` exactly."""
    try:
        groups = {_select(path.read_text(), allowed) for path in system.glob(pattern)} - {frozenset()}
    except (OSError, ValueError):
        return []
    return sorted(groups, key=min) if sorted(cpu for group in groups for cpu in group) == sorted(allowed) else []


def _deal(items: Sequence[Cpus], count: int) -> list[Cpus]:
    bounds = [len(items) * index // count for index in range(count + 1)]
    return [frozenset().union(*items[bounds[index] : bounds[index + 1]]) for index in range(count)]


def _divide(allowed: Cpus, count: int, system: Path) -> list[Cpus]:
    """No share straddles NUMA nodes unless it has whole ones, and none splits a core's threads unless it must."""
    nodes = _groups(system, "node/node*/cpulist", allowed) or [allowed]
    if count <= len(nodes):
        return _deal(nodes, count)
    tenants = dict.fromkeys(nodes, 0)
    for _ in range(count):
        tenants[max(nodes, key=lambda node: len(node) / (tenants[node] + 1))] += 1
    shares = []
    for node, number in tenants.items():
        cores = _groups(system, "cpu/cpu*/topology/thread_siblings_list", node)
        if number:
            shares += _deal(cores if len(cores) >= number else [frozenset([cpu]) for cpu in sorted(node)], number)
    return shares


def _without_blacklist(text: str, allowed: Cpus) -> Cpus:
    try:
        if remaining := allowed - _select(text, allowed):
            return remaining
        raise ValueError("it leaves no core")
    except ValueError as error:
        logger.warning("ignoring BYTEPS_CPU_BLACKLIST=%r: %s", text, error)
        return allowed


def _stated_shares(text: str, allowed: Cpus, count: int) -> list[Cpus]:
    try:
        shares = [_select(part, allowed) for part in text.rstrip(":").split(":")][:count]
        if len(shares) < count:
            raise ValueError(f"it has cores for {len(shares)} of {count} processes; put a colon between processes")
        if unserved := [index for index, share in enumerate(shares) if not share]:
            raise ValueError(
                f"it gives {listing('local rank', unserved)} none of the usable {listing('core', allowed)}"
            )
    except ValueError as error:
        logger.warning("ignoring BYTEPS_VISIBLE_CPU_CORES=%r: %s", text, error)
        return []
    return shares


def core_shares(
    settings: Config,
    workers: int,
    servers: int = 0,
    allowed: Cpus | None = None,
    system: Path = Path("/sys/devices/system"),
) -> list[Cpus]:
    """The CPUs for each of `workers` processes, out of this process's own. Servers are counted, but not pinned."""
    allowed = allowed or frozenset(os.sched_getaffinity(0))
    if not settings.pins_cores:
        return [allowed] * workers
    allowed = _without_blacklist(settings.avoided_cores, allowed)
    if settings.visible_cores and (stated := _stated_shares(settings.visible_cores, allowed, workers)):
        return stated
    return [allowed] * workers if len(allowed) < workers + servers else _divide(allowed, workers, system)
