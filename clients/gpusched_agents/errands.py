"""Lets other threads hand work to the one that owns the sockets."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Errands:
    def __init__(self) -> None:
        self.doorbell = os.eventfd(0)
        self._waiting: deque[Callable[[], object]] = deque()

    def add(self, errand: Callable[[], object]) -> None:
        self._waiting.append(errand)
        os.eventfd_write(self.doorbell, 1)

    def add_after(self, future: Future[Any], errand: Callable[[], object]) -> None:
        future.add_done_callback(lambda _: self.add(errand))

    def run(self) -> None:
        os.eventfd_read(self.doorbell)
        while self._waiting:
            self._waiting.popleft()()
