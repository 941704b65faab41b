"""Where the traced steps' time went, and what is likeliest to help."""

import bisect
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from psrt.observe.advice import Advice
from psrt.observe.traces import Process
from psrt.tables import duration, size, table

Spans = list[tuple[float, float]]  # rising, and apart

SLOWEST = "slowest rank"
PARTS = ("compute", "encode", "wire", "server", "decode", "engine", SLOWEST)
_WARM_UP_STEPS = 10
_WORTH_A_REMEDY = 0.1
_RANKS_SHOWN = 8


class Split(NamedTuple):
    """One rank's mean step."""

    seconds: dict[str, float]  # by part; they add up to the step
    busy: dict[str, float]  # the whole of a part's work, with what compute hid
    blame: Counter[int]  # seconds of waiting, by the rank that was last


def _merged(spans: Iterable[tuple[float, float]]) -> Spans:
    merged: Spans = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif end > start:
            merged.append((start, end))
    return merged


def _without(spans: Spans, holes: Spans) -> Spans:
    rest, ends = [], [end for _, end in holes]
    for start, end in spans:
        index = bisect.bisect_right(ends, start)
        while index < len(holes) and holes[index][0] < end:
            rest.append((start, holes[index][0]))
            start, index = holes[index][1], index + 1
        rest.append((start, end))
    return _merged(rest)


def _length(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def _overlap(spans: Spans, others: Spans) -> float:
    return _length(spans) - _length(_without(spans, others))


class Breakdown:
    def __init__(self, processes: Sequence[Process]) -> None:
        self.workers = [p for p in processes if p.role == "worker" and p.events["wait"] + p.events["round"]]
        self._serving = [_merged(p.spans("receive", "fold")) for p in processes if p.role == "server"]
        counted = [{event.details["step"] for event in worker.events["step"]} for worker in self.workers]
        common = sorted(set.intersection(*counted)) if counted else []
        # The first steps build buckets and fit the window.
        self.steps = [n for n in common if n >= _WARM_UP_STEPS] or [n for n in common if n] or common
        self._last_to_submit: dict[tuple[str, int], tuple[float, int]] = {}
        for worker in self.workers:
            for start, _, facts in worker.events["round"]:
                key, mine = (facts["tensor"], facts["round"]), (start + worker.offset, worker.rank)
                self._last_to_submit[key] = max(self._last_to_submit.get(key, mine), mine)
        self.splits = {worker.rank: self._split(worker) for worker in self.workers}

    def _scope(self, worker: Process) -> Spans:
        if not self.steps:
            spans = worker.spans("wait", "round")
            return [(min(start for start, _ in spans), max(end for _, end in spans))]
        numbered, wanted = zip(worker.events["step"], worker.spans("step"), strict=True), set(self.steps)
        return _merged(span for event, span in numbered if event.details["step"] in wanted)

    def _lateness(self, worker: Process, waits: Spans) -> Iterator[tuple[tuple[float, float], int]]:
        """The part of each wait before the last rank had submitted what it waited for, and that rank."""
        rounds = sorted(
            (end + worker.offset, self._last_to_submit[facts["tensor"], facts["round"]])
            for _, end, facts in worker.events["round"]
        )
        ends = [end for end, _ in rounds]
        for start, end in waits:
            # A round's end is written just after the waiter has been woken.
            awaited = rounds[bisect.bisect(ends, start) : bisect.bisect(ends, end) + 1]
            when, rank = max((last for _, last in awaited if last[0] < end), default=(start, 0))
            if when > start and rank != worker.rank:
                yield (start, when), rank

    def _split(self, worker: Process) -> Split:
        """A moment of waiting goes to the first part below that was at work, and otherwise to the wire."""
        scope, count = self._scope(worker), len(self.steps) or 1
        waits = _without(scope, _without(scope, _merged(worker.spans("wait"))))
        late, blame = list(self._lateness(worker, waits)), Counter[int]()
        for (start, end), rank in late:
            blame[rank] += end - start  # type: ignore[assignment]
        coding = _merged(worker.spans("encode", "decode"))
        parts = {
            SLOWEST: _merged(span for span, _ in late),
            "encode": _merged(worker.spans("encode")),
            "decode": _merged(worker.spans("decode")),
            "engine": _without(_merged(worker.spans("engine")), coding),
            "server": max(self._serving, key=lambda spans: _overlap(waits, spans), default=[]),
        }
        seconds = {"compute": _length(scope) - _length(waits)}
        for part, spans in parts.items():
            seconds[part], waits = _overlap(waits, spans), _without(waits, spans)
        seconds["wire"] = _length(waits)
        busy = {part: _overlap(scope, spans) / count for part, spans in parts.items() if part != SLOWEST}
        return Split({part: max(0.0, seconds[part]) / count for part in PARTS}, busy, blame)

    def mean(self, part: str) -> float:
        return statistics.mean(split.seconds[part] for split in self.splits.values())

    def _bytes(self, stage: str) -> float:
        """Of all ranks, in a step."""
        total = 0
        for worker in self.workers:
            scope = self._scope(worker)
            inside = (e for e in worker.events[stage] if scope[0][0] <= e.start + worker.offset <= scope[-1][1])
            total += sum(event.details["bytes"] for event in inside) if scope else 0
        return total / (len(self.steps) or 1)

    def remedy(self) -> str:
        step, worst = sum(map(self.mean, PARTS)), max(PARTS[1:], key=self.mean)
        if step - self.mean("compute") <= _WORTH_A_REMEDY * step:
            return "None is needed: compute hides nearly all of the exchange."
        if worst == SLOWEST:
            blame = sum((split.blame for split in self.splits.values()), Counter[int]())
            ((rank, seconds),) = blame.most_common(1)
            if seconds < 0.6 * blame.total():
                return "Ranks take turns at being last: even out their batches, and give each its own cores."
            return f"The others wait for rank {rank}: look at its data loading, its batch sizes and its machine's load."
        return Advice(self.workers).on(worst)

    def lines(self) -> Iterator[str]:
        step = sum(map(self.mean, PARTS))
        scope = f"Steps {self.steps[0]} to {self.steps[-1]}" if self.steps else "No whole step was traced; all of it"
        yield f"{scope}: {duration(step)}{' each' * bool(self.steps)}, with {size(self._bytes('encode'))} pushed in all"
        yield ""
        worst = sorted(sorted(self.splits, key=lambda rank: -self.splits[rank].seconds["compute"])[:_RANKS_SHOWN])
        rows = [("", "mean", "share", "with hidden", *(f"rank {rank}" for rank in worst))]
        for part in PARTS:
            busy = [split.busy[part] for split in self.splits.values() if part in split.busy]
            whole = duration(statistics.mean(busy)) if busy else ""
            own = (duration(self.splits[rank].seconds[part]) for rank in worst)
            rows.append((part, duration(self.mean(part)), f"{self.mean(part) / (step or 1):.0%}", whole, *own))
        yield from table(rows)
        yield ""
        yield f"Likeliest remedy. {self.remedy()}"
