"""Keeps detached jobs: stores them, has them run, and hands out their results."""

import contextlib
from collections import deque
from time import monotonic
from typing import Any

import msgspec

from gpusched.errors import Denied, Error, ProtocolError, Unavailable
from gpusched.protocol import detached, messages
from gpusched.protocol.codec import encode
from gpusched.protocol.detached import BATCH_BYTES, BATCH_PIECES, SHARED, Reply
from gpusched_agents.base import Agent, log, run
from gpusched_agents.runner import Runner, Series, Work
from gpusched_agents.store import Store
from gpusched_client.connecting import open_link
from gpusched_client.local_link import LocalLink

_WINDOW_ITEMS, _WINDOW_BYTES = 1024, 256 << 20  # under way for one user
_WAIT_SECONDS, _RETRY_SECONDS, _EXPIRY_SECONDS = 2.0, 2.0, 60.0
_read_request = msgspec.msgpack.Decoder(detached.Request).decode


class Keeper(Agent):
    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        self._store, self._runners = Store(self.config.state_folder), dict[str, Runner]()
        self._ended, self._waiting = deque[Work](), list[tuple[float, messages.Keeping]]()
        self._uploads: dict[int, set[tuple[str, int]]] = {}  # unsealed, by client
        self._next_expiry = self._next_try = 0.0
        for job in self._store.unfinished_jobs():
            self._schedule(job)

    def serve(self) -> None:
        super().serve()
        with contextlib.suppress(Unavailable):
            self._save_results()
        self._store.close()

    def attend(self) -> float:
        now = monotonic()
        try:
            if now >= self._next_try:
                self._save_results()
            if now >= self._next_try:
                for runner in self._runners.values():
                    self._feed(runner)
            if now >= self._next_expiry:
                self._next_expiry = now + min(_EXPIRY_SECONDS, max(self.config.keep_results, 1))
                self._store.expire(self.config.keep_results, set().union(*self._uploads.values()))
        except Unavailable as error:
            log.error("%s Results wait in memory.", error)
            self._next_try = now + _RETRY_SECONDS
        waiting, self._waiting = self._waiting, []
        for deadline, message in waiting:
            self._answer(message, deadline)
        due = [self._next_expiry, *(deadline for deadline, _ in self._waiting[:1])]
        return max(min(due + [self._next_try] * (self._next_try > now)) - now, 0) + 0.001

    def on_request(self, message: messages.Keeping) -> None:
        if message.user:
            return self._answer(message, monotonic() + _WAIT_SECONDS)
        with contextlib.suppress(Unavailable), self._store.transaction():  # that client has gone
            for user, token in self._uploads.pop(message.client, ()):
                self._store.abandon(user, token)
        return None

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
                with store.transaction():
                    store.abandon(user, request.token)
                return Reply()
            case detached.ListAll():
                jobs = store.latest(None if asker.is_admin else user, min(request.most, 10_000))
                return Reply(list(map(store.entry, jobs)))
        # An admin may see and stop others' jobs, but gets nobody's results.
        is_open = asker.is_admin and not isinstance(request, detached.Read)
        if (owner := getattr(request, "user", "") or user) != user and not asker.is_admin:
            raise Denied("Only an admin may act on another user's job.")
        if not (job := store.find(owner, request.job, is_open)):
            return Reply()
        reply = Reply([entry := store.entry(job)])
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
        reply.count = self._carry_out(request.action, job, entry.user)
        return reply

    def _upload(self, asker: messages.Keeping, upload: detached.Upload) -> Reply:
        unsealed = self._uploads.setdefault(asker.client, set())
        with self._store.transaction():
            job = self._store.upload(asker.user, upload, self._quota(asker.user))
        if not upload.seal:
            unsealed.add((asker.user, upload.token))
            return Reply()
        unsealed.discard((asker.user, upload.token))
        return Reply([self._schedule(job)])

    def _carry_out(self, action: str, job: int, user: str) -> int:
        store = self._store
        change = {"cancel": store.cancel, "delete": store.delete, "rerun": store.rerun}[action]
        try:
            with self._store.transaction():
                count = change(job)
        except Unavailable:
            self._store.drop_ballast()
            with self._store.transaction():
                count = change(job)
        if action == "rerun":
            self._schedule(job)
        elif (runner := self._runners.get(user)) and (series := runner.series.get(job)):
            runner.stop(series)
        return count

    def _quota(self, user: str) -> int:
        return int(self.config.quota_of(user).stored_results)

    def _schedule(self, job: int) -> detached.Entry:
        entry = self._store.entry(job)
        if (user := entry.user) not in self._runners:
            self._runners[user] = Runner(
                lambda: open_link(LocalLink(self.address, 0.0, 60.0, self.token, user)), self._note
            )
        if entry.unfinished:
            runner = self._runners[user]
            runner.start_over(runner.series.get(job) or Series(job, user, entry.priority))
        return entry

    def _note(self, work: Work) -> None:
        """On a runner's thread."""
        self._ended.append(work)
        self.errands.add(bool)  # which wakes the loop

    def _feed(self, runner: Runner) -> None:
        """Higher priorities have a wider window, so that a long sweep holds up no urgent job."""
        batch = list[Work]()
        while series := runner.next_series():
            width = 1 + (len(runner.waiting) > 1)
            is_heavy = runner.size > width * _WINDOW_BYTES and runner.count > 1
            if is_heavy or runner.count >= width * _WINDOW_ITEMS:
                break
            if not (items := self._store.unfinished_items(series.job, series.next_item, 1)):
                runner.set_aside(series)
                continue
            item, series.next_item = items[0], items[0] + 1
            if item not in series.under_way:
                series.shared = series.shared or self._store.record(series.job, SHARED)
                batch.append(runner.take(series, item, self._store.record(series.job, item)))
        if batch:
            runner.run(batch)

    def _save_results(self) -> None:
        ended = [self._ended[index] for index in range(len(self._ended))]
        with self._store.transaction():
            for work in ended:
                series = work.series
                if work.outcome is not None and not series.is_dropped:
                    quota = self._quota(series.user)
                    self._store.finish(series.job, series.user, work.item, work.outcome, quota)
        for work in ended:
            self._ended.popleft()
            self._runners[work.series.user].release(work)
            if work.outcome is None:
                self._next_try = monotonic() + _RETRY_SECONDS


run(Keeper)
