"""The messages behind `psrt status`. They are part of the wire contract: a change raises PROTOCOL_VERSION."""

from typing import NamedTuple


class CodecStats(NamedTuple):
    """From the latest samples of the tensors that use one codec. Each figure is a norm over the exact mean's."""

    codec: str
    tensors: int
    relative_error: float  # of the difference between the result and the exact mean
    norm_ratio: float  # of the result
    residual_ratio: float  # of this machine's residual
    growing_residual: str = ""  # a tensor whose residual keeps growing


CODEC_FIGURES = "relative_error", "norm_ratio", "residual_ratio"


class Progress(NamedTuple):
    """A member's totals since it started. It tells the scheduler about twice a second."""

    bytes_sent: int = 0
    bytes_received: int = 0
    cpu_seconds: float = 0.0  # of the whole process
    steps: int = 0
    dense_bytes_sent: int = 0
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    wait_seconds: float = 0.0
    step_seconds: float = 0.0  # the median of the last few steps
    compute_seconds: float = 0.0  # the same, without the time spent waiting for results
    pending: int = 0  # rounds under way
    oldest: str = ""  # the one that has been under way longest
    oldest_seconds: float = 0.0
    codecs: tuple[CodecStats, ...] = ()


class Rates(NamedTuple):
    """Per second, over the last few seconds."""

    bytes_sent: float = 0.0
    bytes_received: float = 0.0
    cpu_seconds: float = 0.0
    dense_bytes_sent: float = 0.0


class MemberStatus(NamedTuple):
    role: str
    rank: int  # -1 until the job starts
    machine: int
    hostname: str
    address: str
    pid: int
    silent_seconds: float  # since its last report
    progress: Progress
    rates: Rates


class StatusRequest(NamedTuple):
    """From outside the job. It gets one `Status`."""


class Status(NamedTuple):
    job: str
    epoch: int
    seconds: float  # since the scheduler started
    missing: str  # who has yet to register
    members: tuple[MemberStatus, ...]
