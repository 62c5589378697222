"""Handles on jobs and sweeps that the daemon keeps. Dropping a handle changes nothing."""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, Any, Literal, Self

from gpusched.errors import rebuilt, unheld
from gpusched.protocol import detached
from gpusched.protocol.detached import Entry
from gpusched_client import keeping, records
from gpusched_client.fetchers import fetchers
from gpusched_client.futures import Callback, ResultFuture
from gpusched_client.results import Result
from gpusched_client.uses import RaggedUse, Use

if TYPE_CHECKING:
    from gpusched_client.client import Client


class _Kept:
    def __init__(self, client: "Client", entry: Entry) -> None:
        self._client, self._entry = client, entry
        self.id, self.name = entry.id, entry.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.name!r}>"

    def progress(self) -> Entry:
        """Its `unfinished`, `done`, `failed` and `cancelled` count the items."""
        return keeping.look(self._client.session, self.id)

    def rerun_failed(self) -> Self:
        """Run the failed and cancelled items again. Read the outcome from what this returns."""
        self._order("rerun")
        return type(self)(self._client, self._entry)

    def delete(self) -> None:
        """Stop it, and remove its inputs and results from the daemon."""
        self._order("delete")

    def _order(self, action: Literal["cancel", "delete", "rerun"]) -> int:
        return keeping.ask(self._client.session, detached.Order(self.id, action)).count

    def _outcomes(self, may_wait: bool = True) -> Iterator[Result | Exception | None]:
        """None says that the next has not ended yet."""
        item, parts = 0, list[bytes]()
        while item < self._entry.items:
            read = detached.Read(self.id, item, len(parts), may_wait)
            if not (results := keeping.ask(self._client.session, read).results):
                yield None
            for _, piece, problem in results:
                if piece:
                    parts.append(piece.data)
                    if not piece.is_last:
                        continue
                yield (
                    rebuilt(problem.kind, problem.message)
                    if problem
                    else records.read_result(b"".join(parts))
                )
                item, parts = item + 1, []


class Sweep(_Kept):
    """A detached `map`. Iterating gives its results in order, waiting for each."""

    return_errors = False

    def __len__(self) -> int:
        return self._entry.items

    def __iter__(self) -> Iterator[Any]:
        return self.results(self.return_errors)

    def results(self, return_errors: bool = False) -> Iterator[Any]:
        for outcome in self._outcomes():
            if isinstance(outcome, Exception) and not return_errors:
                raise unheld(outcome)
            if outcome is not None:
                yield outcome

    def wait(self) -> Entry:
        while (entry := keeping.look(self._client.session, self.id, waits=True)).unfinished:
            pass
        return entry

    def cancel(self) -> bool:
        """The finished items keep their results."""
        return bool(self._order("cancel"))


class DetachedJob(_Kept, ResultFuture):
    """A future that fetches its result only once somebody waits for it."""

    def __init__(self, client: "Client", entry: Entry) -> None:
        _Kept.__init__(self, client, entry)
        Future.__init__(self)
        self._once = threading.Lock()

    @property
    def _waiters(self) -> list[Any]:
        """`concurrent.futures.wait` and `as_completed` come through here."""
        self._watch()
        return self._listeners

    @_waiters.setter
    def _waiters(self, listeners: list[Any]) -> None:
        self._listeners = listeners

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._watch()
        try:
            return super().exception(timeout)
        except TimeoutError:
            if not self.done():
                raise
        return super().exception()  # it has ended, and is on its way

    def add_done_callback(self, fn: Callback) -> None:
        super().add_done_callback(fn)
        self._watch()

    def done(self) -> bool:
        return super().done() or not self.progress().unfinished

    def cancel(self) -> bool:
        if not super().done() and self._order("cancel"):
            super().cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        """Cancelling the task that awaits it leaves the job alone."""
        import asyncio  # slow to load, and then already loaded

        return asyncio.shield(asyncio.wrap_future(self)).__await__()

    def _watch(self) -> None:
        if self._once.acquire(blocking=False):
            fetchers.add(self._fetch)

    def _fetch(self, may_wait: bool) -> bool:
        try:
            if (outcome := next(self._outcomes(may_wait))) is None:
                return False
        except Exception as error:
            outcome = error
        if isinstance(outcome, CancelledError):
            super().cancel()
        if self.set_running_or_notify_cancel():
            is_error = isinstance(outcome, Exception)
            (self.set_exception if is_error else self.set_result)(outcome)  # type: ignore[arg-type]
        return True


def handle_of(client: "Client", entry: Entry) -> DetachedJob | Sweep:
    return (Sweep if entry.is_sweep else DetachedJob)(client, entry)


def written_back(result: Result, uses: list[Any]) -> Result:
    """As a call promises, what the kernel wrote lands in the arrays that were passed."""
    for use in uses:
        if isinstance(use, Use | RaggedUse) and use.key in result:
            new = result[use.key]
            pairs = [(use, new)] if isinstance(use, Use) else zip(use.pieces, new, strict=True)
            for each, values in pairs:
                if each.array is not None and each.is_users and each.array.flags.writeable:
                    each.array[...] = values.reshape(each.array.shape)
    return result
