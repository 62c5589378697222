"""Two ends of a stream, on connections that run at their own pace and now and then break."""

import random
from collections import deque

import pytest

from gpusched.errors import ProtocolError
from gpusched.protocol import stream
from gpusched.protocol.stream import Header, Kind, Stream

STRANDS, MIB = 4, 1 << 20


class End:
    def __init__(self):
        self.wires, self.got = [deque() for _ in range(STRANDS)], []
        self.stream = Stream(lambda strand, *frames: self.wires[strand].append(frames))
        for strand in range(STRANDS):
            self.take(Header(Kind.PULSE, strand).packed(), b"")
        self.stream.is_fast = True

    def take(self, header, payload):
        packets = self.stream.accept(Header.read(header), payload)
        self.got += [(packet.kind, bytes(packet.payload)) for packet in packets]


@pytest.mark.parametrize("seed", range(10))
def test_each_packet_arrives_once_and_in_order(seed, monkeypatch):
    chance, ends, turn, breaks = random.Random(seed), (End(), End()), 0, 0
    monkeypatch.setattr(stream, "monotonic", lambda: 1 + turn / 200)
    data, posted = memoryview(chance.randbytes(3 * MIB)), ([], [])
    for end, expected in zip(ends, posted, strict=True):
        for _ in range(20):
            end.stream.post_chunks(array := data[chance.randrange(len(data)) :], 0)
            end.stream.post(Kind.MESSAGE, message := chance.randbytes(8))
            expected += [array, message]
    paces = [chance.random() + 0.05 for _ in range(STRANDS)]
    while any(sum(kind == Kind.MESSAGE for kind, _ in end.got) < 20 for end in ends):
        turn += 1
        assert turn < 50_000
        sender, receiver = chance.sample(ends, 2)
        (wire,) = chance.choices(sender.wires, paces)
        if chance.random() < 0.02:
            breaks += bool(wire)
            wire.clear()
        elif wire:
            receiver.take(*wire.popleft())
        if turn % 100 == 0:
            sender.stream.signal(Kind.PULSE)
    assert breaks
    for end, expected in zip(ends, posted[::-1], strict=True):
        assert b"".join(payload for _, payload in end.got) == b"".join(expected)


def test_a_stalled_strand_stops_the_others_within_the_window():
    sender, receiver = End(), End()
    sender.stream.post_chunks(memoryview(bytes(100 * MIB)), 0)
    crossed = 0
    while any(sender.wires[1:]):
        for one, other in ((sender, receiver), (receiver, sender)):
            for wire in one.wires[1:]:
                while wire:
                    crossed += len(wire[0][1])
                    other.take(*wire.popleft())
    assert MIB < crossed <= 16 * MIB
    assert not receiver.got


def test_after_a_loss_one_strand_at_a_time_has_the_link():
    sender = End()
    sender.stream.post_chunks(memoryview(bytes(8 * MIB)), 0)
    for strand, wire in enumerate(sender.wires):
        wire.clear()
        sender.take(Header(Kind.REWIND, strand).packed(), b"")
    sender.stream.post_chunks(memoryview(bytes(MIB)), 0)
    assert [len(wire) for wire in sender.wires] == [8 + 4, 0, 0, 0]
    sender.take(Header(Kind.PULSE, 0, received=8).packed(), b"")
    sender.take(Header(Kind.REWIND, 2).packed(), b"")
    assert [len(wire) for wire in sender.wires] == [8 + 4, 0, 8, 0]


def test_a_peer_that_ignores_the_window_is_refused():
    receiver, chunk = End(), bytes(64 * MIB)
    for number in range(4):
        receiver.take(Header(Kind.CHUNK, 1, number, order=number + 1).packed(), chunk)
    with pytest.raises(ProtocolError, match="out of order"):
        receiver.take(Header(Kind.CHUNK, 1, 4, order=5).packed(), chunk)
