import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from psrt.compression.state import DeviceMemory
from psrt.observe.native_trace import TraceEvent
from psrt.worker.resident import Resident

Floats: TypeAlias = NDArray[np.float32]
_OnDevice: TypeAlias = tuple[Resident, int, int, Kind, bool, TaskQueues]

DIGEST_WEIGHT_STEP: int
PROTOCOL_VERSION: int
SHARED_REGION_BYTES: int

# Kernels

class Kind(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    rotate = 4
    grid = 5
    levels = 6
    onebit = 7
    sign = 8
    vote = 9
    topk = 10
    randomk = 11
    threshold = 12
    blocks = 13
    opaque = 14

class Norm(enum.Enum):
    max = 0
    l2 = 1
    clipped = 2
    power_of_two = 3

class Product(enum.Enum):
    left = 0
    right = 1
    matrix = 2

class Dtype(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    int8 = 4
    int16 = 5
    int32 = 6
    int64 = 7
    uint8 = 8
    uint16 = 9
    uint32 = 10
    uint64 = 11

class Op(enum.Enum):
    sum = 0
    prod = 1
    min = 2
    max = 3
    band = 4
    bor = 5
    bxor = 6

class Format:
    kind: Kind
    block: int
    bits: int
    passes: int
    keep: int
    row_width: int
    levels: int
    norm: Norm
    geometric: bool
    stochastic: bool
    rescaled: bool
    threshold: float
    framed: bool
    mask_bytes: int
    def __init__(
        self,
        kind: Kind,
        block: int = 1,
        bits: int = 1,
        passes: int = 1,
        keep: int = 0,
        row_width: int = 0,
        levels: int = 1,
        norm: Norm = ...,
        geometric: bool = False,
        stochastic: bool = False,
        rescaled: bool = False,
        threshold: float = 0.0,
    ) -> None: ...
    def payload_bytes(self, count: int) -> int: ...
    def locate_blocks(self, payload: memoryview, count: int, out: NDArray[np.uint64]) -> None: ...

def transcode(
    sources: Sequence[tuple[memoryview, float, Format, int]],
    divisor: float,
    out: memoryview,
    format: Format,
    stream: int,
    first: int,
    count: int,
    shared_stream: int = 0,
    ranges: Floats | None = None,
    loss_scale: float = 1.0,
    memory: tuple[Floats | None, Floats | None, float, Floats | None, Floats | None, float, float, float, bool]
    | None = None,
) -> int: ...
def grid_ranges(format: Format, values: Floats, count: int, shared_stream: int, out: Floats) -> None: ...
def multiply(
    product: Product, matrix: Floats, left: Floats, right: Floats, rows: int, columns: int, rank: int
) -> None: ...
def orthonormalise(vectors: Floats, rank: int, length: int) -> None: ...
def denoise(tensors: Sequence[tuple[int, int, int, int, float, float]]) -> None: ...
def squared_norms(values: memoryview, lengths: Sequence[int]) -> list[float]: ...
def all_finite(format: Format, values: memoryview) -> bool: ...
def copy(source: memoryview, out: memoryview) -> None: ...
def simd_level() -> str: ...
def simd_levels() -> list[str]: ...
def use_simd_level(name: str) -> None: ...
def digest(address: int, length: int) -> int: ...
def interrupts_so_far() -> int: ...
def new_buffer(length: int) -> memoryview: ...
def borrow(address: int, length: int, owner: object) -> memoryview: ...

class Schema:
    def __init__(self, kind: type, parts: Sequence[Schema], optional: bool) -> None: ...
    def read(self, value: Any) -> Any: ...

# Layouts and codec state

def stream_key(seed: int, name: bytes, step: int, sender: int) -> int: ...

class Snapshot:
    def __init__(self, scale: float) -> None: ...
    scale: float
    def on_host(self, slot: int) -> memoryview | None: ...
    def set_on_host(self, slot: int, array: memoryview) -> None: ...
    def on_device(self, slot: int) -> tuple[DeviceMemory, int, int, int] | None: ...

class RoundState:
    def __init__(self, kept: Snapshot, candidate: Snapshot) -> None: ...
    kept: Snapshot
    candidate: Snapshot

class StateStore:
    empty: bool
    def contains(self, name: bytes) -> bool: ...
    def forget_all_under(self, prefix: bytes) -> None: ...
    def kept(self, name: bytes, step: int) -> Snapshot: ...
    def settled(self, name: bytes, step: int) -> Snapshot: ...
    def replace(self, name: bytes, step: int, kept: Snapshot) -> None: ...
    def begin(self, name: bytes, step: int, scale: float, lengths: Sequence[int | None]) -> RoundState: ...

class StateMove(enum.Enum):
    none = 0
    fetch = 1
    store = 2

class LayoutSettings:
    def __init__(
        self,
        dtype: Dtype,
        op: Op,
        averages: bool,
        server_feedback: bool,
        copies: bool,
        move: StateMove,
        length: int,
        chunk_length: int,
        seed: int,
        up: Format | None,
        down: Format | None,
        relays: bool,
    ) -> None: ...

class WorkerCodec:
    def __init__(
        self,
        placement_bytes: int,
        carries_floats: bool,
        counts_steps: bool,
        keeps_state: bool,
        clips: bool,
        per_rank: bool,
        low_rank: bool,
        has_kernels: bool,
        clears_sent: bool,
        beta: float,
        momentum: float,
        look_ahead: float,
        gain: float,
        state_lengths: Sequence[int | None],
    ) -> None: ...

class Direction:
    format: Format
    chunk_bytes: int
    total_bytes: int
    def most_bytes(self, first: int, end: int) -> int: ...
    def measure(self, payload: memoryview, first: int, end: int) -> int: ...
    def cut(self, payload: memoryview, start: int, first: int, end: int) -> memoryview: ...

class Run:
    def __init__(
        self,
        layout: Layout,
        name: bytes,
        step: int,
        first: int,
        end: int,
        state: RoundState | None,
        loss_scale: float,
        ranges: memoryview | None,
    ) -> None: ...

class Layout:
    def __init__(self, settings: LayoutSettings, codec: WorkerCodec) -> None: ...
    up: Direction
    down: Direction
    pairs: bool
    def encode(
        self, run: Run, sources: Sequence[memoryview], machine: int, out: memoryview, plugins: object
    ) -> int: ...
    def fold(
        self, run: Run, parts: Sequence[tuple[memoryview, int, int]], ranks: int, out: memoryview, plugins: object
    ) -> int: ...
    def decode(self, run: Run, payload: memoryview, out: memoryview, plugins: object) -> None: ...
    def decode_push(self, run: Run, payload: memoryview, sender: int, out: memoryview, plugins: object) -> None: ...
    def widened(self, state: RoundState | None, values: memoryview) -> memoryview: ...
    def narrow(self, floats: memoryview, out: memoryview) -> None: ...

# Sockets

def anonymous_file(name: str, sealed_size: int = 0) -> int: ...

class SocketSettings:
    def __init__(
        self,
        threads: int,
        timeout: float,
        waits_for_whole_frames: bool,
        logs_messages: bool = False,
        trusts_strangers: bool = True,
        encrypts: bool = False,
    ) -> None: ...

FRAME_PIECE_BYTES: int

def frames_of(header: bytes, payload: memoryview, in_pieces: bool) -> list[memoryview]: ...

class Link:
    up: bool
    down: bool
    accepted: bool
    last_send_left: bool
    handshakes: int
    echoes: int
    timeouts: int
    is_sending: bool
    peer_encrypts: bool
    lent_slots: int
    def ask_for_echo(self, size: int) -> None: ...
    def admit(self, member: int) -> None: ...
    def attach(self, region: memoryview, is_server: bool, sends: bool) -> None: ...

class Sockets:
    patience: float
    def listen(self, descriptor: int) -> None: ...
    def connect(self, link: Link, descriptor: int, identity: bytes) -> None: ...
    def adopt(self, library: str, socket: int, dealer: Link | None) -> None: ...
    def keep(self, peer: bytes, dials: bool) -> Link: ...
    def forget(self, peer: bytes) -> None: ...
    def trust(self, peer: bytes) -> None: ...
    def send(self, peer: bytes, header: bytes, payload: bytes | memoryview) -> bool: ...
    def take_messages(self) -> list[tuple[bytes, memoryview, memoryview]]: ...

class ControlIo:
    def __init__(self, settings: SocketSettings) -> None: ...
    sockets: Sockets
    descriptor: int
    def clear_wakeup(self) -> None: ...
    def stop(self) -> None: ...

# The server

class Reply:
    def run(self, layout_of: Callable[[bytes, int], object]) -> None: ...

class _Residuals:
    def forget_state_under(self, prefix: bytes) -> None: ...
    def residuals(self) -> list[bytes]: ...
    def forget_residual(self, name: bytes) -> None: ...
    def take_residual(
        self, name: bytes, length: int, first: int, end: int
    ) -> tuple[int, int, float, float, bytes, bytes] | None: ...
    def put_residual(
        self,
        name: bytes,
        identity: bytes,
        length: int,
        first: int,
        lineage: int,
        step: int,
        kept_scale: float,
        candidate_scale: float,
        kept: bytes,
        candidate: bytes,
    ) -> None: ...

class ServerCore(_Residuals):
    def __init__(self, grant_bytes: int = ...) -> None: ...
    idle: bool
    def begin_epoch(
        self, local_sizes: Sequence[int], absent: Sequence[int], epoch: int, ranks: Sequence[int]
    ) -> None: ...
    def on_frame(self, rank: int, header: memoryview, payload: memoryview) -> None: ...
    def take_folds(self) -> list[Reply]: ...
    def fold_done(self, reply: Reply) -> None: ...
    def drain(self) -> list[tuple[int, memoryview, memoryview]]: ...
    def held_bytes(self, rank: int) -> int: ...
    def check(self) -> None: ...

class ServerIo(_Residuals):
    def __init__(self, number: int, settings: SocketSettings, fold_threads: int, traces: bool) -> None: ...
    sockets: Sockets
    descriptor: int
    bytes_sent: int
    bytes_received: int
    def clear_wakeup(self) -> None: ...
    def begin_epoch(
        self, local_sizes: Sequence[int], absent: Sequence[int], epoch: int, members: Sequence[int]
    ) -> None: ...
    def take_plugin_folds(self) -> list[Reply]: ...
    def fold(self, reply: Reply, layout_of: Callable[[bytes, int], object]) -> None: ...
    def take_trace(self) -> list[TraceEvent]: ...
    def stop(self) -> None: ...

# Tensors, tickets and tasks

def stripes(shares: Sequence[float], name: bytes, chunks: int, chunk_bytes: int) -> list[tuple[int, int, int]]: ...
def local_elements(name: bytes, length: int, member: int, members: int) -> tuple[int, int]: ...

class Declaration:
    def __init__(
        self,
        identity: bytes,
        name: bytes,
        owner_bytes: int,
        lineage: bytes,
        ranks: Sequence[int],
        may_shrink: bool,
        layout: Layout,
        ranges: Declaration | None,
        summed: Declaration | None,
    ) -> None: ...
    bytes: bytes

class Registration:
    def __init__(
        self, warm_up: Sequence[tuple[int, Declaration]], steady: Declaration, dense: Declaration, meeting: bool
    ) -> None: ...

class TensorList:
    def __init__(self, tensors: Sequence[Registration]) -> None: ...

class Ticket:
    @staticmethod
    def single(
        tensor: Registration,
        source: memoryview | None,
        target: memoryview | None,
        resident: _OnDevice | None,
        priority: int,
        step: int | None,
        scale: float,
        gives: tuple[int, int] | None,
        wants: tuple[int, int] | None,
        checks_finite: bool,
    ) -> Ticket: ...
    @staticmethod
    def bucket(
        tensors: TensorList,
        memory: memoryview | None,
        resident: _OnDevice | None,
        shares: tuple[int, NDArray[np.int64]] | None,
        priority: int,
        steps: NDArray[np.int64],
        scale: float,
        checks_finite: bool,
        gives: bool,
        wants: bool,
    ) -> Ticket: ...
    timeout: float
    disposable: bool
    done: bool
    finite: bool
    error: tuple[str, str] | None
    def wait(self, seconds: float) -> bool: ...

class TaskKind(enum.Enum):
    encode = 0
    decode = 1
    ranges = 2
    to_host = 3
    from_host = 4
    fetch_state = 5
    plugin_encode = 6
    plugin_decode = 7
    stages = 8

class TaskOperation:
    identity: bytes
    step: int
    loss_scale: float
    leaves_machine: bool
    ranks: int
    place: int
    stages_run: int
    source: memoryview | None
    target: memoryview | None
    state: RoundState | None
    def encode_share(self, plugins: object) -> None: ...
    def decode_share(self, plugins: object) -> None: ...

class Task:
    kind: TaskKind
    resident: Any
    operations: list[TaskOperation]

# A device's programs

KERNELS: tuple[str, ...]
KERNEL_THREADS: int
NOT_FINITE_FLAG: int
CORRUPT_FLAG: int

class Verb(enum.Enum):
    encode = 0
    decode = 1
    ranges = 2
    decode_pair = 3
    second_of_pair = 4
    denoise = 5

class TaskQueues:
    def __init__(self, kinds: Sequence[Sequence[TaskKind]]) -> None: ...
    def take(self, number: int) -> Task | None: ...
    def close(self) -> None: ...

class Program:
    sizes: tuple[int, int, int, int]
    def place(self, memory: int, state: int) -> list[tuple[str, int, list[int]]]: ...
    def write_input(self, start: int, out: memoryview) -> None: ...

class Job:
    def __init__(
        self,
        verb: Verb,
        format: Format,
        dtype: Kind,
        values: int,
        count: int,
        payload: int | memoryview,
        first: int = 0,
        stream: int = 0,
        shared_stream: int = 0,
        loss_scale: float = 1.0,
        divisor: float = 1.0,
        ranges: int = 0,
        offsets: int = 0,
        state: Sequence[int] = ...,
        factors: tuple[float, float, float, float, bool] = ...,
    ) -> None: ...

class JobList(Program):
    def __init__(self, jobs: Sequence[Job]) -> None: ...
    def flags(self, output: memoryview, job: int) -> int: ...

class Joining(Program):
    def __init__(self, encoders: Program, output: memoryview) -> None: ...
    def span(self, job: int) -> tuple[int, int]: ...

class TaskProgram(Program):
    def finish(self, output: memoryview) -> None: ...

class Encoding(Program):
    def __init__(self, task: Task) -> None: ...
    @staticmethod
    def misplaced_state(task: Task) -> list[Snapshot]: ...
    def finish(self, output: memoryview, state: DeviceMemory | None) -> Joining | None: ...
    def take_joined(self, joining: Joining, output: memoryview) -> None: ...

class Decoding(TaskProgram):
    def __init__(self, task: Task) -> None: ...

class RangeFinding(TaskProgram):
    def __init__(self, task: Task) -> None: ...

class Copying(TaskProgram):
    def __init__(self, task: Task) -> None: ...
    goes_to_device: bool
    strips: list[tuple[int, Kind, int, list[int]]]

# The worker

class Counters:
    def read(self) -> tuple[int, int, int, int, float, float]: ...
    def add(self, bytes_received: int = 0, encode_seconds: float = 0.0, decode_seconds: float = 0.0) -> None: ...

class Window:
    def __init__(self, partition_bytes: int = 0, credit: int = 0) -> None: ...
    bytes: int
    rate: float
    round_trip: float
    needs_round_trip: bool
    def partition_bytes(self, share: float) -> int: ...
    def share_among(self, servers: int) -> None: ...
    def measured_round_trip(self, seconds: float, now: float) -> None: ...
    def delivered(self, payload_bytes: int, backlog: bool, now: float) -> None: ...

class Epoch:
    def __init__(
        self,
        number: int,
        local_sizes: Sequence[int],
        rank: int,
        shares: Sequence[float],
        renumbers: bool,
        server_machines: Sequence[int],
    ) -> None: ...

class WorkerCore:
    def __init__(
        self,
        states: StateStore,
        counters: Counters,
        local_rank: int = 0,
        staging: Sequence[memoryview] = (),
        partition_bytes: int = 0,
        credit: int = 0,
        codec_threads: int = 1,
        retained_bytes: int = ...,
    ) -> None: ...
    def submit(self, tickets: Sequence[Ticket]) -> None: ...
    def begin_epoch(self, epoch: Epoch) -> None: ...
    def on_server_frame(self, server: int, header: memoryview, payload: memoryview, now: float) -> None: ...
    def on_local_frame(self, frame: memoryview) -> None: ...
    def confirm(self) -> None: ...
    def release(self, meeting: str) -> None: ...
    def collect_demands(self, collects: bool) -> None: ...
    def restart_clock(self, meeting: str) -> None: ...
    def task_done(self, task: Task) -> None: ...
    def run_stage(
        self, operation: TaskOperation, tensor: Declaration, values: memoryview, dense_ratio: float
    ) -> None: ...
    def end_stages(self, operation: TaskOperation, source: memoryview | None) -> None: ...
    def fail(self, kind: str, text: bytes) -> None: ...
    def drain(self, now: float) -> list[tuple[bool, int, memoryview, memoryview]]: ...
    descriptor: int
    has_news: bool
    under_way: int
    completed: int
    settled: bool
    retained_bytes: int
    window: Window
    def wake(self) -> None: ...
    def clear_wakeup(self) -> None: ...
    def set_traces(self, traces: bool) -> None: ...
    def set_task_elements(self, most: int) -> None: ...
    def set_watched(self, watched: bool) -> None: ...
    def notify(self, ticket: Ticket, token: int) -> bool: ...
    def take_done(self) -> list[int]: ...
    def take_news(self) -> tuple[list[Task], list[tuple[str, int]], list[tuple[bytes, int, int, float]]]: ...
    def take_trace(self) -> list[TraceEvent]: ...
    def next_round(self, name: bytes) -> int: ...
    def step_under_way(self, name: bytes) -> int | None: ...
    def submitted(self, most: int) -> list[tuple[str, int]]: ...
    def stalls(
        self, now: float, timeout: float, seconds: float, share: float, most: int
    ) -> list[tuple[bytes, int, float, float, list[int]]]: ...
    def oldest(self) -> tuple[int, str, float] | None: ...
    def check(self) -> None: ...

class WorkerIo:
    def __init__(self, core: WorkerCore, settings: SocketSettings) -> None: ...
    sockets: Sockets
    def begin_epoch(self, epoch: Epoch, servers: Sequence[int]) -> None: ...
    def add_server_link(self, number: int, link: Link) -> None: ...
    def add_local_link(self, local_rank: int, link: Link) -> None: ...
    def send_to_server(self, server: int, header: bytes, payload: memoryview) -> None: ...
    def stop(self) -> None: ...
