"""Puts another clock's times on this one's.

An event is noticed a little after it happens, so the least delay that is seen gives the offset.
"""

from math import inf
from time import monotonic

_DRIFT = 1e-4  # the most that two crystals differ


class Lag:
    def __init__(self) -> None:
        self._least, self._updated = inf, 0.0

    def given(self, happened: float) -> float:
        """What to add to that clock's times, by one of them that has just passed."""
        now = monotonic()
        self._least = min(self._least + _DRIFT * (now - self._updated), now - happened)
        self._updated = now
        return self._least
