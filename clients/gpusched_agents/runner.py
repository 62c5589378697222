"""Runs one user's detached items, as a client with that user's name, rights and share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from gpusched.errors import Error, ProtocolError, Unavailable
from gpusched.protocol.messages import Problem
from gpusched_client import records
from gpusched_client.client import Client
from gpusched_client.jobs import Job
from gpusched_client.launch import Launch

_IDLE_SECONDS = 10  # before it disconnects


@dataclass(eq=False)
class Series:
    """A job or sweep that has unfinished items."""

    job: int
    user: str
    priority: int
    shared: bytes | None = None
    prepared: tuple[Launch, records.Arguments] | Error | None = None
    next_item: int = 0
    under_way: dict[int, "Work"] = field(default_factory=dict)
    result_size: int = 16 << 20  # of its latest item, and until then a cautious guess
    is_dropped: bool = False


@dataclass(eq=False)
class Work:
    series: Series
    item: int
    record: bytes
    size: int
    future: Job | None = None
    outcome: bytes | Problem | None = None  # None: no device could take it, so it is tried again


class Runner:
    def __init__(self, connect: Callable[[], Client], on_end: Callable[[Work], None]) -> None:
        self._connect, self._on_end = connect, on_end
        self._client: Client | None = None
        self._orders = SimpleQueue[list[Work]]()
        # These, and the public methods, are the keeper's thread's.
        self.series: dict[int, Series] = {}
        self.waiting: dict[int, OrderedDict[int, Series]] = {}  # by priority: with items to start
        self.count = self.size = 0
        threading.Thread(target=self._serve, daemon=True).start()

    def start_over(self, series: Series) -> None:
        self.series[series.job], series.next_item = series, 0
        self.waiting.setdefault(series.priority, OrderedDict())[series.job] = series

    def next_series(self) -> Series | None:
        return next(iter(self.waiting[max(self.waiting)].values())) if self.waiting else None

    def set_aside(self, series: Series) -> None:
        """It has no item left to start."""
        if (
            (alike := self.waiting.get(series.priority))
            and alike.pop(series.job, None)
            and not alike
        ):
            del self.waiting[series.priority]
        if series.is_dropped or not series.under_way:
            del self.series[series.job]

    def take(self, series: Series, item: int, record: bytes) -> Work:
        work = series.under_way[item] = Work(series, item, record, len(record) + series.result_size)
        self.count, self.size = self.count + 1, self.size + work.size
        return work

    def release(self, work: Work) -> None:
        self.count, self.size, series = self.count - 1, self.size - work.size, work.series
        del series.under_way[work.item]
        if isinstance(work.outcome, bytes):
            series.result_size = len(work.outcome)
        if series.is_dropped:
            return
        if work.outcome is None:
            self.start_over(series)
        elif series.job not in self.waiting.get(series.priority, ()):
            self.set_aside(series)

    def run(self, batch: list[Work]) -> None:
        self._orders.put(batch)

    def stop(self, series: Series) -> None:
        series.is_dropped = True
        self.set_aside(series)
        self._abandon(list(series.under_way.values()))

    def _abandon(self, batch: list[Work]) -> None:
        if client := self._client:
            client.session.abandon([work.future.id for work in batch if work.future], True)

    def _serve(self) -> None:
        while True:
            try:
                for work in self._orders.get(timeout=_IDLE_SECONDS if self._client else None):
                    self._start(work)
            except Empty:
                if self._client and not self.series:
                    self._client.close()
                    self._client = None

    def _start(self, work: Work) -> None:
        try:
            if work.series.is_dropped:
                raise CancelledError
            launch, fixed = self._prepared(work.series)
            arguments, work.record = records.read_arguments(work.record), b""
            uses = (fixed.uses() if arguments.adds_fixed else []) + arguments.uses()
            records.check_size(uses)
            work.future = launch.submit_packed(bytearray(arguments.parameters), uses)
        except Exception as error:  # a record is whatever its user sent
            return self._end(work, error)
        work.future.add_done_callback(partial(self._collect, work))
        return self._abandon([work]) if work.series.is_dropped else None

    def _prepared(self, series: Series) -> tuple[Launch, records.Arguments]:
        if not self._client or self._client.session.ended:
            self._client = self._connect()
        known = series.prepared
        if isinstance(known, Error):
            raise known.with_traceback(None)
        if not known or known[0].session is not self._client.session:
            shared = records.read_shared(series.shared or b"")
            try:
                known = series.prepared = shared.launch(self._client), shared.fixed
            except Error as error:
                series.prepared = None if isinstance(error, Unavailable) else error
                raise
        return known

    def _collect(self, work: Work, future: Any) -> None:
        try:
            outcome: bytes | Exception = records.write_result(future.result())
        except Exception as error:
            outcome = error
        work.future = None
        self._end(work, outcome)

    def _end(self, work: Work, outcome: bytes | Exception) -> None:
        if isinstance(outcome, bytes):
            work.outcome = outcome
        elif not isinstance(outcome, Error | CancelledError):
            work.outcome = Problem.of(ProtocolError(f"It cannot be run: {outcome!r:.500}"))
        elif not isinstance(outcome, Unavailable):
            work.outcome = Problem(type(outcome).__name__, str(outcome))
        self._on_end(work)
