"""First-fit allocation within a stretch of memory."""

from bisect import bisect


class Gaps:
    def __init__(self, size: int) -> None:
        self._size = size
        self._gaps = [(0, size)]  # start and end, in order

    @property
    def is_unused(self) -> bool:
        return self._gaps == [(0, self._size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        gaps, end = self._gaps, start + size
        index = bisect(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            gaps[index - 1] = gaps[index - 1][0], end
        else:
            gaps.insert(index, (start, end))
