"""Large host copies, on several threads: one thread moves a fraction of what a card's link can."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gpusched.processes import after_fork
from gpusched.protocol.spinning import CORES
from gpusched_client.markers import Array

THREADS = max(1, min(12, CORES - 4), min(CORES, 2))
_LEAST_PIECE, _LARGEST_PIECE = 512 << 10, 4 << 20
_FEW_THREADS, _WORTH_ALL_THREADS = 6, 16 << 20  # for less, more threads cost more than they gain
# Helpers start one after another, as each gets the GIL. With this much more to copy for each of
# them the caller ends last, so that nobody has to wake it.
_STAGGER_BYTES = 128 << 10
_Piece = tuple[Array, Array]  # a target and its source


class _Copy(NamedTuple):
    pieces: deque[tuple[int, _Piece]]
    done: SimpleQueue[Any]  # each piece's index, or an exception
    keep: object

    def advance(self) -> None:
        try:
            index, (target, source) = self.pieces.popleft()
        except IndexError:
            return
        try:
            target[...] = source
        except Exception as error:
            self.done.put(error)
        else:
            self.done.put(index)


class _Helpers:
    """Each has a doorbell of its own, since threads that share one wake one after another."""

    def __init__(self) -> None:
        self._doorbells: list[SimpleQueue[_Copy]] = []

    def copy(self, pieces: list[_Piece], threads: int, keep: object) -> Iterator[int]:
        """Gives each piece's index once it is in place."""
        while len(self._doorbells) < threads - 1:
            self._doorbells.append(doorbell := SimpleQueue[_Copy]())
            threading.Thread(
                target=self._serve, args=(doorbell,), name="gpusched-copy", daemon=True
            ).start()
        left, done, _ = work = _Copy(deque(enumerate(pieces)), SimpleQueue(), keep)
        try:
            for doorbell in self._doorbells[: threads - 1]:
                doorbell.put(work)
            for _ in pieces:
                while left and done.empty():
                    work.advance()
                if type(outcome := done.get()) is not int:
                    raise outcome
                yield outcome
        finally:
            left.clear()

    def _serve(self, doorbell: SimpleQueue[_Copy]) -> None:
        while True:
            work = doorbell.get()
            while work.pieces:
                work.advance()
            del work  # with what it keeps


_helpers = _Helpers()
after_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def copy(target: Array, source: Array, keep: object) -> None:
    """`keep` lives until no thread copies."""
    if (total := target.nbytes) < 2 * _LEAST_PIECE:
        target[...] = source
        return
    threads = _threads_for(total)
    extra = _STAGGER_BYTES * (threads - 1)
    size = min((total - extra) // threads + 1, _LARGEST_PIECE)
    pieces = _cut(target, source, size + extra, size)
    deque(_helpers.copy(pieces, threads, keep), 0)


def copy_abreast(arrays: Sequence[Any], keep: object) -> None:
    """Each is a target, a source, and a function that hears how many bytes are in place.

    They advance together, since a shard needs the same part of each.
    """
    threads = _threads_for(total := sum(target.nbytes for target, *_ in arrays))
    size, steps = min(max(total // threads, _LEAST_PIECE), _LARGEST_PIECE), []
    for target, source, on_progress in arrays:
        end = 0
        for piece in _cut(target, source, size, size):
            start, end = end, end + piece[0].nbytes
            steps.append((start / target.nbytes, piece, on_progress, end))
    steps.sort(key=itemgetter(0))
    finished, in_place = set(), 0
    for index in _helpers.copy([piece for _, piece, _, _ in steps], threads, keep):
        finished.add(index)
        while in_place in finished:
            *_, on_progress, end = steps[in_place]
            on_progress(end)
            in_place += 1


def _threads_for(total: int) -> int:
    most = THREADS if total > _WORTH_ALL_THREADS else min(THREADS, _FEW_THREADS)
    return max(min(most, total // _LEAST_PIECE), 1)


def _cut(target: Array, source: Array, first_size: int, size: int) -> list[_Piece]:
    if source.flags.c_contiguous and target.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
        if source.dtype.isbuiltin != 1 and source.dtype == target.dtype:  # or field by field
            target, source = target.view(np.uint8), source.view(np.uint8)
    rows, row = len(target), target.nbytes // len(target)
    starts = [0, *range(-(-first_size // row), rows, -(-size // row)), rows]
    return [(target[start:end], source[start:end]) for start, end in pairwise(starts)]
