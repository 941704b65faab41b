"""A job's status, as `psrt status` shows it to people and to programs."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from psrt.observe.findings import codecs_of, stragglers, workers_of
from psrt.protocol.progress import CODEC_FIGURES, MemberStatus, Status
from psrt.tables import duration, printable, size, table

STATUS_VERSION = 1


def _number(value: Any) -> Any:
    """JSON has no NaN, and a peer may report anything."""
    return 0.0 if isinstance(value, float) and not math.isfinite(value) else value


def _numbers(record: dict[str, Any]) -> dict[str, Any]:
    return {key: _number(value) for key, value in record.items()}


def _ratio(members: list[MemberStatus]) -> float | None:
    """Of the last few seconds, or of the whole run while nothing moves."""
    for records in ([member.rates for member in members], [member.progress for member in members]):
        dense, sent = sum(r.dense_bytes_sent for r in records), sum(r.bytes_sent for r in records)
        if dense > 0 and sent > 0:
            return float(_number(dense / sent))
    return None


def _member(member: MemberStatus) -> dict[str, Any]:
    identity = {"role": member.role, "rank": member.rank if member.rank >= 0 else None}
    identity |= {key: getattr(member, key) for key in ("machine", "hostname", "address", "pid", "silent_seconds")}
    rates = {f"{key}_per_second": value for key, value in member.rates._asdict().items()}
    codecs = [_numbers(codec._asdict()) for codec in member.progress.codecs]
    return _numbers(identity | member.progress._asdict() | rates | {"codecs": codecs})


def as_json(status: Status) -> dict[str, Any]:
    workers = workers_of(status)
    progress = [worker.progress for worker in workers]
    return {
        "version": STATUS_VERSION,
        "job": status.job,
        "epoch": status.epoch,
        "seconds": status.seconds,
        "missing": status.missing,
        "steps": min((each.steps for each in progress), default=0),
        "step_seconds": _number(statistics.median([each.step_seconds for each in progress] or [0.0])),
        "bytes_sent_per_second": _number(sum(worker.rates.bytes_sent for worker in workers)),
        "compression_ratio": _ratio(workers),
        "pending_rounds": max((each.pending for each in progress), default=0),
        "stragglers": [{"rank": rank, "reason": reason} for rank, reason in stragglers(status).items()],
        "codecs": [_numbers(codec._asdict()) for codec in codecs_of(status)],
        "members": [_member(member) for member in status.members],
    }


def _row(member: MemberStatus) -> tuple[str, ...]:
    progress, rates, is_server = member.progress, member.rates, member.role == "server"
    name = f"{'server' if is_server else 'rank'} {member.rank}" if member.rank >= 0 else member.role
    traffic = f"{size(rates.bytes_sent)}/s", f"{size(rates.bytes_received)}/s", f"{rates.cpu_seconds:.0%}"
    place = name, member.hostname, str(member.pid), *traffic
    if is_server:
        return (*place, "", "", "", "", "")
    ratio = _ratio([member])
    oldest = f", oldest {progress.oldest!r} ({duration(progress.oldest_seconds)})" if progress.pending else ""
    times = duration(progress.step_seconds), duration(progress.compute_seconds)
    return (*place, str(progress.steps), *times, f"{ratio:.1f}x" if ratio else "", f"{progress.pending}{oldest}")


def as_lines(status: Status) -> Iterator[str]:
    summary = as_json(status)
    yield printable(f"Job {status.job}, epoch {status.epoch}, up {status.seconds:.0f} s")
    if status.missing:
        yield printable(f"Waiting for {status.missing}")
    else:
        facts = [f"Step {summary['steps']}"]
        facts += [f"{1 / summary['step_seconds']:.3g} steps/s"] if summary["step_seconds"] else []
        facts += [f"{size(summary['bytes_sent_per_second'])}/s pushed"]
        facts += [f"compression ratio {summary['compression_ratio']:.1f}"] if summary["compression_ratio"] else []
        yield ", ".join(facts)
    if status.members:
        yield ""
        head = "", "host", "pid", "sent", "received", "CPU", "steps", "step", "compute", "ratio", "pending rounds"
        yield from table([head, *map(_row, status.members)], left=(0, 1, 10))
    if codecs := codecs_of(status):
        rows = [(c.codec, str(c.tensors), *(f"{getattr(c, name):.3g}" for name in CODEC_FIGURES)) for c in codecs]
        yield ""
        yield from table([("codec", "tensors", "relative error", "norm ratio", "residual ratio"), *rows])
    for codec in (codec for codec in codecs if codec.growing_residual):
        yield printable(f"The residual of {codec.growing_residual!r} keeps growing: use a milder codec for it")
    for straggler in summary["stragglers"]:
        yield printable(f"Straggler: rank {straggler['rank']} {straggler['reason']}")
