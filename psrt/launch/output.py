"""Children's output, merged line by line under their tags."""

import os
import re

# An unbuffered print writes its text and its newline apart, so an unfinished line waits this long for its end.
PATIENCE_SECONDS = 0.2
_MAX_HELD_BYTES = 1 << 16
_SEGMENT = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class Terminal:
    """Where the tagged lines go. A carriage return redraws the line, so progress bars work."""

    def __init__(self) -> None:
        self._line_owner: Relay | None = None  # who left the cursor on an unfinished line
        self._at_margin = True

    def write(self, relay: "Relay", text: bytes) -> None:
        if self._line_owner not in (None, relay):
            self.finish_line()
        pieces = []
        for segment in _SEGMENT.findall(text):
            pieces.append(relay.tag + segment if self._at_margin and segment != b"\r" else segment)
            self._at_margin = segment.endswith((b"\r", b"\n"))
            self._line_owner = None if segment.endswith(b"\n") else relay
        _write_all(relay.destination, b"".join(pieces))

    def finish_line(self) -> None:
        if self._line_owner:
            _write_all(self._line_owner.destination, b"\n")
        self._line_owner, self._at_margin = None, True


def _write_all(descriptor: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError:  # the reader has gone, as with `| head`; the job goes on
        return


class Relay:
    """One output stream of one child."""

    def __init__(self, terminal: Terminal, tag: str, destination: int) -> None:
        self._terminal, self.destination = terminal, destination
        self.tag = f"[{tag}] ".encode(errors="backslashreplace")
        self._held = b""
        self.flush_at: float | None = None

    def feed(self, data: bytes, now: float) -> None:
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        if newline:
            self._terminal.write(self, lines + newline)
        if newline or not self._held:
            self.flush_at = now + PATIENCE_SECONDS if rest else None
        self._held = rest
        if len(rest) > _MAX_HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._terminal.write(self, self._held)
        self._held, self.flush_at = b"", None
