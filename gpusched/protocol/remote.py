"""How a client on another machine talks to the gateway.

The gateway keeps a mirror of each of the client's segments. A job's inputs are copied to it before
the job, and its outputs back before its result. ZeroMQ reconnects by itself but loses what was
under way, so packets are numbered, and kept until they are acknowledged.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from mmap import mmap
from socket import gethostbyname
from time import monotonic
from typing import NamedTuple
from urllib.parse import urlsplit

import zmq

from gpusched.errors import ProtocolError, Unavailable
from gpusched.protocol.jobs import ARRAY, OFFSET_BITS, Job, aligned
from gpusched.protocol.keys import public_of
from gpusched.protocol.sockets import Socket, open_socket
from gpusched.ranges import Range, joined

HEADER = struct.Struct("<BQQQ")  # the kind, its number, how many have been received, and a place
PULSE_SECONDS = 0.5
_CHUNK_BYTES, _WINDOW_BYTES, _ACKNOWLEDGED_BYTES, _LEAST_BYTES = 256 << 10, 8 << 20, 1 << 20, 512
_MORE_NOW = int(zmq.SNDMORE | zmq.DONTWAIT)
Payload = bytes | memoryview


class Kind(IntEnum):
    MESSAGE = 0  # for the scheduler, or from it
    SIDE = 1  # what a local client says on its side socket
    CHUNK = 2
    PULSE = 3  # the others from here on have no number of their own
    REWIND = 4
    GONE = 5


class Packet(NamedTuple):
    kind: int
    payload: Payload
    place: int = 0


def open_tcp(kind: int, secret: str) -> Socket:
    socket = open_socket(kind)
    socket.curve_secretkey = bytes.fromhex(secret)
    # A window bounds what is sent. With heartbeats, libzmq aborts at a full receiving queue.
    socket.sndhwm = socket.rcvhwm = 0
    socket.heartbeat_ivl, socket.heartbeat_timeout = 2000, 10_000
    return socket


def listen(address: str, secret: str) -> Socket:
    router = open_tcp(zmq.ROUTER, secret)
    router.curve_server, router.zap_domain, router.router_handover = True, b"gpusched", True
    router.router_mandatory, router.ipv6 = True, "[" in address
    try:
        router.bind(f"tcp://{address}")
    except zmq.ZMQError as error:
        raise Unavailable(f"The daemon cannot listen at {address}: {error}.") from None
    return router


def open_dealer(secret: str, server: str, identity: bytes) -> Socket:
    dealer = open_tcp(zmq.DEALER, secret)
    dealer.curve_publickey = bytes.fromhex(public_of(secret))
    dealer.curve_serverkey, dealer.routing_id = bytes.fromhex(server), identity
    return dealer


def dial(dealer: Socket, endpoint: str) -> None:
    """Given the choice, ZeroMQ tries only IPv6, where most daemons do not listen."""
    try:
        gethostbyname(urlsplit(endpoint).hostname or "")
    except (OSError, ValueError):
        dealer.ipv6 = True
    dealer.connect(endpoint)


def sources_of(rows: bytes, jobs: Iterable[Job] = ()) -> list[Range]:
    """In rows of ARRAY, and of these jobs' textures."""
    textures = (texture for job in jobs if job.extras for texture in job.extras.textures)
    return _places(rows, 2) + [(each.source, each.source + each.size) for each in textures]


def targets_of(rows: bytes) -> list[Range]:
    return _places(rows, 3)


def _places(rows: bytes, column: int) -> list[Range]:
    """With the padding between small arrays, so that neighbours stay neighbours."""
    return [
        (start, start + (aligned(row[1] + row[4]) if row[5] else row[1]))
        for row in ARRAY.iter_unpack(rows)
        if (start := row[column])
    ]


def view(segments: Mapping[int, mmap], start: int, end: int) -> memoryview:
    offset, memory = start & (1 << OFFSET_BITS) - 1, segments.get(start >> OFFSET_BITS)
    if memory is None or offset + end - start > len(memory):
        raise ProtocolError("A job names memory outside its client's segments.")
    return memoryview(memory)[offset : offset + end - start]


class Stream:
    """Delivers each packet once and in order."""

    def __init__(self, send: Callable[[bytes, Payload], object]) -> None:
        self._send = send
        self._waiting: deque[Packet] = deque()
        self._unacknowledged: deque[Packet] = deque()
        self._first = self._in_flight = self._received = self._owed = 0
        self._asked_again = 0.0
        self.last_heard = monotonic()

    def post(self, kind: Kind, payload: bytes) -> None:
        self._waiting.append(Packet(kind, payload))
        self._pump()

    def post_memory(self, segments: Mapping[int, mmap], ranges: Iterable[Range]) -> None:
        for start, end in joined(ranges):
            whole = view(segments, start, end)
            for done in range(0, end - start, _CHUNK_BYTES):
                self._waiting.append(
                    Packet(Kind.CHUNK, whole[done : done + _CHUNK_BYTES], start + done)
                )

    def signal(self, kind: Kind) -> None:
        self._transmit(self._first + len(self._unacknowledged), Packet(kind, b""))

    def accept(self, header: bytes, payload: Payload) -> Packet | None:
        """The packet, if it is the next one or says that the other end has gone."""
        if len(header) != HEADER.size:
            raise ProtocolError("A packet is malformed. Install the same gpusched at both ends.")
        (kind, number, received, place), self.last_heard = HEADER.unpack(header), monotonic()
        while self._first < received and self._unacknowledged:
            self._in_flight -= max(len(self._unacknowledged.popleft().payload), _LEAST_BYTES)
            self._first += 1
        if kind == Kind.REWIND:
            for again in enumerate(self._unacknowledged, self._first):
                self._transmit(*again)
        self._pump()
        if kind == Kind.GONE:
            return Packet(kind, payload)
        if number > self._received and self.last_heard > self._asked_again + PULSE_SECONDS:
            self._asked_again = self.last_heard
            self.signal(Kind.REWIND)
        if number != self._received or kind >= Kind.PULSE:
            return None
        self._received += 1
        self._owed += max(len(payload), _LEAST_BYTES)
        if self._owed >= _ACKNOWLEDGED_BYTES:
            self.signal(Kind.PULSE)
        return Packet(kind, payload, place)

    def _pump(self) -> None:
        while self._waiting and self._in_flight < _WINDOW_BYTES:
            packet = self._waiting.popleft()
            self._transmit(self._first + len(self._unacknowledged), packet)
            self._unacknowledged.append(packet)
            self._in_flight += max(len(packet.payload), _LEAST_BYTES)

    def _transmit(self, number: int, packet: Packet) -> None:
        self._owed = 0
        self._send(HEADER.pack(packet.kind, number, self._received, packet.place), packet.payload)


def send_frames(socket: Socket, *frames: Payload) -> None:
    """One that cannot leave now is sent again once the other end misses it."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _MORE_NOW)
        socket.send(frames[-1], zmq.DONTWAIT, copy=False)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
