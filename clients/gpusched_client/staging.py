"""Puts a job's arrays where a context can reach them, and takes its outputs back."""

import ctypes
import threading
from array import array as packed_numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from time import monotonic
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gpusched.errors import ArgumentError
from gpusched.protocol.jobs import ABANDONED, ARRAY, SMALL_BYTES, Extras, Texture, aligned
from gpusched_client import copies
from gpusched_client.hazards import SharedOwner, shared_owner
from gpusched_client.markers import Array
from gpusched_client.overlaps import merge_aliases
from gpusched_client.pool import Block, Owner, Pool
from gpusched_client.results import Outcome
from gpusched_client.uses import READ, WRITE, RaggedUse, TextureUse, Use

_PAGE_BYTES = 256 << 10
_STREAMED_BYTES = 32 << 20  # from here on, the upload starts before the staging ends
_PIECE_ALIGNMENT = 32
_row = ARRAY.pack
Stretch = tuple[SharedOwner, int, int, bool]  # of a client.empty array: start, end, is it written


class Page:
    """Hands out small slots side by side, so that many jobs' arrays travel in one copy."""

    __slots__ = ("block", "end", "memory", "next", "origin")

    def __init__(self) -> None:
        self.next = self.end = 0

    def turn(self, pool: Pool) -> None:
        self.block = block = pool.take(_PAGE_BYTES)
        self.memory, self.origin = block.segment.memory, block.place - block.offset
        self.next, self.end = block.offset, block.offset + _PAGE_BYTES


class Pages(threading.local):
    def __init__(self) -> None:
        self.by_access = [(Page(), Page()) for _ in range((READ | WRITE) + 1)]  # sources, targets


class Staged:
    """A job on the client's side, from its arguments to its outcome."""

    __slots__ = (
        *("aliases", "extras", "held", "id", "job", "memory", "outcome", "outputs", "rows", "size"),
        *("streamed", "stretches", "submitted"),
    )

    def __init__(self, launch: object) -> None:
        self.submitted = monotonic()
        self.held: list[Any] = [launch]  # what must live until it ends
        self.rows = b""
        self.memory = 0  # on the device
        self.size = 0  # in the pool
        self.outputs: list[tuple[Any, Block | None, int]] = []
        self.extras: Extras | None = None
        self.aliases: dict[str, str] | None = None
        self.stretches: tuple[Stretch, ...] = ()
        self.streamed: tuple[tuple[Array, Array, ctypes.c_int64], ...] = ()
        self.id = 0
        self.job: Any = None
        self.outcome: Outcome | Exception | None = None

    def more(self) -> Extras:
        self.extras = self.extras or Extras()
        return self.extras

    @property
    def next_row(self) -> int:
        return len(self.rows) // ARRAY.size


class Stager:
    def __init__(self, pool: Pool, await_access: Callable[[Stretch], None]) -> None:
        self.pool, self._await_access = pool, await_access
        self._pages = Pages()

    def close(self) -> None:
        self._pages = Pages()
        self.pool.close()

    def stage(self, staged: Staged, uses: list[Any], is_call: bool) -> None:
        pool, pages, held = self.pool, self._pages.by_access, staged.held
        uses, aliases = merge_aliases(uses)
        rows = {}
        for use in uses:
            if type(use) is not Use:
                self._stage_other(staged, use)
                continue
            if aliases:
                rows[use.key] = staged.next_row
            array, access, size = use.array, use.access, use.size
            if (
                array is not None
                and array.base is not None
                and self._by_reference(staged, use, is_call)
            ):
                continue
            padded = (size + 255) & -256 or 256
            source, target = use.source, 0
            if size > SMALL_BYTES:
                if access & READ and not source:
                    source = self._stage_large(staged, use)
                if access & WRITE:
                    block = self._take(staged, size)
                    staged.outputs.append((use, block, block.offset))
                    target = block.place
            else:
                if access & READ and not source:
                    page = pages[access][0]
                    if page.next + padded > page.end:
                        page.turn(pool)
                    start = page.next
                    page.next += padded
                    if (
                        array.dtype is use.dtype
                        and array.flags.c_contiguous
                        and use.dtype.isbuiltin == 1
                    ):
                        page.memory[start : start + size] = array
                    else:
                        np.ndarray(use.shape, use.dtype, page.memory, start)[...] = array
                    held.append(page.block)
                    source = page.origin + start
                if access & WRITE:
                    page = pages[access][1]
                    if page.next + padded > page.end:
                        page.turn(pool)
                    staged.outputs.append((use, page.block, page.next))
                    target = page.origin + page.next
                    page.next += padded
                staged.size += padded
            staged.rows += _row(use.at, padded, source, target)
            staged.memory += padded
        if aliases:
            staged.more().aliases = [(alias.at, rows[first.key]) for alias, first in aliases]
            staged.aliases = {
                alias.key: first.key for alias, first in aliases if alias.access & WRITE
            }

    def snapshot(self, staged: Staged, use: Use) -> int:
        """Stage an array now, in a block of its own. Gives its place."""
        assert use.array is not None
        self._settle(use.array, False)
        block = self._take(staged, use.size)
        copies.copy(block.view(use.shape, use.dtype), use.array, block)
        return block.place

    @contextmanager
    def streaming(self, staged: Staged) -> Iterator[None]:
        """Send the job inside. Its largest arrays are then staged while the context uploads them."""
        held = staged.held
        try:
            yield
            for target, source, word in staged.streamed:
                copies.copy(target, source, held, partial(setattr, word, "value"))
                word.value = 1 << 62
        except BaseException:
            for *_, word in staged.streamed:
                word.value = ABANDONED
            raise
        finally:
            staged.streamed = ()

    def collect(self, staged: Staged, write_back: bool) -> dict[str, Any]:
        """The outputs by name. A finished job needs its blocks no longer."""
        arrays = {}
        for use, block, offset in staged.outputs:
            if block is None:
                arrays[use.key] = use.array
            elif type(use) is Use:
                arrays[use.key] = self._output(use, block, offset, write_back)
            else:
                starts = _piece_offsets(use)
                arrays[use.key] = [
                    self._output(piece, block, offset + start, write_back, is_alone=False)
                    for piece, start in zip(use.pieces, starts, strict=False)
                ]
        if staged.aliases:
            arrays |= {alias: arrays[first] for alias, first in staged.aliases.items()}
        staged.outputs = staged.held = []
        return arrays

    def _output(
        self, use: Use, block: Block, offset: int, write_back: bool, is_alone: bool = True
    ) -> Array:
        written = np.ndarray(use.shape, use.dtype, block.segment.memory, offset)
        array = use.array
        if not (write_back and array is not None and use.is_users and array.flags.writeable):
            if use.size <= SMALL_BYTES:
                return written.copy()
            if is_alone and self.pool.lend(block):
                return Owner(block).array(use.shape, use.dtype)
            array = np.empty_like(written)
        copies.copy(array, written, block)
        return array

    def _take(self, staged: Staged, size: int) -> Block:
        staged.held.append(block := self.pool.take(size))
        staged.size += size
        return block

    def _stage_large(self, staged: Staged, use: Use) -> int:
        if use.size < _STREAMED_BYTES:
            return self.snapshot(staged, use)
        assert use.array is not None
        block, progress = self._take(staged, use.size), self._take(staged, 8)
        word = ctypes.c_int64.from_address(progress.segment.address + progress.offset)
        word.value = 0
        staged.more().arriving.append((staged.next_row, progress.place))
        staged.streamed += ((block.view(use.shape, use.dtype), use.array, word),)
        return block.place

    def stretch_of(self, array: Array, writes: bool) -> Stretch | None:
        if not array.size or not (owner := shared_owner(array, self.pool)):
            return None
        low, high = byte_bounds(array)
        return owner, low - owner.address, high - owner.address, writes

    def _settle(self, array: Array, writes: bool) -> None:
        """Before the client itself touches a `client.empty` array, earlier jobs on it must end."""
        if array.base is not None and (stretch := self.stretch_of(array, writes)):
            self._await_access(stretch)

    def _by_reference(self, staged: Staged, use: Use, is_call: bool) -> bool:
        array, access = use.array, use.access
        assert array is not None
        writes = bool(access & WRITE) and array.flags.writeable
        if use.source or not (stretch := self.stretch_of(array, writes)):
            return False
        if (
            not array.flags.c_contiguous
            or array.dtype != use.dtype
            or writes != bool(access & WRITE)
        ):
            if writes and not is_call:
                raise ArgumentError(
                    f"Parameter {use.key} got a view of a client.empty array that has gaps or another "
                    "layout, so a job cannot write it in place. Pass a contiguous part, or a copy."
                )
            self._await_access(stretch)
            return False
        place = stretch[0].block.place + stretch[1]
        staged.rows += _row(use.at, use.size, place * (access & READ), place * writes)
        staged.memory += aligned(use.size)
        staged.stretches += (stretch,)
        if writes:
            staged.outputs.append((use, None, 0))
            extras = staged.more()
            extras.writes_in_place = True
            extras.reads_what_it_writes |= bool(access & READ)
        return True

    def _stage_other(self, staged: Staged, use: RaggedUse | TextureUse) -> None:
        if isinstance(use, TextureUse):
            texels, settings = use.use, use.settings
            x, y, z = (*texels.shape[: len(texels.shape) - (settings.channels > 1)][::-1], 0, 0)[:3]
            place = texels.source or self.snapshot(staged, texels)
            element, mode = texels.dtype.str[1:], (settings.filter, settings.address)
            staged.more().textures.append(
                Texture(
                    texels.at,
                    place,
                    (x, y, z),
                    element,
                    settings.channels,
                    *mode,
                    settings.normalized,
                    settings.as_float,
                )  # type: ignore[arg-type]
            )
            staged.memory += aligned(texels.size)
            return
        *starts, size = _piece_offsets(use)
        source, target = self._take(staged, size), None
        for piece, start in zip(use.pieces, starts, strict=True):
            slot = source.view(piece.shape, piece.dtype, start)
            if piece.array is None or not piece.access & READ:
                slot[...] = np.zeros((), piece.dtype)
            else:
                self._settle(piece.array, bool(use.access & WRITE))
                copies.copy(slot, piece.array, source)
        if use.access & WRITE:
            target = self._take(staged, size)
            staged.outputs.append((use, target, target.offset))
        staged.more().tables.append((staged.next_row, packed_numbers("Q", starts).tobytes()))
        staged.rows += _row(use.at, size, source.place, target.place if target else 0)
        staged.memory += aligned(size) + aligned(8 * len(starts))


def _piece_offsets(use: RaggedUse) -> list[int]:
    """Where each piece starts, and where the last one ends."""
    sizes = (-(-piece.size // _PIECE_ALIGNMENT) * _PIECE_ALIGNMENT for piece in use.pieces)
    return list(accumulate(sizes, initial=0))
