"""The daemon's one thread: a ZeroMQ socket for messages, and descriptors for all else."""

import heapq
import logging
import secrets
import select
from collections import deque
from collections.abc import Callable
from itertools import count
from time import monotonic
from typing import Any

import zmq

from gpusched.errors import ProtocolError
from gpusched.protocol import sockets, spinning
from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.messages import Message, Refused

log = logging.getLogger("gpusched")
_MORE_TO_COME, _DONT_WAIT, _RCVMORE = int(zmq.SNDMORE), int(zmq.DONTWAIT), int(zmq.RCVMORE)


class Peer:
    """A process that may use the socket, because it was given this token as its identity."""

    decoder: Decoder[Any]
    early: list[Message] | None = None  # what it was sent while it was starting

    def __init__(self, loop: "Loop", token: bytes = b"") -> None:
        self.loop = loop
        self.token = token or secrets.token_hex(16).encode()
        loop.peers[self.token] = self

    def receive(self, message: Any) -> None:
        raise NotImplementedError

    def send(self, message: Message) -> bool:
        if self.early is not None:
            self.early.append(message)
            return True
        return self.loop.send(self.token, message)

    def send_early(self) -> None:
        early, self.early = self.early or [], None
        for message in early:
            self.send(message)

    def forget(self) -> None:
        self.loop.peers.pop(self.token, None)


class Loop:
    def __init__(self, max_unread: int) -> None:
        self.peers: dict[bytes, Peer] = {}
        self.router = sockets.open_socket(zmq.ROUTER)
        self.router.router_mandatory = True  # or it would drop messages in silence
        self.router.sndhwm = max_unread
        self._watched: dict[int, Callable[[], None]] = {}
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = count()
        self._deferred = deque[tuple[Peer, Message]]()
        self._descriptors = select.epoll()
        self._poller = zmq.Poller()
        self._poller.register(self.router, zmq.POLLIN)
        self._poller.register(self._descriptors.fileno(), zmq.POLLIN)

    def watch(self, descriptor: int, on_readable: Callable[[], None]) -> None:
        self._watched[descriptor] = on_readable
        self._descriptors.register(descriptor, select.EPOLLIN)

    def unwatch(self, descriptor: int) -> None:
        del self._watched[descriptor]
        self._descriptors.unregister(descriptor)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (monotonic() + seconds, next(self._numbers), callback))

    def send(self, token: bytes, message: Message) -> bool:
        """False where the peer has gone, or has stopped reading."""
        body = encode(message)
        try:
            self.router.send(token, _MORE_TO_COME | _DONT_WAIT)
        except zmq.ZMQError:
            return False
        self.router.send(body, _DONT_WAIT)
        return True

    def defer(self, peer: Peer, message: Message) -> None:
        """It is sent after the next turn, so that it delays nothing more urgent."""
        self._deferred.append((peer, message))

    def send_deferred(self, count: int | None = None) -> None:
        for _ in range(len(self._deferred) if count is None else count):
            peer, message = self._deferred.popleft()
            if peer.token in self.peers:
                peer.send(message)

    def turn(self, timeout: float | None, is_busy: bool) -> None:
        """Handle one message and one descriptor, or wait for them."""
        while self._timers and self._timers[0][0] <= monotonic():
            heapq.heappop(self._timers)[-1]()
            timeout = 0.0  # what it did may have changed the caller's
        if deferred := len(self._deferred):
            spinning.spin(self._handle_news, spinning.DEFERRED_SECONDS)
            self.send_deferred(deferred)
            return
        if self._timers:
            due = self._timers[0][0] - monotonic()
            timeout = due if timeout is None else min(due, timeout)
        seconds = spinning.BUSY_SPIN_SECONDS if is_busy else spinning.SPIN_SECONDS
        if not spinning.spin(
            self._handle_news, seconds if timeout is None else min(seconds, timeout)
        ):
            self._poller.poll(None if timeout is None else int(max(timeout, 0) * 1000) + 1)
            self._handle_news()

    def _handle_news(self) -> bool:
        # Descriptors first, so that no job joins a context which a departure is about to close.
        # One at a time: a callback may close a descriptor, and its number may be used again.
        for descriptor, _ in (ready := self._descriptors.poll(0, 1)):
            self._watched[descriptor]()
        if has_message := sockets.is_readable(self.router):
            self._receive()
            spinning.after_send()
        return has_message or bool(ready)

    def _receive(self) -> None:
        identity, body = self.router.recv(), self.router.recv()
        has_more = False
        while self.router.get(_RCVMORE):
            has_more = True
            self.router.recv()
        if peer := self.peers.get(identity.removesuffix(sockets.SENDER)):
            try:
                if has_more:
                    raise ProtocolError("A message is malformed: it has several frames.")
                message = peer.decoder.decode(body)
            except ProtocolError as error:
                peer.send(Refused.of(error))
            else:
                peer.receive(message)
