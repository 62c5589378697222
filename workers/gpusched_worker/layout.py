"""Where a run's arrays lie in its one device allocation, in as few copies as possible."""

from collections.abc import Iterable

from gpusched.protocol.jobs import ALIGNMENT, ARRAY, MAX_GUARD_BYTES, aligned


class Span:
    """Arrays that are neighbours on the host and on the device."""

    __slots__ = ("address", "is_joined", "room", "size", "source", "target")

    def __init__(self, source: int, target: int, size: int) -> None:
        self.source, self.target, self.size, self.is_joined = source, target, size, False
        self.address, self.room = 0, size  # with its last array's guard and alignment


Pointer = tuple[int, Span, int]  # where in the parameter block, to which span, and how far in
Guard = tuple[Span, int, int, int]  # how far into the span, its bytes, and its array's pointer
_NONE = Span(-1, -1, 1)


class Layout:
    def __init__(self, arrays_by_job: Iterable[bytes], joins: bool = True) -> None:
        self.spans: list[Span] = []
        self.pointers: list[list[Pointer]] = []
        self.guards: list[list[Guard]] = []
        latest = [_NONE] * 4  # by whether it is uploaded and whether it is downloaded
        for arrays in arrays_by_job:
            pointers, guards = [], []
            for at, size, source, target, guard, has_room in ARRAY.iter_unpack(arrays):
                kind = (source > 0) + 2 * (target > 0)
                span = latest[kind]
                offset = span.room
                if (
                    has_room
                    and (not source or source == span.source + offset)
                    and (not target or target == span.target + offset)
                ):
                    span.is_joined = True
                else:
                    span, offset = Span(source, target, size), 0
                    self.spans.append(span)
                    latest[kind] = span if has_room and joins else _NONE
                span.size = end = offset + size
                span.room = offset + ((size + guard + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT)
                pointers.append((at, span, offset))
                if 0 < guard <= MAX_GUARD_BYTES:
                    guards.append((span, end, guard, at))
            self.pointers.append(pointers)
            self.guards.append(guards)

    def add_scratch(self, size: int) -> Span:
        self.spans.append(span := Span(0, 0, size))
        span.room = aligned(size)
        return span

    def arrange(self) -> int:
        """Give each span its offset, and say how many bytes they take."""
        total = 0
        for span in self.spans:
            span.address = total
            total += span.room
        return total

    def move_to(self, base: int) -> None:
        for span in self.spans:
            span.address += base
