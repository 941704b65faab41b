"""Hostfiles: one `[user@]host[:ssh_port] [slots=N]` on each line."""

import ipaddress
import json
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from psrt.errors import SetupError

_NAME = r"\w[\w.-]*"
_SSH_PORT, _MOST_LIKELY_SLOTS = 22, 200
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


class Host(NamedTuple):
    name: str
    ssh_port: int | None = None
    user: str | None = None
    slots: int | None = None


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return bool(re.fullmatch(r"[\w:.%-]+", text))


def _number(text: str, what: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= most:
        raise ValueError(f"{what} is {text!r}, but must be a whole number from 1 to {most}")
    return int(text)


def parse_host(text: str) -> Host:
    """Raises ValueError. What it returns can pass for neither an option of ssh nor shell syntax."""
    user, _, address = text.rpartition("@")
    if "@" in text and not re.fullmatch(r"\w[\w.@-]*", user):
        raise ValueError(f"{user!r} is not a user name")
    if _is_ipv6(address):
        head, _, tail = address.rpartition(":")
        if tail.isdecimal() and _is_ipv6(head):
            raise ValueError(f"{address!r} may or may not end in a port: write [{address}] or [{head}]:{tail}")
        return Host(address, None, user or None)
    found = re.fullmatch(rf"(?:\[([^\]]+)\]|({_NAME}))(?::([^:]*))?", address)
    if not found or (found[1] and not _is_ipv6(found[1]) and not re.fullmatch(_NAME, found[1])):
        raise ValueError(f"{address!r} is not one host: write host, host:ssh_port or [IPv6 address]:ssh_port")
    port = None if found[3] is None else _number(found[3], "the ssh port", 65535)
    return Host(found[1] or found[2], port, user or None)


def _parse_line(line: str) -> Host:
    first, *options = re.sub(r"\s*=\s*", "=", line).split()
    if re.fullmatch(rf"\[{_NAME}(:vars|:children)?\]", first) and not _is_ipv6(first[1:-1]):
        raise ValueError(f"{first} looks like a group of an Ansible inventory: list only the hosts, one on each line")
    host = parse_host(first)
    name, port = first.rpartition(":")[0], host.ssh_port or _SSH_PORT
    if port != _SSH_PORT and port <= _MOST_LIKELY_SLOTS and not name.endswith("]"):
        raise ValueError(
            f"{first!r} could give MPICH's count of processes or an ssh port: "
            f"write `{name} slots={port}`, or `{name.removesuffix(host.name)}[{host.name}]:{port}` for the port"
        )
    for option in options:
        key, equals, value = option.lower().partition("=")
        if option.isdecimal():
            raise ValueError(f"{option} could be an ssh port or a count: write {first}:{option} or slots={option}")
        if not equals or key not in ("slots", "max_slots", "max-slots"):
            raise ValueError(f"cannot read {option!r}: a line has one host, and then only slots=N or a # comment")
        if key == "slots":
            if host.slots:
                raise ValueError("slots is given twice")
            host = host._replace(slots=_number(value, "slots", 1024))
    return host


def read_hostfile(path: str, of_workers: bool = False) -> list[Host]:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read the hostfile {path}: {error.strerror}") from None
    # A comment may be in any encoding; in a host name, the replacement character is refused.
    hosts, text = [], data.decode(json.detect_encoding(data), errors="replace").translate(_INVISIBLE)
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        if entry := line.partition("#")[0].strip():
            try:
                hosts.append(_parse_line(entry))
            except ValueError as error:
                raise SetupError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise SetupError(f"the hostfile {path} names no host")
    host, count = Counter(hosts).most_common(1)[0]
    if of_workers and count > 1 and host == Host(host.name):
        raise SetupError(
            f"{path} has {host.name} on {count} lines, as PBS lists a host for each slot: write "
            f"`{host.name} slots={count}` once, or give each line its own slots=N for {count} workers on that host"
        )
    return hosts
