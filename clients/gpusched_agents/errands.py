"""Lets other threads hand work to the one that owns the sockets."""

import os
from collections import deque
from collections.abc import Callable


class Errands:
    def __init__(self) -> None:
        self.doorbell = os.eventfd(0)
        self._waiting: deque[Callable[[], object]] = deque()

    def add(self, errand: Callable[[], object]) -> None:
        self._waiting.append(errand)
        os.eventfd_write(self.doorbell, 1)

    def run(self) -> None:
        os.eventfd_read(self.doorbell)
        while self._waiting:
            self._waiting.popleft()()
