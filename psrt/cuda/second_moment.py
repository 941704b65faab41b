"""One launch that takes a codec's noise out of all of Adam's second moments."""

from collections.abc import Iterable

from psrt._native import Format, Job, JobList, Kind, Verb


def program(dtype: Kind, tensors: Iterable[tuple[int, int, int, int, float, float]]) -> JobList:
    """Each is as `_native.denoise` takes it."""
    return JobList(
        [
            Job(
                Verb.denoise,
                Format(Kind.rotate, block),
                dtype,
                gradient,
                n,
                moment,
                factors=(1, 0, floor, noise, False),
            )
            for gradient, moment, n, block, noise, floor in tensors
        ]
    )
