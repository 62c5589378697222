"""What `asyncio.wait` needs of a future, since it does not wrap the ones that it is given."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from gpusched_client.results import Result

Callback = Callable[[Future[Result]], object]


class ResultFuture(Future[Result]):
    _done_callbacks: list[Any]

    def add_done_callback(self, fn: Callback) -> None:
        if getattr(fn, "__module__", None) == "asyncio.tasks":  # it must run on its loop
            import asyncio  # slow to load, and then already loaded

            on_loop: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
            fn = partial(on_loop, fn)
        super().add_done_callback(fn)

    def remove_done_callback(self, fn: Callback) -> None:
        with self._condition:
            self._done_callbacks = [
                each
                for each in self._done_callbacks
                if fn not in (each, *getattr(each, "args", ()))
            ]
