"""Keeps lately sent pieces in the object store, so that those sent again cross to a node once."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from time import monotonic
from typing import Any

import ray

from gpusched_client.markers import Array

_KEPT_SECONDS = 30.0


class Shelf:
    def __init__(self, room: int) -> None:
        """Past `room` bytes the oldest go, or Ray would spill them to disk."""
        self._room, self._lock = room, threading.Lock()
        self._pieces = OrderedDict[Hashable, tuple[Future[Any], int, float]]()

    def put(self, key: Hashable, parts: list[Array]) -> Any:
        """From any thread. The key must stand for the bytes."""
        new, size = Future[Any](), sum(map(len, parts))
        with self._lock:
            found = self._pieces.pop(key, (new,))[0]
            self._pieces[key] = found, size, monotonic()
            self._room -= size * (found is new)
        self.sweep()
        if found is new:
            try:
                new.set_result(ray.put(parts))
            except Exception as error:
                with self._lock:
                    self._room += self._pieces.pop(key, (None, 0))[1]
                new.set_exception(error)
        return found.result()

    def sweep(self) -> None:
        with self._lock:
            while self._pieces:
                _, size, last_used = next(iter(self._pieces.values()))
                if self._room >= 0 and monotonic() < last_used + _KEPT_SECONDS:
                    return
                self._pieces.popitem(last=False)
                self._room += size
