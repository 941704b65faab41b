"""Sets of chunk indices as integers, so that the work on a run does not grow with its length."""

from collections.abc import Iterator


def span(first: int, end: int) -> int:
    return (1 << end) - (1 << first)


def first_run(chunks: int) -> tuple[int, int]:
    """(first, end) of the lowest run in a set that is not empty."""
    lowest = chunks & -chunks
    carried = chunks + lowest
    return lowest.bit_length() - 1, (carried & -carried).bit_length() - 1


def runs(chunks: int) -> Iterator[tuple[int, int]]:
    while chunks:
        first, end = first_run(chunks)
        yield first, end
        chunks ^= span(first, end)
