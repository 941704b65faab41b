"""Which address to bind, which to advertise, and how to reach the scheduler."""

import errno
import fcntl
import ipaddress
import socket
import struct
import threading
import time

from psrt.config import Config
from psrt.errors import SetupError
from psrt.log import logger

_SIOCGIFADDR = 0x8915
_RESOLVE_RETRY_SECONDS = 1.0


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def host_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _literal(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _literal(host)
    return address.is_loopback if address else host.lower() == "localhost"


def seen_from(advertised: str, root: str) -> str:
    """A server that reaches the scheduler over loopback is on the host at which the job began."""
    return root if is_loopback(advertised) and not is_loopback(root) else advertised


def resolve(host: str) -> str:
    """Prefers IPv4. Raises OSError."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(errno.EINVAL, "not a valid host name") from error
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def scheduler_address(config: Config, deadline: float) -> str:
    """Keeps trying, because a cluster's DNS may learn the name only once the scheduler is up."""
    warned = False
    while True:
        try:
            return resolve(config.scheduler_host)
        except OSError as error:
            problem = f"cannot resolve DMLC_PS_ROOT_URI={config.scheduler_host!r} ({error.strerror})"
        if time.monotonic() + _RESOLVE_RETRY_SECONDS > deadline:
            raise SetupError(f"{problem}; gave up after {config.start_timeout:g} s (PSRT_START_TIMEOUT)")
        if not warned:
            logger.warning("%s; still trying", problem)
            warned = True
        threading.Event().wait(_RESOLVE_RETRY_SECONDS)


def interface_address(name: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode(errors="replace")))
        except OSError:
            names = ", ".join(known for _, known in socket.if_nameindex())
            raise SetupError(
                f"DMLC_INTERFACE is {name!r}, which has no IPv4 address here; the interfaces are {names}"
            ) from None
    return socket.inet_ntoa(reply[20:24])


def route_to(address: str) -> str:
    """This host's address on the way to `address`. Connecting a datagram socket sends nothing."""
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def advertised_address(config: Config, scheduler: str) -> str:
    try:
        if config.node_host:
            return resolve(config.node_host)
        return interface_address(config.interface) if config.interface else route_to(scheduler)
    except OSError as error:
        if config.node_host:
            raise SetupError(f"cannot resolve DMLC_NODE_HOST={config.node_host!r} ({error.strerror})") from None
        raise SetupError(f"no route to the scheduler, DMLC_PS_ROOT_URI={scheduler} ({error.strerror})") from None


def listen(address: str, port: int, variable: str, everywhere: bool = False) -> socket.socket:
    """Binds all interfaces if `address` is not this host's, as behind a service address or NAT."""
    family = _family(address)
    try:
        place, takes_both = ("" if everywhere else address, port), address == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(place, family=family, backlog=4096, dualstack_ipv6=takes_both)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL and not everywhere:
            logger.warning("%s is not an address of this host, so listening on all interfaces", address)
            return listen(address, port, variable, everywhere=True)
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} ({variable}) is already in use on this host: stop what holds it, or choose another"
            ) from None
        raise SetupError(f"cannot listen on {host_port(address, port)} ({variable}): {error.strerror}") from None


def scheduler_listener(config: Config) -> socket.socket:
    host = config.scheduler_host
    named = not _literal(host) and not is_loopback(host)
    try:
        address = resolve(host)
    except OSError:  # it may turn out to have either kind of address
        return listen(
            "::" if socket.has_dualstack_ipv6() else "0.0.0.0", config.scheduler_port, "DMLC_PS_ROOT_PORT", True
        )
    # A name may lead to loopback here (Debian's /etc/hosts) and to a real interface elsewhere.
    return listen(address, config.scheduler_port, "DMLC_PS_ROOT_PORT", config.bind_everywhere or named)


def server_listener(config: Config, advertised: str) -> socket.socket:
    # Remote workers reach a server that has only a loopback route to a named scheduler at that name.
    beside_named_scheduler = (
        is_loopback(advertised)
        and not is_loopback(config.scheduler_host)
        and not (config.node_host or config.interface)
    )
    return listen(advertised, config.port, "DMLC_PORT", config.bind_everywhere or beside_named_scheduler)
