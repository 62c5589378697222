"""Keeps detached jobs: stores them, has them run, and hands out their results."""

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpusched.errors import Denied, Error, ProtocolError, Unavailable
from gpusched.protocol import detached, messages
from gpusched.protocol.codec import encode
from gpusched.protocol.detached import BATCH_BYTES, BATCH_PIECES, SHARED, Reply
from gpusched_agents.agenda import RETRY_SECONDS, Agenda, Series, Window, Work
from gpusched_agents.base import Agent, log, run
from gpusched_agents.runner import Runner
from gpusched_agents.store import Store
from gpusched_client import records
from gpusched_client.client import Client
from gpusched_client.connecting import open_link
from gpusched_client.local_link import LocalLink

T = TypeVar("T")
_WAIT_SECONDS, _EXPIRY_SECONDS = 2.0, 60.0
_read_request = msgspec.msgpack.Decoder(detached.Request).decode


class Keeper(Agent):
    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        self._store = Store(self.config.state_folder)
        self._agendas, self._runners = dict[str, Agenda](), dict[Window, Runner]()
        self._database = self._store.database
        self._ended, self._waiting = deque[Work](), list[tuple[float, messages.Keeping]]()
        self._unsaved: list[Work] = []  # for want of room
        self._uploads: dict[int, set[tuple[str, int]]] = {}  # unsealed, by client
        self._next_expiry = self._next_tidying = self._next_saving = 0.0
        for job in self._store.unfinished_jobs():
            self._schedule(job)

    def serve(self) -> None:
        super().serve()
        self._next_saving = 0.0
        self._save_results()
        self._database.close()

    def attend(self) -> float:
        now = monotonic()
        self._keep_house()
        self._save_results()
        for user, agenda in self._agendas.items():
            self._feed(user, agenda)
        waiting, self._waiting = self._waiting, []
        for deadline, message in waiting:
            self._answer(message, deadline)
        due = [self._next_expiry, self._next_tidying, *(each[0] for each in self._waiting[:1])]
        due += [self._next_saving] * bool(self._unsaved)
        due += [window.rests_until for window in self._runners if window.rests_until > now]
        return max(min(due) - monotonic(), 0) + 0.001

    def on_request(self, message: messages.Keeping) -> None:
        if message.user:
            return self._answer(message, monotonic() + _WAIT_SECONDS)
        for user, token in self._uploads.pop(message.client, ()):  # that client has gone
            with contextlib.suppress(Unavailable):
                self._change(partial(self._store.abandon, user, token))
        return None

    def _keep_house(self) -> None:
        now, lifetime = monotonic(), self.config.keep_results
        try:
            if now >= self._next_expiry:
                self._next_expiry = now + min(_EXPIRY_SECONDS, max(lifetime, 1))
                uploading = set[tuple[str, int]]().union(*self._uploads.values())
                self._change(partial(self._store.expire, lifetime, uploading))
            if now >= self._next_tidying:
                self._next_tidying = math.inf
                if self._store.tidy():
                    self._next_tidying = 2 * monotonic() - now  # half of the time is for the jobs
        except Unavailable as error:
            log.error("%s", error)

    def _change(self, change: Callable[[], T]) -> T:
        """One that may leave room to give back."""
        self._next_tidying = 0.0
        return self._database.even_if_full(change)

    def _answer(self, message: messages.Keeping, deadline: float) -> None:
        try:
            try:
                request = _read_request(message.body)
            except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
                raise ProtocolError(f"The request is malformed: {error}") from None
            reply = self._reply(message, request, monotonic() < deadline)
        except Error as error:
            problem = messages.Problem.of(error)
            return self.tell_daemon(messages.NotKept(message.request, message.client, problem))
        if reply is None:
            return self._waiting.append((deadline, message))
        body = encode(reply)
        return self.tell_daemon(messages.Keeping(message.request, body, client=message.client))

    def _reply(
        self, asker: messages.Keeping, request: detached.Request, may_wait: bool
    ) -> Reply | None:
        store, user = self._store, asker.user
        match request:
            case detached.Upload():
                return self._upload(asker, request)
            case detached.Abandon():
                self._uploads.get(asker.client, set()).discard((user, request.token))
                self._change(partial(store.abandon, user, request.token))
                return Reply()
            case detached.ListAll():
                jobs = store.latest(None if asker.is_admin else user, min(request.most, 10_000))
                return Reply(list(map(self._entry, jobs)))
        # An admin may see and stop others' jobs, but gets nobody's results.
        is_private = isinstance(request, detached.Read) or getattr(request, "action", "") == "rerun"
        is_open, named = asker.is_admin and not is_private, getattr(request, "user", "")
        if named not in ("", user) and not is_open:
            raise Denied("Only an admin may look at or stop another user's job.")
        if not (job := store.find(named or user, request.job, is_open and not named)):
            return Reply()
        reply = Reply([entry := self._entry(job)])
        match request:
            case detached.Look():
                return None if may_wait and request.waits and entry.unfinished else reply
            case detached.Read():
                size = 0
                for result in store.results(job, request.item, request.piece):
                    reply.results.append(result)
                    size += len(result[1].data if result[1] else str(result[2]))
                    if size >= BATCH_BYTES or len(reply.results) >= BATCH_PIECES:
                        break
                return None if may_wait and request.waits and not reply.results else reply
        if entry.user != user:
            log.info("%s has ordered: %s %s's %s.", user, request.action, entry.user, entry.id)
        reply.count = self._carry_out(request.action, job, entry.user)
        return reply

    def _upload(self, asker: messages.Keeping, upload: detached.Upload) -> Reply:
        unsealed = self._uploads.setdefault(asker.client, set())
        with self._database.growth():
            job = self._store.upload(asker.user, upload, self._quota(asker.user))
        if not upload.seal:
            unsealed.add((asker.user, upload.token))
            return Reply()
        unsealed.discard((asker.user, upload.token))
        return Reply([self._schedule(job)])

    def _carry_out(self, action: str, job: int, user: str) -> int:
        store = self._store
        change = {"cancel": store.cancel, "delete": store.delete, "rerun": store.rerun}[action]
        count = self._change(partial(change, job))
        if action == "rerun":
            self._schedule(job)
        elif series := self._series(user, job):
            series.is_dropped = True
            self._agendas[user].set_aside(series)
            if series.under_way:
                self._runners[series.window].stop(series)
        return count

    def _quota(self, user: str) -> int:
        return int(self.config.quota_of(user).stored_results)

    def _series(self, user: str, job: int) -> Series | None:
        return self._agendas[user].series.get(job) if user in self._agendas else None

    def _entry(self, job: int) -> detached.Entry:
        entry = self._store.entry(job)
        if not (series := self._series(entry.user, job)):
            return entry
        oldest = next((work.label for work in series.under_way.values() if work.future), "")
        return replace(entry, under_way=oldest, obstacle=series.obstacle)

    def _schedule(self, job: int) -> detached.Entry:
        entry = self._store.entry(job)
        if entry.unfinished:
            self._agendas.setdefault(entry.user, Agenda(entry.user)).start_over(job, entry.priority)
        return entry

    def _note(self, work: Work) -> None:
        """On a runner's threads."""
        self._ended.append(work)
        self.errands.add(bool)  # which wakes the loop

    def _feed(self, user: str, agenda: Agenda) -> None:
        batches = defaultdict[Window, list[Work]](list)
        while series := agenda.next_series(self.config.quota_of(user).queued_jobs):
            if work := self._next_work(agenda, series):
                batches[series.window].append(work)
        for window, batch in batches.items():
            if window not in self._runners:
                self._runners[window] = Runner(window, partial(self._connect, user), self._note)
            self._runners[window].run(batch)

    def _connect(self, user: str) -> Client:
        return open_link(LocalLink(self.address, 0.0, 60.0, self.token, user))

    def _next_work(self, agenda: Agenda, series: Series) -> Work | None:
        if not (items := self._store.unfinished_items(series.job, series.next_item, 1)):
            agenda.set_aside(series)
            return None
        if not series.shared:
            shared = self._store.record(series.job, SHARED)
            if (device := records.only_device(shared)) is not None and agenda.pin(series, device):
                return None
            series.shared = shared
        item, series.next_item = items[0], items[0] + 1
        if item in series.under_way:
            return None
        return agenda.take(series, item, self._store.record(series.job, item))

    def _save_results(self) -> None:
        """Together, or else one by one, so that a large one holds up no other."""
        if ended := [self._ended.popleft() for _ in range(len(self._ended))]:
            try:
                self._save(ended)
            except Unavailable:
                self._unsaved += ended
        if self._unsaved and monotonic() >= self._next_saving:
            unsaved, self._unsaved = self._unsaved, []
            for work in unsaved:
                try:
                    self._save([work])
                except Unavailable as error:
                    work.series.obstacle = f"{error} Results wait in memory."
                    self._unsaved.append(work)
            if self._unsaved:
                log.error("%s", self._unsaved[0].series.obstacle)
                self._next_saving = monotonic() + RETRY_SECONDS

    def _save(self, ended: list[Work]) -> None:
        with self._database.growth():
            for work in ended:
                if not (work.is_put_off or (series := work.series).is_dropped):
                    quota = self._quota(series.user)
                    self._store.finish(series.job, series.user, work.item, work.outcome, quota)
        for work in ended:
            self._agendas[work.series.user].release(work)


run(Keeper)
