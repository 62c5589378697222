"""Keeps lately sent pieces in the object store, so that those sent again cross to a node once."""

from collections.abc import Hashable
from concurrent.futures import Future
from time import monotonic
from typing import Any

import ray

_KEPT_SECONDS = 30.0


class Shelf:
    def __init__(self) -> None:
        self._references: dict[Hashable, Future[Any]] = {}
        self._last_used: dict[Hashable, float] = {}

    def put(self, key: Hashable, parts: object) -> Any:
        """From any thread. The key must stand for the bytes."""
        self._last_used[key], new = monotonic(), Future[Any]()
        if (found := self._references.setdefault(key, new)) is new:
            try:
                new.set_result(ray.put(parts))
            except Exception as error:
                self._references.pop(key, None)
                new.set_exception(error)
        return found.result()

    def sweep(self) -> None:
        for key, last_used in self._last_used.copy().items():
            if monotonic() > last_used + _KEPT_SECONDS:
                del self._last_used[key]
                self._references.pop(key, None)
