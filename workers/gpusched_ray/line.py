"""Stands in for a far context: it sends each run's arrays ahead of it, and fetches its results."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError

from gpusched.errors import MALFORMED, Error, OutOfMemory, malformed
from gpusched.protocol import messages, sockets
from gpusched.protocol.codec import Decoder, encode
from gpusched_client.markers import Array
from gpusched_ray import freight
from gpusched_ray.belt import Belt
from gpusched_ray.courier import Delivery
from gpusched_ray.freight import Parcel
from gpusched_ray.views import Parts, Views, pieces, within

if TYPE_CHECKING:
    from gpusched_ray.post import Post

# Ray takes milliseconds for any object. But inline bytes all pass through the bridge's one loop,
# and hold up what follows them to that device.
_INLINE_BYTES, _INLINE_BYTES_WHEN_IDLE, _INLINE_SECONDS = 2 << 20, 64 << 20, 0.25
_decoder = Decoder[messages.ToContext](messages.ToContext)


class Line:
    def __init__(self, post: "Post", token: bytes) -> None:
        self._post, self._token, address = post, token, post.bridge.address
        self._views = Views(address, token)
        self._daemon = sockets.connect(address, token)
        post.bridge.watch(self._daemon, self._on_orders)
        self._outward, self._inward = Belt(post), Belt(post)
        self._parked: dict[int, tuple[messages.Run, bytes]] = {}
        self._fixed: set[int] = set()  # that the outpost has
        self._awaited: dict[int, tuple[int, Parts]] = {}  # by run: its targets' size, and homes

    @property
    def is_idle(self) -> bool:
        return not self._awaited

    def on_report(self, message: messages.FromContext, is_inline: bool) -> Delivery:
        tasks, parts = list[Callable[[], None]](), Parts()
        if isinstance(message, messages.Ran):
            size, parts = self._awaited.pop(message.run, (0, []))
            if message.measured:
                message.measured = self._post.on_our_clock(message.measured)
                if not is_inline:
                    tasks = [partial(self._fetch, message.run, parts, *p) for p in pieces(size)]
        report = partial(self._report, message, bool(tasks))
        return Delivery(partial(self._write, parts), partial(self._inward.add, tasks, report))

    def close_after_reports(self, then: Callable[[], object]) -> None:
        self._inward.add([], lambda _: then())
        self._inward.add([], lambda _: self.close())

    def close(self) -> None:
        if self._post.lines.pop(self._token, None):
            self._post.bridge.unwatch(self._daemon)
            self._daemon.close(linger=1000)
            self._views.close()
            self._post.bridge.parking.discard(self)
            self._awaited.clear()

    def _report(self, message: messages.FromContext, was_fetched: bool, _: Error | None) -> None:
        self._daemon.send(encode(message))
        if was_fetched and isinstance(message, messages.Ran):
            self._post.courier.send(Parcel(b"", b"", fetched=message.run))

    def _fetch(self, run: int, parts: Parts, start: int, end: int) -> None:
        self._write(parts, start, ray.get(self._post.actor.unload.remote(run, start, end)))

    def _write(self, parts: Parts, start: int, data: Array) -> None:
        self._post.write(list(within(parts, start, start + len(data))), data)

    def unpark(self) -> None:
        """A run waits here while its client stages, and only those that come after it wait too."""
        waiting: set[int] = set()
        for number, (run, body) in list(self._parked.items()):
            if waiting.isdisjoint(run.after) and self._send(run, body):
                del self._parked[number]
            else:
                waiting.add(number)
        (self._post.bridge.parking.add if waiting else self._post.bridge.parking.discard)(self)

    def _on_orders(self) -> None:
        while not self._daemon.closed and sockets.is_readable(self._daemon):
            message = _decoder.decode(body := self._daemon.recv())
            if isinstance(message, messages.Unshare):
                self._views.release(message.segment)
            elif isinstance(message, messages.Run):
                self._parked[message.run] = message, body
            self.unpark()
            if isinstance(message, messages.ReleaseFixed):
                self._fixed.discard(message.fixed)
            if not isinstance(message, messages.Run | messages.Unshare):
                self._send(message, body)

    def _send(self, message: messages.ToContext, body: bytes) -> bool:
        parcel, parts, tasks = Parcel(self._token, body), Parts(), list[Callable[[], None]]()
        try:
            if isinstance(message, messages.Run) and not self._views.is_staged(message):
                return False
            if isinstance(message, messages.Run | messages.Move):
                tasks, parts = self._pack(message, parcel)
        except Error as error:
            parcel.problem = messages.Problem.of(error)
        except MALFORMED as error:
            parcel.problem = messages.Problem.of(malformed(error))
        self._outward.add(tasks, partial(self._dispatch, parcel, parts))
        return True

    def _dispatch(self, parcel: Parcel, parts: Parts, error: Error | None) -> None:
        if error:
            parcel.problem = messages.Problem.of(error)
        if parcel.problem and parcel.fixed:
            self._fixed.clear()
        self._post.courier.send(parcel, parts)

    def _pack(
        self, work: messages.Run | messages.Move, parcel: Parcel
    ) -> tuple[list[Callable[[], None]], Parts]:
        """Gives what must be done first, and the bytes that go with the message."""
        sources, targets = parcel.sources, parcel.targets = freight.areas(work)
        parcel.most_inline = _INLINE_BYTES
        if isinstance(work, messages.Run) and self._post.is_idle:
            in_time = max(int(_INLINE_SECONDS / self._post.byte_seconds), _INLINE_BYTES)
            parcel.most_inline = min(in_time, _INLINE_BYTES_WHEN_IDLE)
        identity, tasks = None, list[Callable[[], None]]()
        if isinstance(work, messages.Move):
            identity = work.source, work.version
            parts, homes = self._views.parts_of(work.source), self._views.parts_of(work.target)
        else:
            parts = self._views.parts(sources, sources.ranges)
            homes = self._views.parts(targets, freight.written(work, targets))
        fixed = work.launches[0].fixed if isinstance(work, messages.Run) else None
        if fixed and fixed.id not in self._fixed:
            area = parcel.fixed = freight.area_of_fixed(fixed)
            kept = self._views.parts(area, area.ranges)
            tasks += self._loads(-work.run, area.size, kept, (*area.ranges, fixed.id))
            self._fixed.add(fixed.id)
        self._awaited[work.run] = targets.size, homes
        if sources.size > parcel.most_inline:
            return tasks + self._loads(work.run, sources.size, parts, identity), []
        return tasks, parts

    def _loads(
        self, key: int, size: int, parts: Parts, identity: Hashable | None
    ) -> list[Callable[[], None]]:
        def load(start: int, end: int) -> None:
            piece = [part for _, part in within(parts, start, end)]
            shelf = self._post.bridge.shelf
            try:
                stored = shelf.put((identity, start), piece) if identity else ray.put(piece)
            except (ObjectStoreFullError, OutOfDiskError):
                raise OutOfMemory("Ray's object store is full, on the daemon's node.") from None
            if reason := ray.get(
                self._post.actor.load.remote(self._token, key, size, start, stored)
            ):
                raise OutOfMemory(f"On {self._post.node}: {reason}")

        return [partial(load, *piece) for piece in pieces(size)]
