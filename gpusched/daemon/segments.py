"""Descriptors of shared memory, and the cap on how much of it is pinned.

Clients bring segments. Contexts bring the slabs of resident arrays, which live for as long as
their descriptor is open here.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from gpusched.config import Config
from gpusched.daemon.loop import Peer
from gpusched.errors import Denied, ProtocolError
from gpusched.protocol import memory
from gpusched.protocol.jobs import OFFSET_BITS
from gpusched.protocol.messages import Fetch, Keep, Shared, Unshare

MAX_SEGMENTS = 1024  # of one client; each costs the daemon a descriptor


@dataclass
class Segment:
    user: str
    shared: Shared
    descriptors: list[int] = field(default_factory=list)  # one, once it has been made
    mapped_by: set[bytes] = field(default_factory=set)  # the tokens of those to tell of its end


class Segments:
    def __init__(self, config: Callable[[], Config], peers: dict[bytes, Peer]) -> None:
        self._config, self._peers = config, peers
        self.pinned = Counter[str]()  # bytes, by user
        self._segments: dict[int, Segment] = {}

    def add(self, number: int, descriptor: int, size: int, user: str, held: int) -> Shared:
        if not memory.is_segment(descriptor, size):
            raise ProtocolError("Shared memory must be a sealed memfd of the stated size.")
        if held >= MAX_SEGMENTS:
            raise Denied(f"A client may share {MAX_SEGMENTS} segments of memory at a time.")
        if number in self._segments:
            raise Denied("Another client's shared memory has that number.")
        segment = self.expect(number, user)
        self.fill(segment, descriptor, size, on_host=True)
        return segment.shared

    def expect(self, number: int, user: str) -> Segment:
        return self._segments.setdefault(number, Segment(user, Shared(number, 0, False)))

    def fill(self, segment: Segment, descriptor: int, size: int, on_host: bool) -> None:
        """Where two contexts made the same slab, the first one's counts."""
        if not segment.descriptors:
            segment.descriptors.append(os.dup(descriptor))
            config, user = self._config(), segment.user
            quota = config.quota_of(user).pinned_memory
            fits = self.pinned.total() + size <= config.pinned_memory
            fits = fits and (quota is None or self.pinned[user] + size <= quota)
            segment.shared.size, segment.shared.pinned = size, on_host and fits
            self.pinned[user] += size * segment.shared.pinned

    def serve(
        self, request: Fetch | Keep, brought: list[int], user: str | None, context: Peer
    ) -> tuple[Shared, *tuple[int, ...]]:
        found = self._segments.get(request.segment)
        if found is None or found.user != user:
            raise Denied("The job names shared memory that is not its user's.")
        found.mapped_by = (found.mapped_by & self._peers.keys()) | {context.token}
        if isinstance(request, Keep) and brought:
            self.fill(found, brought[0], request.size, request.on_host)
        return found.shared, *found.descriptors

    def is_set(self, place: int, user: str) -> bool:
        """Whether that byte of the user's memory is other than 0."""
        number, offset = divmod(place, 1 << OFFSET_BITS)
        found = self._segments.get(number)
        if not (found and found.user == user and found.descriptors):
            return False
        return os.pread(found.descriptors[0], 1, offset) not in (b"", b"\0")

    def remove(self, number: int) -> None:
        if not (found := self._segments.pop(number, None)):
            return
        for descriptor in found.descriptors:
            os.close(descriptor)
        self.pinned[found.user] -= found.shared.size * found.shared.pinned
        for token in found.mapped_by & self._peers.keys():
            self._peers[token].send(Unshare(number))
