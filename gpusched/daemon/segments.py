"""The memory that clients have shared, and the cap on how much of it is pinned."""

import os
from dataclasses import dataclass, field

from gpusched.daemon.loop import Peer
from gpusched.errors import Denied, ProtocolError
from gpusched.protocol import memory
from gpusched.protocol.messages import Shared, Unshare

MAX_SEGMENTS = 1024  # of one client; each costs the daemon a descriptor


@dataclass
class Segment:
    descriptor: int
    user: int
    shared: Shared
    mapped_by: set[bytes] = field(default_factory=set)  # contexts' tokens


class Segments:
    def __init__(self, pinned_cap: int, peers: dict[bytes, Peer]) -> None:
        self._pinned_room, self._peers = pinned_cap, peers
        self._segments: dict[int, Segment] = {}
        self._latest = 0

    def add(self, descriptor: int, size: int, user: int, held: int) -> Shared:
        if not memory.is_segment(descriptor, size):
            raise ProtocolError("Shared memory must be a sealed memfd of the stated size.")
        if held >= MAX_SEGMENTS:
            raise Denied(f"A client may share {MAX_SEGMENTS} segments of memory at a time.")
        self._latest += 1
        shared = Shared(self._latest, size, pinned=size <= self._pinned_room)
        self._segments[shared.segment] = Segment(os.dup(descriptor), user, shared)
        self._pinned_room -= size * shared.pinned
        return shared

    def fetch(self, segment: int, user: int | None, context: Peer) -> Segment:
        found = self._segments.get(segment)
        if found is None or found.user != user:
            raise Denied("The job names shared memory that is not its user's.")
        found.mapped_by = (found.mapped_by & self._peers.keys()) | {context.token}
        return found

    def remove(self, segment: int) -> None:
        found = self._segments.pop(segment)
        os.close(found.descriptor)
        self._pinned_room += found.shared.size * found.shared.pinned
        for token in found.mapped_by & self._peers.keys():
            self._peers[token].send(Unshare(segment))
