"""Packets from one machine to another, each delivered once and in order.

ZeroMQ reconnects by itself but loses what was under way, so a *strand* numbers its packets and
keeps them until they are acknowledged. One core encrypts about a gigabyte a second, so a *stream*
spreads its chunks over several strands, each a connection, and puts them back in order.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from enum import IntEnum
from time import monotonic
from typing import NamedTuple

from gpusched.errors import ProtocolError
from gpusched.protocol.codec import MAX_MESSAGE_BYTES
from gpusched.protocol.spinning import CORES

STRANDS, _MOST_STRANDS = max(2, min(6, CORES // 2)), 16
PULSE_SECONDS = 0.5
_CHUNK_BYTES, _WINDOW_BYTES, _ACKNOWLEDGED_BYTES, _LEAST_BYTES = 256 << 10, 16 << 20, 2 << 20, 512
# A link counts as fast once it has moved this much in that time, and until it loses a packet. A
# slow one would share its rate among the strands until none kept its heartbeat.
_SAMPLE_BYTES, _SAMPLE_SECONDS = 4 << 20, 0.025
_HEADER = struct.Struct("<BBQQQQ")
Payload = bytes | memoryview
Sender = Callable[[int, bytes, Payload], object]  # on which strand, a header, and what follows it


class Kind(IntEnum):
    MESSAGE = 0
    SIDE = 1  # what a local client says on its side socket
    CHUNK = 2
    PULSE = 3  # the others from here on have no number of their own
    REWIND = 4
    GONE = 5


class Header(NamedTuple):
    kind: int
    strand: int = 0
    number: int = 0  # on its strand
    received: int = 0  # from the other end, on that strand
    order: int = 0  # in the stream
    place: int = 0

    @classmethod
    def read(cls, data: bytes) -> "Header":
        if len(data) != _HEADER.size or data[1] >= _MOST_STRANDS:
            raise ProtocolError("A packet is malformed. Install the same gpusched at both ends.")
        return cls._make(_HEADER.unpack(data))

    def packed(self) -> bytes:
        return _HEADER.pack(*self)


class Packet(NamedTuple):
    kind: int
    payload: Payload
    place: int = 0

    @property
    def weight(self) -> int:
        return max(len(self.payload), _LEAST_BYTES)


class _Strand:
    def __init__(self, index: int, send: Sender) -> None:
        self._index, self._send = index, send
        self._unacknowledged: deque[tuple[int, Packet]] = deque()  # with its order
        self.acknowledged = self._received = self._replayed = 0
        self.owed = self.moved = 0  # bytes
        self._asked_again, self.last_heard = 0.0, monotonic()

    def post(self, order: int, packet: Packet) -> int:
        """Gives its number."""
        self._transmit(number := self._next_number, order, packet)
        self._unacknowledged.append((order, packet))
        return number

    def signal(self, kind: Kind) -> None:
        self._transmit(self._next_number, 0, Packet(kind, b""))

    def accept(self, header: Header, packet: Packet) -> bool:
        """Whether it is the next one."""
        self.last_heard = monotonic()
        while self.acknowledged < header.received and self._unacknowledged:
            self.moved += self._unacknowledged.popleft()[1].weight
            self.acknowledged += 1
        if header.number > self._received and self.last_heard > self._asked_again + PULSE_SECONDS:
            self._asked_again = self.last_heard
            self.signal(Kind.REWIND)
        if header.number != self._received or header.kind >= Kind.PULSE:
            return False
        self._received += 1
        self.owed += packet.weight
        self.moved += packet.weight
        return True

    def replay(self) -> None:
        self._replayed = self._next_number
        for number, again in enumerate(self._unacknowledged, self.acknowledged):
            self._transmit(number, *again)

    @property
    def is_replaying(self) -> bool:
        return self.acknowledged < self._replayed

    @property
    def _next_number(self) -> int:
        return self.acknowledged + len(self._unacknowledged)

    def _transmit(self, number: int, order: int, packet: Packet) -> None:
        self.owed = 0
        header = Header(packet.kind, self._index, number, self._received, order, packet.place)
        self._send(self._index, header.packed(), packet.payload)


class Stream:
    """It has the first strand, and each other one from when it hears of it."""

    def __init__(self, send: Sender) -> None:
        self._send, self.strands = send, [_Strand(0, send)]
        self._waiting: deque[Packet] = deque()
        self._under_way: deque[tuple[_Strand, int, int]] = deque()  # with a number and a weight
        self._early: dict[int, Packet] = {}  # by their order
        self._sent = self._delivered = self._under_way_bytes = self._early_bytes = 0
        self.is_fast, self._sample = False, (0, monotonic())

    @property
    def last_heard(self) -> float:
        return min(strand.last_heard for strand in self.strands)

    def post(self, kind: Kind, payload: bytes) -> None:
        self._waiting.append(Packet(kind, payload))
        self._pump()

    def post_chunks(self, data: memoryview, place: int) -> None:
        """They are read as they leave."""
        for done in range(0, len(data), _CHUNK_BYTES):
            self._waiting.append(Packet(Kind.CHUNK, data[done : done + _CHUNK_BYTES], place + done))
        self._pump()

    def signal(self, kind: Kind) -> None:
        for strand in self.strands:
            strand.signal(kind)

    def accept(self, header: Header, payload: Payload) -> Iterator[Packet]:
        """Gives those whose turn has come, or this one if it says that the other end has gone."""
        packet = Packet(header.kind, payload, header.place)
        if header.kind == Kind.GONE:
            yield packet
            return
        while len(self.strands) <= header.strand:
            self.strands.append(_Strand(len(self.strands), self._send))
            self.strands[-1].signal(Kind.PULSE)
        is_new = (strand := self.strands[header.strand]).accept(header, packet)
        if header.kind == Kind.REWIND:
            self._on_loss(strand)
        self._sample_rate()
        self._pump()
        if not is_new:
            return
        if (
            header.order != self._delivered
            and self._early_bytes > _WINDOW_BYTES + MAX_MESSAGE_BYTES
        ):
            raise ProtocolError("Packets have come too far out of order.")
        self._early[header.order] = packet
        self._early_bytes += packet.weight
        if sum([strand.owed for strand in self.strands]) >= _ACKNOWLEDGED_BYTES:
            self.signal(Kind.PULSE)
        while due := self._early.pop(self._delivered, None):
            self._delivered += 1
            self._early_bytes -= due.weight
            yield due

    def _on_loss(self, strand: _Strand) -> None:
        """One strand replays at a time. The others are asked again."""
        self.is_fast = False
        if not any(other.is_replaying for other in self.strands if other is not strand):
            strand.replay()

    def _sample_rate(self) -> None:
        moved = sum([strand.moved for strand in self.strands])
        if moved >= self._sample[0] + _SAMPLE_BYTES:
            self.is_fast |= monotonic() < self._sample[1] + _SAMPLE_SECONDS
            self._sample = moved, monotonic()

    def _pump(self) -> None:
        """The window starts at the oldest packet under way, which bounds what comes early."""
        under_way = self._under_way
        while under_way and under_way[0][1] < under_way[0][0].acknowledged:
            self._under_way_bytes -= under_way.popleft()[2]
        while self._waiting and self._under_way_bytes < _WINDOW_BYTES:
            packet = self._waiting.popleft()
            is_spread = (weight := packet.weight) >= _CHUNK_BYTES // 4 and self.is_fast
            strand = self.strands[self._sent % len(self.strands) if is_spread else 0]
            under_way.append((strand, strand.post(self._sent, packet), weight))
            self._sent += 1
            self._under_way_bytes += weight
