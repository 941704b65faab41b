"""Every environment variable, parsed once into a frozen dataclass."""

import dataclasses
import difflib
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from psrt.errors import SetupError
from psrt.log import logger

MAX_MEMBERS = 65536
MAX_PARTITION_BYTES = 64 << 20
MAX_CONNECTIONS = 16  # from one worker to one server

# A parser raises ValueError with what it expected.
Parser = Callable[[str], Any]


def _integer(least: int, most: int) -> Parser:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,18}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    try:
        value = float(text.lower().removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError("a positive number of seconds")
    return value


def _one_of(choices: Mapping[str, Any]) -> Parser:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _host(text: str) -> str:
    host = text.removeprefix("tcp://").strip("[]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F.:]*", host):
        raise ValueError("a host name or an IP address, without a port")
    return host


_switch = _one_of(
    {"1": True, "0": False, "true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
)
_role = _one_of({role: role for role in ("worker", "server", "scheduler")})
_replica_check = _one_of(
    {"error": "error"}
    | dict.fromkeys(["warn", "warning", "on", "1", "true", "yes"], "warn")
    | dict.fromkeys(["off", "0", "false", "no"], "off")
)
_level = _one_of(
    {
        "trace": logging.DEBUG,
        "debug": logging.DEBUG,
        "info": logging.INFO,
        "warning": logging.WARNING,
        "warn": logging.WARNING,
        "error": logging.ERROR,
        "fatal": logging.CRITICAL,
    }
)


def _variable(name: str, parse: Parser, default: Any = None, secret: bool = False) -> Any:
    return dataclasses.field(default=default, repr=not secret, metadata={"name": name, "parse": parse})


@dataclass(frozen=True)
class Config:
    role: str = _variable("DMLC_ROLE", _role, "worker")
    machines: int = _variable("DMLC_NUM_WORKER", _integer(0, MAX_MEMBERS), 1)
    machine: int = _variable("DMLC_WORKER_ID", _integer(0, MAX_MEMBERS - 1), 0)
    servers: int = _variable("DMLC_NUM_SERVER", _integer(0, MAX_MEMBERS), 0)
    scheduler_host: str = _variable("DMLC_PS_ROOT_URI", _host, "")
    scheduler_port: int = _variable("DMLC_PS_ROOT_PORT", _integer(1, 65535), 0)
    node_host: str = _variable("DMLC_NODE_HOST", _host, "")
    interface: str = _variable("DMLC_INTERFACE", str, "")
    port: int = _variable("DMLC_PORT", _integer(0, 65535), 0)
    bind_everywhere: bool = _variable("DMLC_USE_KUBERNETES", _switch, False)
    local_rank: int = _variable("BYTEPS_LOCAL_RANK", _integer(0, 1023), 0)
    local_size: int = _variable("BYTEPS_LOCAL_SIZE", _integer(1, 1024), 1)
    global_rank: int | None = _variable("BYTEPS_GLOBAL_RANK", _integer(0, 1 << 30))
    force_distributed: bool = _variable("BYTEPS_FORCE_DISTRIBUTED", _switch, False)
    partition_bytes: int | None = _variable("BYTEPS_PARTITION_BYTES", _integer(1, 1 << 40))
    credit: int | None = _variable("BYTEPS_SCHEDULING_CREDIT", _integer(0, 1 << 30))
    min_compress_bytes: int = _variable("BYTEPS_MIN_COMPRESS_BYTES", _integer(0, 1 << 50), 65536)
    server_threads: int = _variable("BYTEPS_SERVER_ENGINE_THREAD", _integer(1, 1024), 4)
    io_threads: int | None = _variable("BYTEPS_ZMQ_NTHREADS", _integer(1, 64))
    server_io_threads: int | None = _variable("PSRT_SERVER_IO_THREADS", _integer(1, 64))
    connections: int | None = _variable("PSRT_CONNECTIONS", _integer(1, MAX_CONNECTIONS))
    codec_threads: int = _variable("BYTEPS_THREADPOOL_SIZE", _integer(0, 1024), 1)
    pins_cores: bool = _variable("BYTEPS_NUMA_ON", _switch, True)
    visible_cores: str = _variable("BYTEPS_VISIBLE_CPU_CORES", str, "")
    avoided_cores: str = _variable("BYTEPS_CPU_BLACKLIST", str, "")
    verbosity: int = _variable("PS_VERBOSE", _integer(0, 9), 0)
    shared_memory: bool = _variable("BYTEPS_ENABLE_IPC", _switch, True)
    stated_log_level: int = _variable("BYTEPS_LOG_LEVEL", _level, logging.WARNING)
    heartbeat_interval: float = _variable("PS_HEARTBEAT_INTERVAL", _seconds, 1.0)
    heartbeat_timeout: float = _variable("PS_HEARTBEAT_TIMEOUT", _seconds, 5.0)
    compression: str = _variable("PSRT_COMPRESSION", str, "none")
    pace: str = _variable("PSRT_PACE", str, "lockstep")
    attaches: bool = _variable("PSRT_EXEC", _switch, False)
    replica_check: str = _variable("PSRT_REPLICA_CHECK", _replica_check, "warn")
    replica_check_steps: int = _variable("PSRT_REPLICA_CHECK_STEPS", _integer(1, 1 << 50), 100)
    codec_check_steps: int = _variable("PSRT_CODEC_CHECK_STEPS", _integer(0, 1 << 50), 100)
    corrects_noise: bool = _variable("PSRT_NOISE_CORRECTION", _switch, True)
    plan_directory: str = _variable("PSRT_PLAN_DIR", str, "")
    gpu_pipeline: bool = _variable("PSRT_GPU_PIPELINE", _switch, True)
    start_timeout: float = _variable("PSRT_START_TIMEOUT", _seconds, 300.0)
    timeout: float = _variable("PSRT_TIMEOUT", _seconds, 1800.0)
    min_workers: int = _variable("PSRT_MIN_WORKERS", _integer(0, MAX_MEMBERS), 0)
    token: str = _variable("PSRT_TOKEN", str, "", secret=True)
    encrypts: bool = _variable("PSRT_ENCRYPT", _switch, False)
    asynchronous: bool = _variable("BYTEPS_ENABLE_ASYNC", _switch, False)
    object_bytes: int = _variable("PSRT_OBJECT_BYTES", _integer(0, 1 << 50), 1 << 30)
    job_id: str = _variable("PSRT_JOB_ID", str, "")
    traces: bool = _variable("BYTEPS_TRACE_ON", _switch, False)
    trace_start: int | None = _variable("BYTEPS_TRACE_START_STEP", _integer(0, 1 << 50))
    trace_end: int | None = _variable("BYTEPS_TRACE_END_STEP", _integer(1, 1 << 50))
    trace_directory: str = _variable("BYTEPS_TRACE_DIR", str, "trace")
    metrics_port: int = _variable("PSRT_METRICS_PORT", _integer(0, 65535), 0)
    metrics_host: str = _variable("PSRT_METRICS_HOST", _host, "127.0.0.1")
    patience: float = 0.0  # the script's timeout, for libzmq, whose connections cannot be told of it later
    given: frozenset[str] = frozenset()  # the names of the variables that were set
    unused: tuple[str, ...] = ()  # BytePS's variables that are set, and do nothing here

    @property
    def log_level(self) -> int:
        return min(self.stated_log_level, (logging.CRITICAL, logging.INFO, logging.DEBUG)[min(self.verbosity, 2)])

    @property
    def trace_steps(self) -> tuple[int, int]:
        """BytePS starts at step 10, which leaves nothing of a shorter run."""
        if self.trace_start is None:
            return 0, self.trace_end or 20
        return self.trace_start, self.trace_end or max(20, self.trace_start + 10)

    @property
    def fixes_min_compress_bytes(self) -> bool:
        return "BYTEPS_MIN_COMPRESS_BYTES" in self.given

    @property
    def describes_a_job(self) -> bool:
        """Otherwise another launcher may have started this process."""
        return not self.given.isdisjoint(_MEANINGS)

    @property
    def bulk_uses_libzmq(self) -> bool:
        """Only libzmq encrypts. Unless it does, peers of either kind understand each other."""
        return self.encrypts or self.io_threads is not None

    @property
    def uses_servers(self) -> bool:
        return self.machines > 1 or self.force_distributed


VARIABLES = {field.metadata["name"]: field for field in dataclasses.fields(Config) if field.metadata}

# By name or pattern: why it does nothing.
WITHOUT_EFFECT = {
    "DMLC_ENABLE_RDMA": "psrt has no RDMA, and uses TCP",
    "DMLC_ENABLE_UCX": "psrt has no UCX, and uses TCP",
    **dict.fromkeys(["BYTEPS_SERVER_ENABLE_SCHEDULE", "BYTEPS_ENABLE_MIXED_MODE"], ""),
    **dict.fromkeys(["BYTEPS_PCIE_SWITCH_SIZE", "BYTEPS_KEY_HASH_FN", "BYTEPS_OMP_THREAD_PER_GPU"], ""),
    **dict.fromkeys(["BYTEPS_SOCKET_PATH", "BYTEPS_NCCL_*", "BYTEPS_RDMA_*", "BYTEPS_UCX_*", "PS_RESEND*"], ""),
}
_OFF = ("", "0", "false", "no", "off")

_MEANINGS = {
    "DMLC_ROLE": "worker, server or scheduler",
    "DMLC_NUM_WORKER": "the number of worker machines",
    "DMLC_WORKER_ID": "this machine's index among the workers, from 0",
    "DMLC_NUM_SERVER": "the number of server processes",
    "DMLC_PS_ROOT_URI": "the scheduler's host",
    "DMLC_PS_ROOT_PORT": "the scheduler's port",
    "BYTEPS_LOCAL_RANK": "this process's index on its machine, or start the command with bpslaunch",
    "BYTEPS_LOCAL_SIZE": "the number of worker processes on this machine",
}


def parse(environ: Mapping[str, str]) -> Config:
    """Checks each variable's form. Launch scripts export empty values, which count as unset."""
    values = {}
    for name, field in VARIABLES.items():
        text = environ.get(name, "").strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # Docker's env files keep quotes
            text = text[1:-1].strip()
        if not text or (text == "0" and name.startswith("PS_HEARTBEAT")):  # 0 is ps-lite's default
            continue
        try:
            values[name] = field.metadata["parse"](text)
        except ValueError as expected:
            raise SetupError(f"{name} is {text!r}, but must be {expected}") from None
    unused = [name for name, text in environ.items() if has_no_effect(name) and text.strip().lower() not in _OFF]
    fields = {VARIABLES[name].name: value for name, value in values.items()}
    config = Config(**fields, given=frozenset(values), unused=tuple(sorted(unused)))
    first, end = config.trace_steps
    if config.traces and first >= end:
        raise SetupError(f"BYTEPS_TRACE_END_STEP is {end}, but must be above BYTEPS_TRACE_START_STEP={first}")
    return config


def has_no_effect(name: str) -> bool:
    return name.startswith(("DMLC_", "BYTEPS_", "PS_")) and any(fnmatchcase(name, known) for known in WITHOUT_EFFECT)


def unknown_variables(environ: Mapping[str, str]) -> dict[str, str | None]:
    """Names that look meant for psrt but are not its own, each with the likeliest intended name."""
    known = [*VARIABLES, *(name for name in WITHOUT_EFFECT if "*" not in name)]
    found = {}
    for name in sorted(environ):
        if name in VARIABLES or has_no_effect(name):
            continue
        ours = name.upper().startswith(("DMLC_", "BYTEPS_", "PSRT_"))
        stem = name.upper().partition("_")[2]
        likely = [other for other in known if ours and other.partition("_")[2] == stem]
        likely += difflib.get_close_matches(name.upper(), known, 1, 0.75 if ours else 0.88)
        if ours or likely:
            found[name] = likely[0] if likely else None
    return found


def shown(name: str, value: object) -> str:
    """A parsed value, as diagnostics may print it."""
    if name == "PSRT_TOKEN":
        return "(hidden)" if value else ""
    return str(logging.getLevelName(value) if name == "BYTEPS_LOG_LEVEL" and isinstance(value, int) else value)


def log_unused_variables(config: Config) -> None:
    """Warns where the user would otherwise miss something."""
    for name in config.unused:
        reason = WITHOUT_EFFECT.get(name)
        logger.log(
            logging.WARNING if reason else logging.INFO, "%s has no effect%s", name, f": {reason}" if reason else ""
        )


def _require(config: Config, *names: str) -> None:
    missing = [f"{name} is not set: set it to {_MEANINGS[name]}" for name in names if name not in config.given]
    if missing:
        raise SetupError("; ".join(missing))


def check_job(config: Config) -> None:
    if config.encrypts and not config.token:
        raise SetupError("PSRT_ENCRYPT is set, but PSRT_TOKEN is not: the keys are made from the token")
    if any(name.startswith("DMLC_") and name in _MEANINGS for name in config.given):
        _require(config, "DMLC_NUM_WORKER")
    if config.role != "worker" or config.uses_servers:
        _require(config, "DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT")
        if config.servers == 0:
            raise SetupError("DMLC_NUM_SERVER is 0, but gradients need at least one server to cross machines")
    if config.role == "worker":
        if config.machines == 0:
            raise SetupError("DMLC_NUM_WORKER is 0, which is for a scheduler and servers that hold only objects")
        if config.machines > 1:
            _require(config, "DMLC_WORKER_ID")
        if config.machine >= config.machines:
            raise SetupError(
                f"DMLC_WORKER_ID is {config.machine}, but with DMLC_NUM_WORKER={config.machines} "
                f"ids run from 0 to {config.machines - 1}"
            )


def for_launcher(environ: Mapping[str, str] = os.environ) -> Config:
    config = parse(environ)
    _require(config, "DMLC_ROLE")
    check_job(config)
    return config


def for_worker(environ: Mapping[str, str] = os.environ) -> Config:
    config = parse(environ)
    if config.role != "worker":
        raise SetupError(f"DMLC_ROLE is {config.role}, but only workers train: start that role with bpslaunch")
    if config.describes_a_job:
        check_job(config)
    if config.local_size > 1:
        _require(config, "BYTEPS_LOCAL_RANK")
    if config.local_rank >= config.local_size:
        _require(config, "BYTEPS_LOCAL_SIZE")
        raise SetupError(
            f"BYTEPS_LOCAL_RANK is {config.local_rank}, but must be below BYTEPS_LOCAL_SIZE={config.local_size}"
        )
    return config
