"""The future that `submit` returns."""

import logging
import weakref
from collections.abc import Generator
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, Any

from gpusched_client.results import Result

if TYPE_CHECKING:
    from gpusched_client.session import Session

_log = logging.getLogger("gpusched")


class Job(Future[Result]):
    """A `concurrent.futures.Future` that can also be awaited."""

    _unread: "weakref.finalize[..., Job] | None" = None
    id = 0

    def __init__(self, session: "Session", names: list[str]) -> None:
        super().__init__()
        self._session, self.names = session, names

    def result(self, timeout: float | None = None) -> Result:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        """Succeeds unless the job has gone to a device."""
        if not self.done():
            self._session.cancel([self.id])
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio  # slow to load, and then already loaded

        return asyncio.wrap_future(self).__await__()

    def fail(self, error: Exception) -> None:
        if isinstance(error, CancelledError):
            super().cancel()
            self.set_running_or_notify_cancel()
            return
        report = "A job failed, and nobody read its result. %s: %s"
        self._unread = weakref.finalize(self, _log.error, report, type(error).__name__, str(error))
        self.set_exception(error)

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            self._session.wait(self.done, timeout)
        if self._unread:
            self._unread.detach()
