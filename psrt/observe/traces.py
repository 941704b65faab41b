"""Reads a job's trace files, and puts them on one clock."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from psrt.errors import SetupError
from psrt.observe.recorder import FILE_NAME, ROLES, TRACE_VERSION

_DETAILS: dict[str, dict[str, type]] = {
    "step": {"step": int},
    "wait": {},
    "compression": {"setting": str, "auto": bool},
    "engine": {},
    "round": {"tensor": str, "round": int, "codec": str, "bytes": int},
    "encode": {"server": int, "push": int, "bytes": int},
    "decode": {"server": int, "tensor": str, "round": int, "chunk": int, "bytes": int},
    "receive": {"rank": int, "push": int},
    "fold": {"tensor": str, "round": int, "chunk": int},
}


class Event(NamedTuple):
    start: float  # seconds on the process's own clock; add `Process.offset`
    end: float
    details: dict[str, Any]


@dataclass(eq=False)
class Process:
    path: Path
    job: str
    role: str
    rank: int
    host: str
    clock: str
    started_unix: float
    offset: float  # to the job's clock
    expected: dict[str, int]  # processes of each role, where it knew
    events: dict[str, list[Event]]  # by stage
    launcher: str = ROLES

    @property
    def name(self) -> str:
        return f"{'server' if self.role == 'server' else 'rank'} {self.rank}"

    def spans(self, *stages: str) -> list[tuple[float, float]]:
        """On the job's clock."""
        return [(e.start + self.offset, e.end + self.offset) for stage in stages for e in self.events[stage]]


class Flight(NamedTuple):
    """A message. Each time is on its own process's clock."""

    sender: Process
    sent: float
    receiver: Process
    arrived: float
    details: dict[str, Any]


def _document(path: Path) -> Any:
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    # A process that died while writing leaves part of a line.
    for attempt in (text, text.rstrip().rpartition("\n")[0].rstrip().removesuffix(",") + "]}"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(attempt)
    return None


def _read(path: Path) -> Process:
    document = _document(path)
    try:
        header = document["psrt"]
        if header["version"] != TRACE_VERSION:
            raise SetupError(f"{path} is a trace of version {header['version']}; this psrt reads {TRACE_VERSION}")
        events: dict[str, list[Event]] = {stage: [] for stage in _DETAILS}
        for entry in document["traceEvents"]:
            if entry["name"] in _DETAILS:
                start, seconds, details = entry["ts"] / 1e6, entry["dur"] / 1e6, entry["args"]
                typed = all(isinstance(details[key], kind) for key, kind in _DETAILS[entry["name"]].items())
                if not (typed and math.isfinite(start + seconds)):
                    raise ValueError
                events[entry["name"]].append(Event(start, start + seconds, details))
        expected = {}
        if header["role"] == "worker":
            expected = {"worker": int(sum(header["local_sizes"])), "server": int(header["servers"])}
        job, role, host, clock = (str(header[key]) for key in ("job", "role", "host", "clock"))
        started = float(header["started_unix"])
        rank, offset, launcher = int(header["rank"]), started - header["started"], str(header.get("launcher", ROLES))
        return Process(path, job, role, rank, host, clock, started, offset, expected, events, launcher)
    except (TypeError, KeyError, ValueError):
        raise SetupError(f"{path} is not a trace that a psrt process wrote") from None


def load(places: Sequence[str]) -> tuple[list[Process], int]:
    """The newest job's processes, workers first, and the number of files from other jobs."""
    paths: dict[Path, Path] = {}
    for place in (Path(place).expanduser() for place in places):
        found = [place] if place.is_file() else sorted(place.rglob(FILE_NAME))
        if not found:
            raise SetupError(f"there are no traces in {place}: run the job with BYTEPS_TRACE_ON=1")
        paths |= {path.resolve(): path for path in found}
    every = [_read(path) for path in paths.values()]
    newest = max(every, key=lambda process: process.started_unix).job
    processes = {(p.role == "server", p.rank): p for p in every if p.job == newest}
    ordered = [processes[key] for key in sorted(processes)]
    _align(ordered)
    return ordered, sum(process.job != newest for process in every)


def flights(processes: Sequence[Process]) -> Iterator[Flight]:
    """The pushes and results that both ends traced."""
    pushes, results = {}, {}
    for server in (process for process in processes if process.role == "server"):
        for start, _, facts in server.events["receive"]:
            pushes[server.rank, facts["rank"], facts["push"]] = server, start
        for _, end, facts in server.events["fold"]:
            results[server.rank, facts["tensor"], facts["round"], facts["chunk"]] = server, end
    for worker in processes:
        for _, end, facts in worker.events["encode"]:
            if arrival := pushes.get((facts["server"], worker.rank, facts["push"])):
                yield Flight(worker, end, *arrival, facts)
        for start, _, facts in worker.events["decode"]:
            if departure := results.get((facts["server"], facts["tensor"], facts["round"], facts["chunk"])):
                yield Flight(*departure, worker, start, facts)


def _align(processes: Sequence[Process]) -> None:
    """Between two clocks, the quickest message each way took about as long. Failing that, wall clocks must do."""
    quickest: dict[tuple[str, str], float] = defaultdict(lambda: math.inf)
    for flight in flights(processes):
        pair = flight.sender.clock, flight.receiver.clock
        quickest[pair] = min(quickest[pair], flight.arrived - flight.sent)
    neighbours = defaultdict(list)
    for (here, there), outward in quickest.items():
        if (there, here) in quickest:
            neighbours[here].append((there, (outward - quickest[there, here]) / 2))
    offsets: dict[str, float] = {}
    for process in processes:
        reached = [(process.clock, process.offset)]
        for clock, offset in reached:
            if clock not in offsets:
                offsets[clock] = offset
                reached += [(other, offset - ahead) for other, ahead in neighbours[clock]]
    starts = (event.start + offsets[p.clock] for p in processes for events in p.events.values() for event in events)
    origin = min(starts, default=0.0)
    for process in processes:
        process.offset = offsets[process.clock] - origin
