"""Small slots side by side, so that many jobs' arrays travel in one copy."""

import threading
from mmap import mmap

from msgspec import Struct

from gpusched_client.pool import Block, Pool

_PAGE_BYTES = 256 << 10
RECEIPTS = 0


class Page(Struct, gc=False):
    """Its slots are never reused. The block returns to the pool once no job holds it."""

    block: Block
    memory: mmap  # of its segment, which the other fields count within
    origin: int  # that segment's place
    next: int
    end: int


class Pages(threading.local):
    def __init__(self) -> None:
        # A role is a use's access for its source, minus that for its target, or RECEIPTS.
        self.by_role: dict[int, Page] = {}

    def turn(self, role: int, pool: Pool) -> Page:
        block = pool.take(_PAGE_BYTES)
        start, end = block.offset, block.offset + block.size
        page = self.by_role[role] = Page(
            block, block.segment.memory, block.place - start, start, end
        )
        return page
