"""The future that `submit` returns."""

import logging
import threading
import weakref
from collections.abc import Generator
from concurrent.futures import CancelledError
from time import sleep
from typing import TYPE_CHECKING, Any

from gpusched.protocol.kernels import KernelInfo
from gpusched_client.futures import ResultFuture
from gpusched_client.results import Result

if TYPE_CHECKING:
    from gpusched_client.session import Session

_log = logging.getLogger("gpusched")


class _Guard(type(threading.RLock())):  # type: ignore[misc]
    """Stands in for a future's Condition, which costs a fifth of a small job to make.

    Nobody waits on it: a job's waiter reads the socket instead.
    """

    __slots__ = ()

    def notify_all(self) -> None:
        pass

    def wait(self, timeout: float) -> None:
        pass


class Job(ResultFuture):
    """A `concurrent.futures.Future` that can also be awaited."""

    _unread: "weakref.finalize[..., Job] | None" = None
    id = cause = 0
    repeats = 0  # that a plan has completed so far

    def __init__(self, session: "Session", info: KernelInfo | None) -> None:
        self._condition, self._state = _Guard(), "PENDING"  # and the rest of Future.__init__
        self._result = self._exception = None
        self._waiters: list[Any] = []
        self._done_callbacks = []
        self._session, self.info = session, info

    def result(self, timeout: float | None = None) -> Result:
        if self._result is not None:
            return self._result
        try:
            self._wait(timeout)
            return super().result(0)
        finally:
            del self  # or its error's traceback would hold it, in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        """Stops it, queued or running. A plan stops between repeats."""
        if not self.done():
            self._session.cancel(self)
            self._session.await_future(self, None)
        return self.cancelled()

    def has_ended(self) -> bool:
        """It is `done` a moment later."""
        return self._session.has_ended(self.id)

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio  # slow to load, and then already loaded

        self._session.inbox.attend_now()
        return asyncio.wrap_future(self).__await__()

    def fail(self, error: Exception) -> None:
        if isinstance(error, CancelledError):
            super().cancel()
            self.set_running_or_notify_cancel()
            return
        report = "A job failed, and nobody read its result. %s: %s"
        self._unread = weakref.finalize(self, _log.error, report, type(error).__name__, str(error))
        self.set_exception(error)

    def _invoke_callbacks(self) -> None:
        if self._done_callbacks:
            self._session.announcer.call_back(super()._invoke_callbacks)  # type: ignore[misc]

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            self._session.await_future(self, timeout)
        if self._unread:
            self._unread.detach()
            self._session.note_seen(self.cause)

    def await_resolution(self) -> None:
        """Another thread may be about to resolve it."""
        while not self.done():
            sleep(1e-4)
