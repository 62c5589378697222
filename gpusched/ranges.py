"""Sets of byte ranges, and first-fit allocation from one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # its start, and its end


def joined(ranges: Iterable[Range]) -> list[Range]:
    """In order, with those that touch made one. Unlike Ranges, it keeps an empty one's place."""
    found: list[Range] = []
    for start, end in sorted(ranges):
        if not found or start > found[-1][1]:
            found.append((start, end))
        elif end > found[-1][1]:
            found[-1] = found[-1][0], end
    return found


class Ranges:
    __slots__ = ("_bounds",)

    def __init__(self, start: int = 0, end: int = 0) -> None:
        self._bounds = [start, end] if start < end else []  # starts and ends in turn, ascending

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __iter__(self) -> Iterator[Range]:
        """As they are now, so the caller may change them meanwhile."""
        return zip(self._bounds[::2], self._bounds[1::2], strict=True)

    def add(self, start: int, end: int) -> None:
        self._set(start, end, is_inside=True)

    def remove(self, start: int, end: int) -> None:
        self._set(start, end, is_inside=False)

    def covers(self, start: int, end: int) -> bool:
        index = bisect_right(self._bounds, start)
        return (index % 2 == 1 and end <= self._bounds[index]) or start >= end

    def within(self, start: int, end: int) -> list[Range]:
        return [(max(a, start), min(b, end)) for a, b in self if max(a, start) < min(b, end)]

    def lacking(self, start: int, end: int) -> "Ranges":
        rest = Ranges(start, end)
        for held in self:
            rest.remove(*held)
        return rest

    def _set(self, start: int, end: int, is_inside: bool) -> None:
        if start < end:
            low, high = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
            new = [start] * (low % 2 != is_inside) + [end] * (high % 2 != is_inside)
            self._bounds[low:high] = new


class Gaps(Ranges):
    """The free parts of a stretch of memory."""

    __slots__ = ("_size",)

    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self._size = size

    @property
    def is_unused(self) -> bool:
        return self._bounds == [0, self._size]

    def take(self, size: int) -> int | None:
        for start, end in self:
            if end - start >= size:
                self.remove(start, start + size)
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        self.add(start, start + size)
