"""Test hosts: network namespaces, each on a shaped link to one bridge. Needs root and iproute2."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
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
    switch: str  # the bridge's namespace
    port: str  # this host's there

    def command(self, *arguments: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *arguments]

    def bytes_sent(self) -> int:
        """With all protocol headers."""
        counter = self.command("cat", f"/sys/class/net/{INTERFACE}/statistics/tx_bytes")
        return int(subprocess.run(counter, check=True, capture_output=True).stdout)

    def ignore(self, other: "Host") -> None:
        _run(f"ip -n {self.namespace} route add blackhole {other.address}/32")

    def shape(self, rate: float) -> None:
        for namespace, device in ((self.switch, self.port), (self.namespace, INTERFACE)):
            limits = f"rate {rate:.0f}bit burst {_burst_bytes(rate)} latency 50ms"
            _run(f"tc -n {namespace} qdisc replace dev {device} root tbf {limits}")

    def unplug(self) -> None:
        """At the switch, so that the host keeps its routes and hears only silence."""
        _run(f"ip -n {self.switch} link set {self.port} nomaster")

    def plug_in(self) -> None:
        _run(f"ip -n {self.switch} link set {self.port} master bridge0")

    def drop_large_packets(self, inbound: bool) -> None:
        """As a tunnel with a smaller MTU does, where ICMP is filtered. tbf passes nothing longer than its burst."""
        namespace, device = (self.switch, self.port) if inbound else (self.namespace, INTERFACE)
        _run(f"tc -n {namespace} qdisc replace dev {device} root tbf rate 10mbit burst 1200 latency 50ms")

    def reset_connections(self) -> None:
        subprocess.run(self.command("ss", "--kill", "--tcp", "state", "established"), check=True, capture_output=True)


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
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}", switch, f"port{index}") for index in range(count)]
    with contextlib.ExitStack() as cleanup:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            cleanup.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        for host in hosts:
            port = host.port
            _run(f"ip -n {switch} link add {port} type veth peer name {INTERFACE} netns {host.namespace}")
            _run(f"ip -n {switch} link set {port} master bridge0 up")
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            _run(f"ip -n {host.namespace} link set {INTERFACE} up")
            _run(f"ip -n {host.namespace} link set lo up")
            if rate:
                host.shape(rate)
        yield hosts


@contextlib.contextmanager
def delayed(host: Host, folder: Path) -> Iterator[None]:
    """Passes the host's link through vde's wirefilter, for `set_delay`. Not every kernel has netem."""
    ip, inside = f"ip -n {host.switch}", ["ip", "netns", "exec", host.switch]
    _run(f"{ip} link add bridge1 up type bridge")
    _run(f"{ip} link set {host.port} master bridge1")
    for tap, bridge in (("near", "bridge1"), ("far", "bridge0")):
        _run(f"{ip} tuntap add {tap} mode tap")
        _run(f"{ip} link set {tap} master {bridge} txqueuelen 10000 up")
    with contextlib.ExitStack() as cleanup:
        for command, made in (
            (["vde_switch", "--hub", "--tap", "near", "--sock", f"{folder}/hub"], folder / "hub/ctl"),
            (["wirefilter", "-v", f"{folder}/hub:tap://far", "-M", f"{folder}/delay"], folder / "delay"),
        ):
            process = subprocess.Popen([*inside, *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            while not made.exists():
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} failed: a delayed link needs vde-switch and vde-wirefilter")
                time.sleep(0.01)
        yield


def set_delay(folder: Path, milliseconds: float) -> None:
    """In each direction."""
    with socket.socket(socket.AF_UNIX) as console:
        console.connect(f"{folder}/delay")
        console.sendall(f"delay {milliseconds:g}\n".encode())
        answer = b""
        while b"Success" not in answer and (more := console.recv(4096)):
            answer += more


def set_congestion_control(host: Host, name: str) -> None:
    _run(f"ip -n {host.namespace} route replace 10.77.0.0/24 dev {INTERFACE} congctl {name}")
