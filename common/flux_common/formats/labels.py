"""Labels at the start of lines of output, which comes in pieces that may end anywhere."""

from collections.abc import Hashable


class Labeller:
    """Remembers which sources stopped in the middle of a line, whose rest gets no label."""

    def __init__(self) -> None:
        self._mid_line: set[Hashable] = set()

    def labelled(self, source: Hashable, label: bytes, data: bytes) -> bytes:
        start = b"" if source in self._mid_line else label
        (self._mid_line.discard if data.endswith(b"\n") else self._mid_line.add)(source)
        return start + data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
