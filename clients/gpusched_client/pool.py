"""The memory that a client shares with its contexts.

A block returns to the pool when the last reference to it goes: a job's, or an array's.
"""

import contextlib
import threading
import weakref
from collections import deque
from time import monotonic
from typing import Any

import numpy as np
from msgspec import Struct

from gpusched.config import HOST_MEMORY
from gpusched.errors import OutOfMemory
from gpusched.protocol.jobs import OFFSET_BITS, aligned
from gpusched.protocol.memory import address_of
from gpusched.ranges import Gaps
from gpusched_client.dtypes import DType
from gpusched_client.interrupts import HeldInterrupts
from gpusched_client.link import Link
from gpusched_client.markers import Array

_STEP_BYTES = 2 << 20
_LARGEST_GROWTH = 256 << 20
# Small blocks stay out of large segments, which they would keep alive and a new context would pin.
_SMALL_BLOCK, _SMALL_SEGMENT = 256 << 10, 16 << 20
_FEW_RETURNED = 32
IDLE_SECONDS = 20.0


class Segment:
    def __init__(self, link: Link, size: int) -> None:
        self.number, self.memory = link.new_segment(size)
        self.size, self.address, self.gaps = size, address_of(self.memory), Gaps(size)
        self.last_used = monotonic()
        weakref.finalize(self, link.drop_segment, self.number).atexit = False


class Block(Struct, eq=False):
    segment: Segment
    offset: int
    size: int
    _returned: deque[Any]
    is_lent: bool = False

    @property
    def place(self) -> int:
        return self.segment.number << OFFSET_BITS | self.offset

    def __del__(self) -> None:  # it may run anywhere, so it takes no lock
        self._returned.append((self.segment, self.offset, self.size, self.is_lent))

    def view(self, shape: tuple[int, ...], dtype: DType, start: int = 0) -> Array:
        """Valid only while something else holds the block."""
        return np.ndarray(shape, dtype, self.segment.memory, self.offset + start)


class Owner:
    """The base of an array in a block, which it keeps out of the pool."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.address = block.segment.address + block.offset
        self.__array_interface__ = {
            "shape": (block.size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }

    def array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self))


class Pool:
    def __init__(self, link: Link, spare_bytes: int) -> None:
        self.link, self._spare_bytes = link, spare_bytes
        self._lock = threading.Lock()
        self._segments: list[Segment] = []
        self._returned: deque[tuple[Segment, int, int, bool]] = deque()
        self._lent = 0

    def take(self, size: int) -> Block:
        size = aligned(size)
        with self._lock:
            if block := self._reuse(size):
                return block
            with HeldInterrupts():  # until the new memory has an owner, who will give it back
                return self._carve(size)

    def lend(self, block: Block) -> bool:
        """Whether a result may stay in its block, which saves copying it out."""
        with self._lock:
            if self._lent + block.size > self._spare_bytes:
                with HeldInterrupts():
                    self._collect()
            block.is_lent = self._lent + block.size <= self._spare_bytes
            self._lent += block.size * block.is_lent
            return block.is_lent

    def trim(self) -> None:
        with self._lock:
            self._collect()
            stale = monotonic() - IDLE_SECONDS
            self._segments = [
                s for s in self._segments if not s.gaps.is_unused or s.last_used > stale
            ]

    def retire(self) -> None:
        """Reuse nothing that exists now. A forked child may hold results that lie in it."""
        self._segments = [segment for segment in self._segments if segment.gaps.is_unused]

    def close(self) -> None:
        self._segments = []
        # Blocks that come back later must not keep their segments alive.
        self._returned.__init__((), 0)  # type: ignore[misc]

    def _reuse(self, size: int) -> Block | None:
        """Like jobs take like blocks. The last to come back needs no search, and may be cached."""
        if (count := len(self._returned)) <= _FEW_RETURNED:
            for index in reversed(range(count)):
                segment, offset, own_size, was_lent = self._returned[index]
                if own_size == size and segment in self._segments:
                    del self._returned[index]
                    self._lent -= size * was_lent
                    return Block(segment, offset, size, self._returned)
        return None

    def _carve(self, size: int) -> Block:
        self._collect()
        if block := self._find(size):
            return block
        segment = self._grow(size)
        return Block(segment, segment.gaps.take(size) or 0, size, self._returned)

    def _find(self, size: int) -> Block | None:
        for segment in self._segments:
            if size <= _SMALL_BLOCK and segment.size > _SMALL_SEGMENT:
                continue
            if (offset := segment.gaps.take(size)) is not None:
                return Block(segment, offset, size, self._returned)
        return None

    def _collect(self) -> None:
        while self._returned:
            segment, offset, size, was_lent = self._returned.popleft()
            segment.gaps.give_back(offset, size)
            segment.last_used = monotonic()
            self._lent -= size * was_lent

    def _grow(self, needed: int) -> Segment:
        if sum(s.size for s in self._segments if s.gaps.is_unused) > self._spare_bytes:
            self._drop_unused()
        total = sum(segment.size for segment in self._segments)
        growth = min(total, _SMALL_SEGMENT if needed <= _SMALL_BLOCK else _LARGEST_GROWTH)
        with contextlib.suppress(OutOfMemory):
            return self._add_segment(max(needed, growth // needed * needed))
        self._drop_unused()
        return self._add_segment(needed)

    def _drop_unused(self) -> None:
        self._segments = [segment for segment in self._segments if not segment.gaps.is_unused]

    def _add_segment(self, needed: int) -> Segment:
        size = -(-needed // _STEP_BYTES) * _STEP_BYTES
        try:
            if sum(segment.size for segment in self._segments) + size > HOST_MEMORY:
                raise OSError(0, f"the machine has {HOST_MEMORY:,}")
            segment = Segment(self.link, size)
        except OSError as error:
            raise OutOfMemory(
                f"An array needs {needed:,} bytes of host memory: {error.strerror}."
            ) from None
        self._segments.append(segment)
        return segment
