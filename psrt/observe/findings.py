"""What a job's status says beyond its figures."""

import statistics

from psrt.protocol.progress import CodecStats, MemberStatus, Status

_SLOWER = 1.25  # than the others' compute
_SHARE_OF_STEP = 0.1
_LATE_SECONDS = 3.0


def workers_of(status: Status) -> list[MemberStatus]:
    return [member for member in status.members if member.role != "server"]


def codecs_of(status: Status) -> list[CodecStats]:
    """For each codec, the rank with the worst figures. Ranks differ in their residuals and their shards."""
    reported = (codec for worker in workers_of(status) for codec in worker.progress.codecs)
    rising = sorted(reported, key=lambda c: (bool(c.growing_residual), c.relative_error, c.residual_ratio))
    return sorted({codec.codec: codec for codec in rising}.values())


def stragglers(status: Status) -> dict[int, str]:
    """The ranks that the others wait for, each with the evidence."""
    workers = workers_of(status)
    if len(workers) < 2 or status.missing:
        return {}
    usual = statistics.median_low(worker.progress.compute_seconds for worker in workers)
    waiting = max((worker.progress for worker in workers), key=lambda progress: progress.oldest_seconds)
    stalled = waiting.oldest_seconds > max(_LATE_SECONDS, 2 * waiting.step_seconds)
    found = {}
    for worker in workers:
        own = worker.progress
        if worker.silent_seconds > _LATE_SECONDS:
            found[worker.rank] = f"has not reported for {worker.silent_seconds:.0f} s"
        elif stalled and not own.pending:
            found[worker.rank] = f"has not submitted {waiting.oldest!r}, awaited for {waiting.oldest_seconds:.0f} s"
        elif own.compute_seconds > max(_SLOWER * usual, usual + _SHARE_OF_STEP * own.step_seconds) and usual:
            found[worker.rank] = (
                f"computes for {1000 * own.compute_seconds:.0f} ms a step, against {1000 * usual:.0f} ms elsewhere"
            )
    return found
