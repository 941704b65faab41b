"""What the planner knows of a job: when each gradient is ready, how fast the machines are, and how they are linked."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from psrt.compression.layout import layout_of
from psrt.compression.spec import parse_spec
from psrt.config import MAX_MEMBERS, Config
from psrt.errors import SetupError
from psrt.planner import documents
from psrt.planner.documents import require_positive
from psrt.planner.goal import CODECS_BY_BITS

_FORWARD_OVER_BACKWARD = 0.5  # for a table that times only backward


@dataclass(frozen=True)
class Gradient:
    name: str
    shape: tuple[int, ...]
    # Seconds from the last step's results, were nothing exchanged: optimizer, forward, and backward so far.
    ready: float
    dtype: str = "float32"
    agreement: float = 0.0  # the share of the mean's energy that all ranks' gradients have in common

    def __post_init__(self) -> None:
        if self.agreement > 1:
            raise ValueError(f"agreement is {self.agreement}, but must be from 0 to 1")
        layout_of(self.dtype, self.shape, "mean", "none")


@dataclass(frozen=True)
class Speed:
    """Bytes of fp32 gradient a second, on one core or one GPU."""

    encode: float
    decode: float

    def __post_init__(self) -> None:
        require_positive(self, "encode", "decode")


@dataclass(frozen=True)
class CodecFacts:
    error: float  # squared, over the squared norm, once Gaussian values have gone to a server and back
    cpu: Speed
    gpu: Speed | None = None


@dataclass(frozen=True)
class Hardware:
    """One machine. Rates are in bytes a second. The defaults are assumptions, for a host of V100s with NVLink."""

    device: str = "cuda"
    cores: float = 32.0
    training_cores: float = 8.0  # those that forward and backward keep busy
    codec_threads: int = 1  # of each rank
    server_threads: int = 4
    local_rate: float = 100e9  # what a rank can send to the others of its machine
    host_rate: float = 12e9  # between one GPU and the host
    transport_rate: float = 2e9  # what one core can send, while it receives as much
    tensor_seconds: float = 50e-6  # a rank's CPU time for a round, whatever its size
    launch_seconds: float = 30e-6  # a GPU's time for one encode or decode, whatever its size

    def __post_init__(self) -> None:
        require_positive(self, "cores", "codec_threads", "server_threads", "local_rate", "host_rate", "transport_rate")
        object.__setattr__(self, "device", self.device.strip().lower())
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"device is {self.device!r}, but must be cpu or cuda")


@dataclass(frozen=True)
class Cluster:
    machines: int = 8
    gpus: int = 8  # ranks on each machine
    servers: int = 8
    spare_servers: int = 0  # those of the servers that have a machine to themselves
    bandwidth: float = 25e9  # each machine's link, in bits a second each way
    latency: float = 0.5e-3  # of a round with nothing in it

    def __post_init__(self) -> None:
        require_positive(self, "machines", "gpus", "servers", "bandwidth")
        if max(self.machines, self.servers) > MAX_MEMBERS:
            raise ValueError(f"a job has at most {MAX_MEMBERS} machines and as many servers")
        if self.spare_servers > self.servers:
            raise ValueError(f"{self.spare_servers} spare servers are more than the {self.servers} servers in all")

    def __str__(self) -> str:
        ranks = f"{self.machines} machine{'s' * (self.machines > 1)} of {self.gpus} rank{'s' * (self.gpus > 1)}"
        rate = (
            f"{float(f'{self.bandwidth / 1e9:.3g}'):g} Gbit/s"
            if self.bandwidth >= 999.5e6
            else f"{self.bandwidth / 1e6:.3g} Mbit/s"
        )
        return f"{ranks}, {self.servers - self.spare_servers} colocated and {self.spare_servers} spare servers, {rate}"


@dataclass(frozen=True)
class Profile:
    tensors: tuple[Gradient, ...]
    cluster: Cluster = Cluster()
    hardware: Hardware = Hardware()
    codecs: dict[str, CodecFacts] = field(default_factory=dict)  # by spec
    min_compress_bytes: int = Config.min_compress_bytes
    least_bits: int = 2  # that auto may choose for the job's optimizers

    def __post_init__(self) -> None:
        if self.least_bits not in CODECS_BY_BITS:
            raise ValueError(f"least_bits is {self.least_bits}, but must be 1, 2 or 4")
        if not self.tensors:
            raise ValueError("it lists no tensors")
        require_distinct(tensor.name for tensor in self.tensors)
        object.__setattr__(self, "tensors", tuple(sorted(self.tensors, key=lambda tensor: tensor.ready)))
        object.__setattr__(self, "codecs", {parse_spec(spec, "codec").spec: v for spec, v in self.codecs.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        documents.write(self, "profile", path)


def require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"the tensor {name!r} is listed {count} times")


def load_profile(path: str, model: str | None = None) -> Profile:
    """`model` picks from a table of several models' ready times."""
    document = documents.read_json(path, "profile")
    if not (isinstance(document, dict) and isinstance(document.get("models"), dict)):
        if model is not None:
            raise SetupError(f"{path} is not a table of several models, so --model does not apply")
        return documents.from_document(document, Profile, "profile", path)
    models = {name.lower(): rows for name, rows in document["models"].items()}
    model = next(iter(models)) if model is None and len(models) == 1 else (model or "").strip().lower()
    if model not in models:
        raise SetupError(f"{path} holds {', '.join(models) or 'no models'}: choose one with --model")
    try:
        return _from_table(models[model])
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise SetupError(f"{path}: {model} needs rows of name, elements and microseconds ({error})") from None


def _from_table(rows: Any) -> Profile:
    for name, elements, gap in rows:
        if not (isinstance(name, str) and type(elements) is int and 0 <= gap < math.inf):
            raise ValueError(f"one is {[name, elements, gap]}")
    times = list(itertools.accumulate(gap / 1e6 for *_, gap in rows))
    tensors = []
    for (name, elements, _), time in zip(rows, times, strict=True):
        width = math.gcd(elements, 1024)  # the table has no shapes
        shape = (elements,) if name.endswith("bias") else (elements // width, width)
        tensors.append(Gradient(name, shape, _FORWARD_OVER_BACKWARD * times[-1] + time))
    return Profile(tuple(tensors))
