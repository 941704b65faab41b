"""A job's traces as one Chrome trace, which ui.perfetto.dev opens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from psrt.observe.traces import Process, flights

# Stages that nest on one thread. Rounds, folds and messages overlap, so they are asynchronous slices.
_THREADS = {"training": ("step", "wait"), "engine": ("engine", "encode", "decode", "receive")}


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 1)


def chrome_events(processes: Sequence[Process]) -> Iterator[dict[str, Any]]:
    pids, ids = {process: index + 1 for index, process in enumerate(processes)}, itertools.count(1)

    def overlapping(pid: int, stage: str, name: str, start: float, end: float, details: Any) -> list[dict[str, Any]]:
        shared = {"name": name, "cat": stage, "id2": {"local": next(ids)}, "pid": pid, "tid": 0}
        begin = {**shared, "ph": "b", "ts": _microseconds(start), "args": details}
        return [begin, {**shared, "ph": "e", "ts": _microseconds(max(start, end))}]

    for process, pid in pids.items():
        yield {"name": "process_name", "ph": "M", "pid": pid, "args": {"name": f"{process.name} on {process.host}"}}
        for index, (thread, stages) in enumerate(_THREADS.items()):
            place = {"pid": pid, "tid": len(pids) + len(_THREADS) * pid + index}
            yield {"name": "thread_name", "ph": "M", **place, "args": {"name": thread}}
            for stage in stages:
                for start, end, details in process.events[stage]:
                    times = {"ts": _microseconds(start + process.offset), "dur": _microseconds(end - start)}
                    yield {"name": stage, "cat": stage, "ph": "X", **place, **times, "args": details}
        for stage in ("round", "fold"):
            for start, end, details in process.events[stage]:
                name = details["tensor"] if stage == "round" else stage
                yield from overlapping(pid, stage, name, start + process.offset, end + process.offset, details)
    for sender, sent, receiver, arrived, details in flights(processes):
        worker, name = (receiver, f"from {sender.name}") if sender.role == "server" else (sender, f"to {receiver.name}")
        yield from overlapping(
            pids[worker], "wire", f"wire {name}", sent + sender.offset, arrived + receiver.offset, details
        )
