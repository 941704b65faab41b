"""Measures a running job for the planner. Every rank takes part, between two steps.

Only reduced values decide what happens next, and no shape depends on the number of ranks, so all make the same calls.
"""

import dataclasses
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from psrt.compression.layout import layout_of
from psrt.cuda.timing import codec_seconds
from psrt.observe.recorder import clock_identity
from psrt.planner import speeds
from psrt.planner.costs import PAYLOAD_SHARE, link_bytes
from psrt.planner.profile import Cluster, CodecFacts, Gradient, Hardware, Speed
from psrt.torch._auto.step_clock import STEPS_KEPT, StepClock
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._runtime import residents

_PROBE_SECONDS = 0.25  # a shorter round shows more of the busy CPUs and the last partition than of the link
_FIRST_PROBE_BYTES, _MAX_PROBE_BYTES = 1 << 18, 1 << 26
_BRIEF_SECONDS, _BRIEF_BYTES_PER_SERVER = 0.07, 1 << 14  # fewer would load the servers unevenly
_SMALL_TENSORS, _SMALL_ELEMENTS = 32, 256
_MAX_CORES = 4096
_GPU_SAMPLE_SHAPE = 4096, 1024


def training_on(device: torch.device, hardware: Hardware, codecs: Mapping[str, CodecFacts]) -> Hardware:
    if device.type == residents.DEVICE_TYPE:
        return hardware
    threads, copy_rate = hardware.training_cores * torch.get_num_threads(), codecs["none"].cpu.decode
    return dataclasses.replace(hardware, device="cpu", training_cores=threads, local_rate=copy_rate)


class Survey:
    def __init__(self, gradients: Gradients, brief: bool = False) -> None:
        """A `brief` one takes fewer and shorter readings, for links on which each is slow."""
        self._brief = brief
        self._gradients, self._group = gradients, gradients.holders
        self._engine = gradients.group.engine

    def _exchange(self, what: str, tensors: Sequence[torch.Tensor], op: str) -> None:
        prefix, group = f"{self._gradients.holders_prefix}/(auto: {what}", self._group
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

    def _gpu_paces(self, spec: str, device: torch.device) -> tuple[float, float]:
        """Seconds for a byte to encode and to decode, or zeros if the codec cannot run on the device."""
        layout = layout_of("float32", _GPU_SAMPLE_SHAPE, "mean", spec)
        if device.type != residents.DEVICE_TYPE or not layout.lossy or layout.missing_kernel:
            return 0.0, 0.0
        # A generator of its own, or measuring would change the training's random numbers.
        sample = torch.randn(_GPU_SAMPLE_SHAPE, generator=torch.Generator(), dtype=torch.float32, device="cpu").to(
            device
        )
        if (resident := residents.resident(self._engine, sample, sample)) is None:
            return 0.0, 0.0
        encode, decode, _ = codec_seconds(resident.pipeline.device, layout, resident.source, repeats=3)
        return encode / sample.nbytes, decode / sample.nbytes

    def codecs(self, specs: Sequence[str], device: torch.device) -> dict[str, CodecFacts]:
        facts = [speeds.measure(spec) for spec in specs]
        paces = self.reduce("codecs", [(1 / each.cpu.encode, 1 / each.cpu.decode) for each in facts], "mean")
        gpu_paces = self.reduce("kernels", [self._gpu_paces(spec, device) for spec in specs])
        return {
            spec: CodecFacts(each.error, Speed(*(1 / cpu).tolist()), Speed(*(1 / gpu).tolist()) if gpu.all() else None)
            for spec, each, cpu, gpu in zip(specs, facts, paces, gpu_paces, strict=True)
        }

    def gradients(self, clock: StepClock) -> tuple[list[Gradient], dict[str, float]]:
        """The slowest rank's ready times in a usual step, and by name how much of the exchange was over by then."""
        parameters = self._gradients.in_name_order()
        own = np.zeros((STEPS_KEPT, len(parameters), 2))
        for row, step in zip(own[::-1], clock.readings()[::-1], strict=False):
            row[:] = [step.get(parameter, (0.0, 0.0)) for parameter in parameters]
        readings = dict(zip(parameters, self.reduce("ready times", own).transpose(1, 0, 2), strict=True))
        found, progress = [], {}
        # On a CPU, the kernel's work on dense traffic slows most steps' backward by more than the model takes out.
        is_disturbed = clock.device.type != residents.DEVICE_TYPE and self._gradients.choice.rules.text == "none"
        usual = np.min if is_disturbed else np.median
        for parameter in self._gradients.names:
            of_steps = readings[parameter]
            if len(sent := of_steps[of_steps[:, 0] > 0]):
                name, (_, dtype, shape, *_) = self._gradients.own_name(parameter), self._gradients.tensor(parameter)
                ready, progress[name] = usual(sent, axis=0).tolist()
                if self._gradients.shard:  # a machine's shards share its link
                    shape = tuple(parameter.shape)
                found.append(Gradient(name, shape, ready, dtype))
        return found, progress
