"""A stream's two ends on TCP, encrypted with CURVE: one listens, and the other calls."""

from collections.abc import Callable, Iterator
from socket import gethostbyname
from urllib.parse import urlsplit

import zmq

from gpusched.errors import Unavailable
from gpusched.protocol.keys import public_of
from gpusched.protocol.sockets import Socket, is_readable, open_socket
from gpusched.protocol.stream import STRANDS, Header, Kind, Packet, Payload, Stream

_MORE_NOW, _NOW = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)
_DEAD_MILLISECONDS = 10_000


def open_beside(kind: int) -> Socket:
    """In the context whose threads encrypt."""
    return open_socket(kind, threads=STRANDS)


def _open(kind: int, secret: str) -> Socket:
    socket = open_beside(kind)
    socket.curve_secretkey = bytes.fromhex(secret)
    # A window bounds what is sent. With heartbeats, libzmq aborts at a full receiving queue.
    socket.sndhwm = socket.rcvhwm = 0
    socket.heartbeat_ivl, socket.heartbeat_timeout = 2000, _DEAD_MILLISECONDS
    # That timeout starts only once a heartbeat has left, which it cannot behind a full buffer.
    socket.tcp_maxrt = _DEAD_MILLISECONDS
    return socket


def _send(socket: Socket, *frames: Payload) -> None:
    """One that cannot leave now is sent again once the other end misses it."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _MORE_NOW)
        socket.send(frames[-1], _NOW, copy=False)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise


def listen(address: str, secret: str) -> Socket:
    """A connection's identity is its caller's name, and then a byte for its strand."""
    router = _open(zmq.ROUTER, secret)
    router.curve_server, router.zap_domain, router.router_handover = True, b"gpusched", True
    router.router_mandatory, router.ipv6 = True, "[" in address
    try:
        router.bind(f"tcp://{address}")
    except zmq.ZMQError as error:
        raise Unavailable(f"The daemon cannot listen at {address}: {error}.") from None
    return router


def answer(router: Socket, name: bytes, strand: int, header: bytes, payload: Payload) -> None:
    _send(router, name + bytes([strand]), header, payload)


class Caller:
    def __init__(self, secret: str, server: str, name: bytes) -> None:
        self._keys, self._name = (secret, server), name
        self.stream = Stream(lambda strand, *frames: _send(self.dealers[strand], *frames))
        self.dealers = [self._open_dealer(0)]

    def dial(self, endpoint: str, watch: Callable[[Socket], object]) -> None:
        """`watch` gets each socket that `packets` must be read for."""
        self._endpoint, self._watch = endpoint, watch
        try:
            gethostbyname(urlsplit(endpoint).hostname or "")
        except (OSError, ValueError):
            self.dealers[0].ipv6 = True  # given the choice, ZeroMQ would try nothing else
        self._connect(self.dealers[0])

    def packets(self) -> Iterator[Packet]:
        while readable := [dealer for dealer in self.dealers if is_readable(dealer)]:
            for dealer in readable:
                header, payload = dealer.recv(), dealer.recv(copy=False)
                yield from self.stream.accept(Header.read(header), payload.buffer)
            self._widen()

    def close(self) -> None:
        for dealer in self.dealers:
            dealer.close(linger=500)

    def _open_dealer(self, strand: int) -> Socket:
        secret, server = self._keys
        dealer = _open(zmq.DEALER, secret)
        dealer.curve_publickey = bytes.fromhex(public_of(secret))
        dealer.curve_serverkey = bytes.fromhex(server)
        dealer.routing_id, dealer.affinity = self._name + bytes([strand]), 1 << strand
        return dealer

    def _connect(self, dealer: Socket) -> None:
        dealer.connect(self._endpoint)
        self._watch(dealer)

    def _widen(self) -> None:
        """One at a time, or the listener would give them all to the same thread."""
        if (
            self.stream.is_fast
            and (strand := len(self.dealers)) == len(self.stream.strands) < STRANDS
        ):
            self.dealers.append(dealer := self._open_dealer(strand))
            dealer.ipv6 = self.dealers[0].ipv6
            self._connect(dealer)
            _send(dealer, Header(Kind.PULSE, strand).packed(), b"")
