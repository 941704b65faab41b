"""Test hosts: network namespaces, each on a shaped link to one bridge. Needs root and iproute2."""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
# A larger burst would let a compressed step cross for free.
_BURST_SECONDS, _LONGEST_BURST_SECONDS = 0.002, 0.0025
# tbf cuts up an offloaded 64 KiB packet that exceeds the burst, and that work would be what a benchmark measured.
_OFFLOADED_PACKET_BYTES = 70_000


def bits_per_second(text: str) -> float | None:
    """'100mbit', '1 Gbit/s', or 'unshaped' for None."""
    if text.lower() == "unshaped":
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg])(?:bit(?:/s)?|bps)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a rate such as 100mbit or 1gbit")
    return float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9}[match[2]]


def available() -> bool:
    if os.geteuid() or not shutil.which("ip") or not shutil.which("tc"):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def bytes_transmitted() -> int:
    """By the test host that this process runs on, with all protocol headers."""
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *arguments: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *arguments]

    def ignore(self, other: "Host") -> None:
        _run(f"ip -n {self.namespace} route add blackhole {other.address}/32")

    def unplug(self) -> None:
        _run(f"ip -n {self.namespace} link set {INTERFACE} down")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _burst_bytes(rate: float) -> int:
    least = _OFFLOADED_PACKET_BYTES if rate / 8 * _LONGEST_BURST_SECONDS >= _OFFLOADED_PACKET_BYTES else 4000
    return max(int(rate / 8 * _BURST_SECONDS), least)


@contextlib.contextmanager
def shaped_hosts(count: int, rate: float | None) -> Iterator[list[Host]]:
    if not available():
        raise SystemExit("the test network needs root, and the ip and tc commands of iproute2")
    switch = f"psrt-{secrets.token_hex(3)}"
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with contextlib.ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            cleanup.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        for index, host in enumerate(hosts):
            port = f"port{index}"
            _run(f"ip -n {switch} link add {port} type veth peer name {INTERFACE} netns {host.namespace}")
            _run(f"ip -n {switch} link set {port} master bridge0 up")
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            _run(f"ip -n {host.namespace} link set {INTERFACE} up")
            _run(f"ip -n {host.namespace} link set lo up")
            for namespace, device in ((switch, port), (host.namespace, INTERFACE)) if rate else ():
                burst = _burst_bytes(rate or 0)
                _run(f"tc -n {namespace} qdisc add dev {device} root tbf rate {rate:.0f}bit burst {burst} latency 50ms")
        yield hosts
