"""Where a run's arrays lie in its one device allocation, in as few copies as possible."""

from collections.abc import Iterable

from gpusched.protocol.jobs import ALIGNMENT, ARRAY, SMALL_BYTES, aligned


class Span:
    """Arrays that are neighbours on the host and on the device."""

    __slots__ = ("address", "size", "source", "target")

    def __init__(self, source: int, target: int, size: int) -> None:
        self.source, self.target, self.size = source, target, size
        self.address = 0


Pointer = tuple[int, Span, int]  # where in the parameter block, to which span, and how far in
_NONE = Span(-1, -1, 1)


class Layout:
    def __init__(self, arrays_by_job: Iterable[bytes], largest_joined: int = SMALL_BYTES) -> None:
        self.spans: list[Span] = []
        self.pointers: list[list[Pointer]] = []
        latest = [_NONE] * 4  # by whether it is uploaded and whether it is downloaded
        for arrays in arrays_by_job:
            pointers = []
            for at, size, source, target in ARRAY.iter_unpack(arrays):
                kind = (source > 0) + 2 * (target > 0)
                span = latest[kind]
                offset = span.size
                if (
                    (not source or source == span.source + offset)
                    and (not target or target == span.target + offset)
                    and not offset % ALIGNMENT
                    and size <= largest_joined
                ):
                    span.size = offset + size
                else:
                    span = latest[kind] = Span(source, target, size)
                    self.spans.append(span)
                    offset = 0
                pointers.append((at, span, offset))
            self.pointers.append(pointers)

    def add_scratch(self, size: int) -> Span:
        self.spans.append(Span(0, 0, size))
        return self.spans[-1]

    def arrange(self) -> int:
        """Give each span its offset, and say how many bytes they take."""
        total = 0
        for span in self.spans:
            span.address = total
            total += aligned(span.size)
        return total

    def move_to(self, base: int) -> None:
        for span in self.spans:
            span.address += base
