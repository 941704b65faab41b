"""Plain-text tables and quantities, for the commands' reports."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Names come from files and peers, and must not drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """`left` lists the columns that are not aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def duration(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:.0f} s"
    return f"{1000 * seconds:.{0 if seconds >= 0.1 else 1}f} ms"


def size(byte_count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= 0.9995 * scale:
            return f"{byte_count / scale:.3g} {unit}"
    return f"{byte_count:.0f} B"
