"""What `psrt plan` prints."""

import dataclasses
import math
from collections.abc import Iterator

from psrt.planner.costs import RESOURCES, Costs
from psrt.planner.plan import Plan
from psrt.planner.planner import Planner
from psrt.planner.timeline import Choices, busy_periods, delayed
from psrt.tables import duration, table

_WIDTH = 72
_TENSORS_SHOWN = 12
_SPARE_COUNTS_TRIED = 8
_LANES = {"engine": "codec, CPU", "local": "in machine", "link": "link", "server": "server"}


def _bar(periods: list[tuple[float, float]], seconds: float) -> str:
    cell, marks = seconds / _WIDTH, []
    for index in range(_WIDTH):
        busy = sum(max(0.0, min(end, (index + 1) * cell) - max(start, index * cell)) for start, end in periods) / cell
        marks.append("#" if busy > 0.75 else "+" if busy > 0.25 else "." if busy > 0.01 else " ")
    return "".join(marks)


def picture(planner: Planner, costs: Costs, seconds: float) -> Iterator[str]:
    """`seconds` fill the width."""
    arrivals = delayed(planner.ready, costs)
    lanes = {"compute": [(0.0, float(arrivals[-1] + costs.stall[-1]))]}
    if costs.stall.any():
        lanes["  of it, psrt"] = busy_periods(arrivals, costs.stall)
    lanes |= {lane: busy_periods(arrivals, costs.queued[:, RESOURCES.index(name)]) for name, lane in _LANES.items()}
    for lane, periods in lanes.items():
        if busy := sum(end - start for start, end in periods):
            yield f"  {lane:<14}|{_bar(periods, seconds)}| {duration(busy)}"


def _tensors(plan: Plan, every: bool) -> Iterator[str]:
    compressed = sorted((t for t in plan.tensors if t.codec != "none"), key=lambda tensor: -tensor.elements)
    shown = plan.tensors if every else compressed[:_TENSORS_SHOWN]
    if shown:
        yield from (f"  {line}" for line in table([(t.name, f"{t.elements:,}", t.codec) for t in shown], left=(0, 2)))
    if len(compressed) > len(shown):
        yield f"  and {len(compressed) - len(shown)} smaller ones; --all lists every tensor"


def _comparison(planner: Planner, choices: Choices) -> list[str]:
    dense, strongest = planner.uniform_seconds("none"), planner.goal.codecs[-1]
    steps = {
        "dense": dense,
        "fp16": planner.uniform_seconds("fp16"),
        f"everything with {strongest}": planner.uniform_seconds(strongest),
        "this plan": planner.timeline.seconds(choices),
        "free compression (a bound)": planner.free_seconds(),
    }
    rows = [(name, duration(seconds), f"{dense / seconds:.2f}x") for name, seconds in steps.items()]
    return table([("Predicted", "step", "speed"), *rows])


def _with_spare(planner: Planner, added: int) -> tuple[float, float]:
    """The fastest plan's step, and the dense one."""
    cluster = planner.profile.cluster
    cluster = dataclasses.replace(cluster, servers=cluster.servers + added, spare_servers=cluster.spare_servers + added)
    other = Planner(dataclasses.replace(planner.profile, cluster=cluster), planner.goal)
    return other.fastest_seconds(), other.uniform_seconds("none")


def _spare_servers(planner: Planner) -> Iterator[str]:
    cluster = planner.profile.cluster
    # From there on, the workers' links are the limit.
    most = max(0, min(cluster.machines - cluster.spare_servers, 1024))
    counts = sorted({math.ceil(most * part / _SPARE_COUNTS_TRIED) for part in range(_SPARE_COUNTS_TRIED + 1)})
    steps = {count: _with_spare(planner, count) for count in counts}
    for column, setting in enumerate(("with a plan", "without compression")):
        close = min(both[column] for both in steps.values()) * (1 + planner.goal.slack)
        count = next(count for count in counts if steps[count][column] <= close)
        gain = f"{count}, for a step of {duration(steps[count][column])} in place of {duration(steps[0][column])}"
        yield f"Spare servers worth adding {setting}: {gain if count else 'none'}"


def _before_reduction(planner: Planner) -> Iterator[str]:
    wider = Planner(planner.profile, planner.goal, before_reduction=True)
    if len(wider.options) > len(planner.options):
        now, then = (each.fastest_seconds() for each in (planner, wider))
        if then * (1 + planner.goal.slack) < now:
            yield (
                f"Compressing before the reduction inside a machine would give {duration(then)}, "
                "but psrt cannot do that, so the plan does not."
            )


def report(planner: Planner, choices: Choices, every_tensor: bool = False) -> Iterator[str]:
    """The profile must have fp16's speeds."""
    plan, timeline = planner.to_plan(choices), planner.timeline
    dense, step = planner.uniform_seconds("none"), timeline.seconds(choices)
    yield str(planner.profile.cluster)
    yield ""
    yield f"Plan: {plan}; error {timeline.error(choices):.2g}"
    yield from _tensors(plan, every_tensor)
    yield ""
    yield from _comparison(planner, choices)
    yield ""
    if choices.any():
        yield f"Dense, {duration(dense)}"
        yield from picture(planner, planner.uniform_costs("none"), dense)
    yield f"This plan, {duration(step)}"
    yield from picture(planner, timeline.costs(choices), dense)
    yield ""
    yield from _spare_servers(planner)
    yield "Spare servers take bpslaunch or psrt launch; under torchrun, srun and mpirun each machine has one server."
    yield from _before_reduction(planner)
