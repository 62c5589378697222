"""A few threads that look after any number of awaited detached jobs, in turn."""

import threading
from collections import deque
from collections.abc import Callable
from time import sleep

from gpusched.processes import after_fork

_MOST_THREADS, _PAUSE_SECONDS = 32, 0.05
Attempt = Callable[[bool], bool]  # given whether it may wait a while, it says whether it is done


class _Fetchers:
    def __init__(self) -> None:
        self._lock, self._attempts, self._threads = threading.Lock(), deque[Attempt](), 0

    def add(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts.appendleft(attempt)
            if self._threads < _MOST_THREADS:
                threading.Thread(target=self._serve, name="gpusched-fetch", daemon=True).start()
                self._threads += 1

    def _serve(self) -> None:
        while attempt := self._take():
            if not attempt(may_wait := not self._attempts):
                sleep(0 if may_wait else _PAUSE_SECONDS)
                self._attempts.append(attempt)

    def _take(self) -> Attempt | None:
        with self._lock:
            self._threads -= not self._attempts
            return self._attempts.popleft() if self._attempts else None


fetchers = _Fetchers()
after_fork(after_in_child=fetchers.__init__)  # type: ignore[misc]
