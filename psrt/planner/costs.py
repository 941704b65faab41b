"""The seconds that each way of sending each tensor takes from each part of a machine."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psrt._native import Kind
from psrt.compression.gpu_support import TILE
from psrt.compression.layout import Layout, layout_of
from psrt.compression.noise import Noise, Senders, is_noisy, noise_table, relative_noise
from psrt.compression.rules import applied_spec
from psrt.compression.spec import parse_spec
from psrt.planner.profile import Cluster, Profile
from psrt.protocol.placement import server_shares

Seconds = NDArray[np.float64]

# What tensors queue for. "cores" is all of a machine's, which its ranks and its server share.
RESOURCES = ("engine", "local", "link", "server", "cores")
PAYLOAD_SHARE = 0.93  # of a link's bits, after the headers of Ethernet, IP and TCP and the acknowledgements
_TABLE_BYTES_PER_TILE = 8  # a kernel is told its job, and answers with a report
_TABLE_BYTES_PER_JOB = 192


class Option(NamedTuple):
    codec: str = "none"
    on_gpu: bool = False
    before_reduction: bool = False  # each rank encodes its whole gradient. Modelled only: psrt does not run it


class Costs(NamedTuple):
    """By tensor, or by tensor and option; `queued` has a last axis of RESOURCES."""

    queued: Seconds
    stall: Seconds  # taken from backward, so it delays every later gradient
    own: Seconds  # work on the whole tensor, which its own partitions cannot overlap
    error: Seconds  # its part of the mean over all elements


class Traffic(NamedTuple):
    """By tensor, the bytes that one GPU moves."""

    host: Seconds  # to the host and back
    inside: Seconds  # to the machine's other GPUs


def shares(cluster: Cluster) -> tuple[float, float]:
    """Of all bytes: those of a worker machine that has a server, and those of a spare one."""
    machines = [f"machine {index}" for index in range(cluster.machines)]
    colocated = [machines[index % len(machines)] for index in range(cluster.servers - cluster.spare_servers)]
    hosts = [*dict.fromkeys(colocated), *(f"spare {index}" for index in range(cluster.spare_servers))]
    by_host = server_shares(machines, hosts)
    return by_host[0] if colocated else 0.0, by_host[-1] if cluster.spare_servers else 0.0


def link_bytes(cluster: Cluster, up: Seconds, down: Seconds) -> Seconds:
    """On the busiest link, in its busier direction, for payloads of these sizes."""
    (colocated, spare), n = shares(cluster), cluster.machines
    wider, narrower = np.maximum(up, down), np.minimum(up, down)
    remote, served = 1 - colocated, (n - 1) * colocated
    loads = [max(remote, served) * wider + min(remote, served) * narrower, n * spare * wider]
    if cluster.servers - cluster.spare_servers < n:
        loads.append(wider)
    return np.maximum.reduce(loads)


def _is_paired(layout: Layout, cluster: Cluster) -> bool:
    return cluster.machines == 2 and layout.native.pairs


def _result_bytes(layout: Layout, cluster: Cluster) -> float:
    format = layout.down.format
    if _is_paired(layout, cluster):
        return layout.total_bytes
    if format.kind == Kind.grid:  # a sum of codes is only as wide as the job's ranks need
        width = (cluster.machines * cluster.gpus * (2**format.bits - 1)).bit_length()
        return layout.total_bytes + layout.length * (width - format.bits) / 8
    return layout.total_bytes if layout.down.total_bytes == layout.up.total_bytes else layout.down.total_bytes


def _payloads(profile: Profile, spec: str) -> tuple[NDArray[np.bool_], Seconds, Seconds]:
    """Which tensors the codec applies to, and each one's bytes up and down."""
    codec, sizes = parse_spec(spec), {}
    for dtype, shape in {(tensor.dtype, tensor.shape) for tensor in profile.tensors}:
        applies = len(shape) > 1 and applied_spec(codec, dtype, math.prod(shape), profile.min_compress_bytes) == spec
        layout = layout_of(dtype, shape, "mean", spec if applies else "none")
        sizes[dtype, shape] = layout.lossy, layout.total_bytes, _result_bytes(layout, profile.cluster)
    lossy, up, down_bytes = np.array([sizes[tensor.dtype, tensor.shape] for tensor in profile.tensors], float).T
    return lossy > 0, up, down_bytes


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._elements = np.array([math.prod(tensor.shape) for tensor in profile.tensors], float)
        self._agreement = np.array([tensor.agreement for tensor in profile.tensors], float)
        self.payloads = functools.cache(functools.partial(_payloads, profile))  # by spec

    def traffic(self, option: Option) -> Traffic:
        """The GPUs reduce in fp32 and gather in the tensor's dtype. In between, each has only its share."""
        codec, ranks = parse_spec(option.codec), self._profile.cluster.gpus
        (_, up, down), dense = self.payloads(option.codec), self.payloads("none")[1]
        inside = (up + down if option.before_reduction else 4 * self._elements + dense) * (ranks - 1) / ranks
        if not option.on_gpu:
            is_sent_whole = codec.per_rank or codec.values["clip"]
            return Traffic(dense / (1 if is_sent_whole else ranks) + dense / ranks, inside)
        layout = layout_of("float32", (TILE, TILE), "mean", option.codec)
        blocks, tiles = self._elements / layout.up.format.block, self._elements / TILE
        tables = 2 * _TABLE_BYTES_PER_TILE * tiles + 8 * blocks * layout.down.format.framed
        # Every rank finds thc's ranges for the whole tensor, and gives them to its encoder and its decoder.
        ranges = (3 * 4 * blocks + _TABLE_BYTES_PER_TILE * tiles) * codec.per_rank
        return Traffic((up + down + tables) / ranks + ranges + 2 * _TABLE_BYTES_PER_JOB, inside)

    def table(self, options: Sequence[Option]) -> Costs:
        return Costs(*(np.stack(columns, axis=1) for columns in zip(*map(self.of, options), strict=True)))

    def of(self, option: Option, free: bool = False) -> Costs:
        """Tensors that the codec does not apply to go dense. A `free` codec takes no time."""
        applies, costs, dense = self.payloads(option.codec)[0], self._of(option, free), self._of(Option(), free)
        return Costs(*(np.where(applies, ours.T, theirs.T).T for ours, theirs in zip(costs, dense, strict=True)))

    def _errors(self, spec: str) -> Seconds:
        """A codec's stated error is for gradients with nothing in common, on more than two machines."""
        stated, cluster = np.full_like(self._agreement, self._profile.codecs[spec].error), self._profile.cluster
        if not is_noisy(spec):
            return stated
        noise = Noise(*noise_table([spec], [(TILE, TILE)]))
        senders = Senders(cluster.machines * cluster.gpus, 1 / cluster.machines, is_pair=cluster.machines == 2)
        usual = relative_noise(noise, senders._replace(is_pair=False), np.zeros(1))
        return stated * relative_noise(noise, senders, self._agreement) / usual

    def _of(self, option: Option, free: bool) -> Costs:
        cluster, hardware, facts = self._profile.cluster, self._profile.hardware, self._profile.codecs
        codec, ranks, machines = parse_spec(option.codec), cluster.gpus, cluster.machines
        (_, up, down), dense = self.payloads(option.codec), self.payloads("none")[1]
        payload, zero = (up + down) / 2, np.zeros_like(up)
        values = zero if free else 4 * self._elements
        cpu, on_cuda = facts[option.codec].cpu, hardware.device == "cuda"
        speed = facts[option.codec].gpu if option.on_gpu else cpu
        assert speed is not None

        # A rank encodes its share of the machine's sum. Before the reduction, it also encodes the whole of its own
        # gradient and decodes the whole result, and decodes and encodes again what it passes on.
        passes = 1.0 if codec.per_rank else 1 / ranks + option.before_reduction
        is_paired = _is_paired(layout_of("float32", (TILE, TILE), "mean", option.codec), cluster)
        coding = passes * values * (1 / speed.encode + (1 + is_paired) / speed.decode)
        if option.codec == "none":
            coding = coding / 2  # only the result is copied
        launches = 0 if free else 2 * (1 + option.before_reduction) * hardware.launch_seconds
        gpu, engine = (coding + launches, zero) if option.on_gpu else (zero, coding)
        rounds = 1 + codec.per_rank

        if on_cuda:
            traffic = self.traffic(option)
            local = traffic.inside / hardware.local_rate + traffic.host / hardware.host_rate
        else:
            local = 2 * (payload if codec.per_rank else dense) * (ranks - 1) / ranks / hardware.local_rate
            engine = engine + local

        fold = values * (machines / cpu.decode + 1 / cpu.encode)
        if codec.per_rank or option.codec == "none" or is_paired:
            fold = machines * payload / facts["none"].cpu.decode * (not free)
        colocated, spare = shares(cluster)
        overhead = rounds * hardware.tensor_seconds
        server = fold + machines * (payload / hardware.transport_rate + overhead)
        cores = (ranks * (engine + overhead) + payload / hardware.transport_rate + colocated * server) / hardware.cores

        link = link_bytes(cluster, up, down) * 8 / (cluster.bandwidth * PAYLOAD_SHARE)
        folding = max(colocated, spare) * fold / hardware.server_threads
        queued = np.stack([engine / hardware.codec_threads + overhead, local, link, folding, cores], axis=-1)
        crowded = not on_cuda and hardware.training_cores >= hardware.cores
        error = (
            self._errors(option.codec) * (1 + option.before_reduction) * self._elements / max(1, self._elements.sum())
        )
        return Costs(queued, cores if crowded else gpu, gpu + local + rounds * cluster.latency, error)
