"""Measures a running job for the planner. Every rank takes part, between two steps.

Only reduced values decide what happens next, and no shape depends on the number of ranks, so all make the same calls.
"""

import dataclasses
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from psrt.cuda.machine import Machine
from psrt.observe.recorder import clock_identity
from psrt.planner import speeds
from psrt.planner.costs import PAYLOAD_SHARE, link_bytes
from psrt.planner.profile import Cluster, CodecFacts, Gradient, Hardware, Speed
from psrt.torch import _compat
from psrt.torch._lockstep.stock import Stock
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents
from psrt.torch._tuning.gpu_probes import GpuProbes
from psrt.torch._tuning.step_clock import STEPS_KEPT, StepClock

_PROBE_SECONDS = 0.25  # a shorter round shows more of the busy CPUs and the last partition than of the link
_FIRST_PROBE_BYTES, _MAX_PROBE_BYTES = 1 << 18, 1 << 26
_BRIEF_SECONDS, _BRIEF_BYTES_PER_SERVER = 0.07, 1 << 14  # fewer would load the servers unevenly
_GLANCE_SHARE, _MAX_GLANCE_BYTES = 32, 1 << 22
_SMALL_TENSORS, _SMALL_ELEMENTS = 32, 256
_MAX_CORES = 4096
_STOCK_PROBE_SECONDS = 0.1
_UNLIMITED_RATE = 1e15


class Speeds(NamedTuple):
    """What does not change with the network. Rates are in bytes a second, and 0 where no GPU measured them."""

    codecs: Mapping[str, CodecFacts]
    host_rate: float
    local_rate: float

    def applied_to(self, hardware: Hardware, device: torch.device) -> Hardware:
        hardware = dataclasses.replace(hardware, local_rate=self.local_rate or self.codecs["none"].cpu.decode)
        if device.type == residents.DEVICE_TYPE:
            return dataclasses.replace(hardware, host_rate=self.host_rate or hardware.host_rate)
        return dataclasses.replace(
            hardware, device="cpu", training_cores=hardware.training_cores * torch.get_num_threads()
        )


class Survey:
    def __init__(self, table: Table, brief: bool = False) -> None:
        """A `brief` one takes fewer and shorter readings, for links on which each is slow."""
        self._brief = brief
        self._table, self._group = table, table.holders
        self._engine = table.engine

    def _exchange(self, what: str, tensors: Sequence[torch.Tensor], op: str) -> None:
        prefix, group = f"{self._table.holders_prefix}/(auto: {what}", self._group
        group.start([group.reduce(f"{prefix} {i})", t, t, op) for i, t in enumerate(tensors)], None).wait()

    def reduce(self, what: str, values: Any, op: str = "max") -> NDArray[np.float64]:
        array = np.array(values, np.float64)
        self._exchange(what, [torch.from_numpy(array)], op)
        return array

    def _timed(self, what: str, tensors: Sequence[torch.Tensor], op: str = "mean") -> tuple[float, float]:
        """The ranks' seconds, and their processes' CPU time."""
        if not self._brief:  # there, the last reading's own reduction has lined the ranks up
            self.reduce("start", [0])
        started, cpu = time.perf_counter(), time.process_time()
        self._exchange(what, tensors, "mean")
        seconds, cpu_seconds = self.reduce("times", [time.perf_counter() - started, time.process_time() - cpu], op)
        return float(seconds), float(cpu_seconds)

    def members(self) -> Cluster:
        """Without the links."""
        machines, roster = self._engine.topology.machines_of(self._group.ranks), self._engine.observer.roster
        assert roster is not None
        spare = sum(server.address not in roster.machine_addresses for server in roster.servers)
        return Cluster(len(machines), max(map(len, machines.values())), len(roster.servers), spare)

    def network(self) -> tuple[Cluster, Hardware]:
        """Times dense rounds, which grow until the link's rate is all that they show."""
        cluster = self.members()
        small = torch.zeros(_SMALL_TENSORS, _SMALL_ELEMENTS, dtype=torch.float32, device="cpu")
        slowest = "max" if self._brief else "mean"  # without lining up, only one rank may see a distant host's delay
        latency = min(self._timed("latency", [small[0]], slowest)[0] for _ in range(3 - self._brief))
        tensor_seconds = (
            min(self._timed("small", list(small))[1] for _ in range(1 if self._brief else 3)) / _SMALL_TENSORS
        )
        length, timings = self._brief_probes(latency, cluster.servers) if self._brief else self._long_probes()
        seconds, cpu_seconds = np.min(timings, axis=0).tolist()
        load = max(float(link_bytes(cluster, np.array(1.0), np.array(1.0))), 0.5) * length
        bandwidth = 8 * load / PAYLOAD_SHARE / max(seconds - latency, seconds / 2)
        hardware = dataclasses.replace(
            self._hardware(cluster.gpus),
            transport_rate=length / cluster.gpus / max(cpu_seconds, 1e-6),
            tensor_seconds=tensor_seconds,
        )
        return dataclasses.replace(cluster, bandwidth=bandwidth, latency=latency), hardware

    def _probe(self, length: int) -> tuple[float, float]:
        return self._timed("probe", [torch.zeros(length // 4, dtype=torch.float32, device="cpu")])

    def gradient_bytes(self) -> int:
        trained = (p for p in self._table.names if p.requires_grad and not torch.nn.parameter.is_lazy(p))
        return int(self.reduce("bytes", [sum(_compat.local_part(p).nbytes for p in trained)])[0])

    def dense_seconds(self) -> float:
        """For a step's gradients to travel uncompressed, going by a small part of as many bytes."""
        nbytes = self.gradient_bytes()
        if (length := min(nbytes // _GLANCE_SHARE, _MAX_GLANCE_BYTES)) < _BRIEF_BYTES_PER_SERVER:
            return 0.0
        latency = self._probe(4)[0]
        return (min(self._probe(length)[0] for _ in range(2)) - latency) * nbytes / length

    def _long_probes(self) -> tuple[int, list[tuple[float, float]]]:
        length = _FIRST_PROBE_BYTES
        while (first := self._probe(length))[0] < _PROBE_SECONDS and length < _MAX_PROBE_BYTES:
            length *= 4 if first[0] < _PROBE_SECONDS / 3 and 4 * length <= _MAX_PROBE_BYTES else 2
        return length, [first, self._probe(length), self._probe(length)]

    def _brief_probes(self, latency: float, servers: int) -> tuple[int, list[tuple[float, float]]]:
        """As short as a fragment's round, since a longer burst overflows a slow link's queue and times its losses."""
        length, enough = servers * _BRIEF_BYTES_PER_SERVER, max(_BRIEF_SECONDS, latency)
        while (seconds := self._probe(length)[0] - latency) < 0.6 * enough and length < _MAX_PROBE_BYTES:
            length = min(_MAX_PROBE_BYTES, int(length * enough / max(seconds, enough / 6)))
        # Those so far have used up any burst that the link allows.
        return length, [self._probe(length), self._probe(length)]

    def _hardware(self, gpus: int) -> Hardware:
        """Of the first rank's machine. A core counts once, however many ranks may use it."""
        config, host, own = self._engine.config, zlib.crc32(clock_identity().encode()), np.zeros(_MAX_CORES)
        if self.reduce("host", [host * (self._group.position == 0)])[0] == host:
            own[[core % _MAX_CORES for core in os.sched_getaffinity(0)]] = 1
        users = self.reduce("cores", own, "sum")
        share = self.reduce("share", [(own / np.maximum(users, 1)).sum() * (self._group.position == 0)])[0] or 1.0
        return Hardware(
            cores=gpus * float(share),
            training_cores=float(gpus),
            codec_threads=max(1, config.codec_threads),
            server_threads=config.server_threads,
        )

    def speeds(self, specs: Sequence[str], device: torch.device, machine: Machine | None) -> Speeds:
        facts, probes = [speeds.measure(spec) for spec in specs], GpuProbes(self._table, machine, device)
        paces = self.reduce("codecs", [(1 / each.cpu.encode, 1 / each.cpu.decode) for each in facts], "mean")
        own = np.array([probes.codec(spec) for spec in specs])
        # A rank without kernels counts as having very slow ones, and the plan is for the slowest rank.
        gpu_paces = self.reduce("kernels", np.where(own > 0, own, np.inf))
        host, inside = self.reduce("copies", [probes.host(), probes.inside()]).tolist()
        codecs = {
            spec: CodecFacts(
                each.error, Speed(*(1 / cpu).tolist()), Speed(*(1 / gpu).tolist()) if np.isfinite(gpu).all() else None
            )
            for spec, each, cpu, gpu in zip(specs, facts, paces, gpu_paces, strict=True)
        }
        if self._table.shard and host and not inside:  # FSDP's own reduction is part of its backward
            inside = 1 / _UNLIMITED_RATE
        return Speeds(codecs, host and 1 / host, inside and 1 / inside)

    def stock_seconds(self, stock: Stock, cluster: Cluster, nbytes: int) -> float:
        """For the script's own all-reduce to carry so many bytes, going by a probe."""
        on_link = cluster.bandwidth / 8 * _STOCK_PROBE_SECONDS / (cluster.gpus if self._table.shard else 1)
        probe = torch.zeros(
            int(min(nbytes, on_link, _MAX_PROBE_BYTES)) // 4 + 1, dtype=torch.float32, device=stock.place
        )
        timings = []
        for values in (probe[:1], probe[:1], probe):  # the first may connect
            started = time.perf_counter()
            dist.all_reduce(values, group=stock.group)
            values[0].item()  # waits for a GPU
            timings.append(time.perf_counter() - started)
        _, latency, seconds = self.reduce("stock", timings, "min").tolist()
        return float(latency + max(0.0, seconds - latency) * nbytes / probe.nbytes)

    def gradients(self, clock: StepClock) -> tuple[list[Gradient], dict[str, float]]:
        """The slowest rank's ready times in a usual step, and by name how much of the exchange was over by then."""
        parameters = self._table.in_name_order()
        own = np.zeros((STEPS_KEPT, len(parameters), 2))
        for row, step in zip(own[::-1], clock.readings()[::-1], strict=False):
            row[:] = [step.get(parameter, (0.0, 0.0)) for parameter in parameters]
        readings = dict(zip(parameters, self.reduce("ready times", own).transpose(1, 0, 2), strict=True))
        found, progress = [], {}
        for parameter in self._table.names:
            of_steps = readings[parameter]
            if len(sent := of_steps[of_steps[:, 0] > 0]):
                name, (_, dtype, shape, *_) = self._table.own_name(parameter), self._table.tensor(parameter)
                ready, progress[name] = np.median(sent, axis=0).tolist()
                if self._table.shard:  # a machine's shards share its link
                    shape = tuple(parameter.shape)
                found.append(Gradient(name, shape, ready, dtype))
        return found, progress
