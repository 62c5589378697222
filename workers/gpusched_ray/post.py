"""One actor, as the bridge sees it: from asking Ray for it until it is lost or given back."""

import contextlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from msgspec.structs import replace

from gpusched.errors import Error
from gpusched.lag import Lag
from gpusched.protocol import keys, messages, sockets, tcp
from gpusched.protocol.codec import Decoder
from gpusched.protocol.jobs import Measured
from gpusched.protocol.stream import Stream
from gpusched_client.markers import Array
from gpusched_ray.actor import Actor
from gpusched_ray.courier import Courier, Delivery
from gpusched_ray.freight import Parcel
from gpusched_ray.line import Line
from gpusched_ray.views import Parts

if TYPE_CHECKING:
    from gpusched_ray.bridge import Bridge

_THREADS = 6  # that move pieces at once
_PROBE_BYTES = 8 << 20
_Actor: Any = ray.remote(Actor)
_from_worker = Decoder[messages.FromWorker](messages.FromWorker)
_from_context = Decoder[messages.FromContext](messages.FromContext)
_for_worker = Decoder[messages.ToWorker](messages.ToWorker)


class Post:
    def __init__(self, bridge: "Bridge", number: int) -> None:
        self.bridge, self.number, self._secret = bridge, number, keys.new_secret()
        self.key, self.node, self._token = keys.public_of(self._secret), "", b""
        self.threads, self.lines = ThreadPoolExecutor(_THREADS), dict[bytes, Line]()
        stream = Stream(partial(tcp.answer, bridge.router, self.key.encode()))
        self.courier, self.byte_seconds = Courier(stream, self._on_parcel), inf
        self.is_granted = self.is_lost = self._is_near = False
        self._daemon: sockets.Socket | None = None
        self._writing, self._writers = threading.Condition(), 0
        self._lag = Lag()  # of its machine's clock
        is_card = bridge.kind == "cuda"
        needs = {"num_gpus": int(is_card), "num_cpus": int(not is_card)}
        self.actor = _Actor.options(max_concurrency=_THREADS + 1, **needs).remote()
        located = self.actor.locate.remote(bridge.address, messages.VERSION)
        self._when(located.future(), self._on_located)

    @property
    def is_idle(self) -> bool:
        return all(line.is_idle for line in self.lines.values())

    def start(self, token: bytes, orders: dict[str, Any]) -> None:
        bridge, self._token = self.bridge, token
        if self._is_near:
            ended = self.actor.serve_near.remote(token, bridge.address, orders)
        else:
            self._daemon = sockets.connect(bridge.address, token)
            bridge.watch(self._daemon, partial(self._on_orders, self._daemon))
            ended = self.actor.serve_far.remote(token, bridge.route_for(self._secret), orders)
        self._when(ended.future(), self.lose)

    def _on_parcel(self, parcel: Parcel) -> Delivery | None:
        if line := self.lines.get(parcel.token):
            return line.on_report(_from_context.decode(parcel.body), parcel.inline > 0)
        if parcel.token == self._token and self._daemon:
            message, forward = (
                _from_worker.decode(parcel.body),
                partial(self._daemon.send, parcel.body),
            )
            if isinstance(message, messages.ContextExited) and message.token in self.lines:
                self.lines[message.token].close_after_reports(forward)
            else:
                forward()
        return None

    def write(self, parts: Parts, data: Array) -> None:
        """Never once the daemon has been told of the loss, since the memory is then reused."""
        with self._writing:
            if self.is_lost:
                return
            self._writers += 1
        try:
            for offset, part in parts:
                part[:] = data[offset : offset + len(part)]
        finally:
            with self._writing:
                self._writers -= 1
                self._writing.notify()

    def on_our_clock(self, measured: Measured) -> Measured:
        lag = self._lag.given(measured.ended)
        first, second, third = (each and each + lag for each in measured.began)
        return replace(measured, ended=measured.ended + lag, began=(first, second, third))

    def lose(self, reason: object, is_news: bool = True) -> None:
        with self._writing:
            if self.is_lost:
                return
            self.is_lost = True
            self._writing.wait_for(lambda: not self._writers)
        self.bridge.head.submit(ray.kill, self.actor)
        self.threads.shutdown(wait=False, cancel_futures=True)
        for line in list(self.lines.values()):
            line.close()
        if self._daemon:
            self.bridge.unwatch(self._daemon)
            self._daemon.close()
        self.bridge.on_lost(self, _last_line(reason) if is_news else None)

    def _when(self, future: Future[Any], then: Any) -> None:
        def on_done() -> None:
            if not self.is_lost:
                self.lose(error) if (error := future.exception()) else then(future.result())

        self.bridge.errands.add_after(future, on_done)

    def _on_located(self, place: tuple[str, str, bool]) -> None:
        node, self.node, is_reached = place
        self._is_near, self.is_granted = is_reached and node == self.bridge.node, True
        self._when(self.threads.submit(self._time_the_way), self._on_timed)

    def _time_the_way(self) -> tuple[float, float]:
        def seconds(size: int) -> float:
            data, start = np.ones(size, np.uint8), monotonic()
            ray.get(self.actor.weigh.remote(data))
            return monotonic() - start

        if self._is_near:
            return 0.0, 0.0
        latency, bulk = (min(seconds(size) for _ in range(3)) for size in (1, _PROBE_BYTES))
        return latency, bulk / _PROBE_BYTES

    def _on_timed(self, way: tuple[float, float]) -> None:
        self.byte_seconds = way[1]
        self.bridge.tell_daemon(messages.Granted(self.number, self.node, self._is_near, *way))

    def _on_orders(self, daemon: sockets.Socket) -> None:
        while sockets.is_readable(daemon):
            if isinstance(
                message := _for_worker.decode(body := daemon.recv()), messages.StartContext
            ):
                with contextlib.suppress(Error, OSError):  # the daemon has given it up meanwhile
                    self.lines[message.token] = Line(self, message.token)
            self.courier.send(Parcel(self._token, body))


def _last_line(reason: object) -> str:
    """Ray's errors end with their cause."""
    return (str(reason).strip().splitlines() or [type(reason).__name__])[-1][:500]
