"""The network interface that a script has chosen for NCCL or Gloo."""

import contextlib
import socket
from collections.abc import Iterable, Mapping

from psrt.errors import SetupError
from psrt.transport import addresses


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """In NCCL's syntax: a list of prefixes, or of whole names after `=`, or of either to leave out after `^`."""
    excludes, is_exact = pattern.startswith("^"), pattern.removeprefix("^").startswith("=")
    wanted = [item.strip().partition(":")[0] for item in pattern.lstrip("^=").split(",") if item.strip()]
    named = [name for item in wanted for name in names if (name == item if is_exact else name.startswith(item))]
    return [name for name in names if name not in named] if excludes else named


def backends_address(environ: Mapping[str, str], routed: str) -> str:
    """`routed` is this host's address on the way to the launcher, which stands if the variables allow it."""
    known = {}
    for _, name in socket.if_nameindex():
        with contextlib.suppress(SetupError):
            if not addresses.is_loopback(address := addresses.interface_address(name)):
                known[name] = address
    nccl, gloo = (environ.get(f"{backend}_SOCKET_IFNAME", "").strip() for backend in ("NCCL", "GLOO"))
    named, allowed = [*matching(known, "" if nccl[:1] == "^" else nccl), *matching(known, f"={gloo}")], [routed]
    if nccl[:1] == "^" and routed in known.values():
        allowed = [known[name] for name in matching(known, nccl)] or allowed
    choices = [known[name] for name in named[:1]] or allowed
    return routed if routed in choices else choices[0]
