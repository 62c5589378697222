"""Large host copies, on several threads: one thread moves a fraction of what a card's link can."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from queue import SimpleQueue
from typing import Any

import numpy as np

from gpusched.processes import after_fork
from gpusched.protocol.spinning import CORES
from gpusched_client.markers import Array

THREADS = max(1, min(12, CORES - 4), min(CORES, 2))
_LEAST_PIECE, _LARGEST_PIECE = 512 << 10, 4 << 20
_FEW_THREADS, _WORTH_ALL_THREADS = 6, 16 << 20  # for less, more threads cost more than they gain
_STAGGER_BYTES = 128 << 10  # that a thread copies while the next one gets the GIL
_Piece = tuple[Array, Array, int, SimpleQueue[Any], object]


class _Helpers:
    """Each has a doorbell of its own, since threads that share one wake one after another."""

    def __init__(self) -> None:
        self.pieces: deque[_Piece] = deque()
        self._doorbells: list[SimpleQueue[None]] = []

    def wake(self, count: int) -> None:
        while len(self._doorbells) < count:
            self._doorbells.append(doorbell := SimpleQueue[None]())
            threading.Thread(
                target=self._serve, args=(doorbell,), name="gpusched-copy", daemon=True
            ).start()
        for doorbell in self._doorbells[:count]:
            doorbell.put(None)

    def copy_one(self) -> bool:
        try:
            target, source, index, done, _ = self.pieces.popleft()
        except IndexError:
            return False
        try:
            target[...] = source
        except Exception as error:
            done.put(error)
        else:
            done.put(index)
        return True

    def _serve(self, doorbell: SimpleQueue[None]) -> None:
        while True:
            doorbell.get()
            while self.copy_one():
                pass


_helpers = _Helpers()
after_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def copy(target: Array, source: Array, keep: object) -> None:
    """`keep` lives until no thread copies."""
    if target.nbytes < 2 * _LEAST_PIECE:
        target[...] = source
    else:
        copy_abreast([(target, source, lambda _: None)], keep)


def copy_abreast(arrays: Sequence[Any], keep: object) -> None:
    """Each is a target, a source, and a function that hears how many bytes are in place.

    They advance together, since a shard needs the same part of each.
    """
    total = sum(target.nbytes for target, *_ in arrays)
    most = THREADS if total > _WORTH_ALL_THREADS else min(THREADS, _FEW_THREADS)
    threads = max(min(most, total // _LEAST_PIECE), 1)
    _helpers.wake(threads - 1)  # which takes about as long as the cutting
    # What is left over falls to the caller. So it ends last, and nobody has to wake it.
    size = min(max(total // threads - _STAGGER_BYTES, _LEAST_PIECE // 2), _LARGEST_PIECE)
    pieces = sorted((piece for each in arrays for piece in _cut(size, *each)), key=itemgetter(0))
    done = SimpleQueue[Any]()
    for index, (_, target, source, _, _) in enumerate(pieces):
        _helpers.pieces.append((target, source, index, done, keep))
    finished, in_place = set(), 0
    while in_place < len(pieces):
        while done.empty() and _helpers.copy_one():  # the piece may be another caller's
            pass
        if isinstance(outcome := done.get(), Exception):
            raise outcome
        finished.add(outcome)
        while in_place in finished:
            *_, on_progress, end = pieces[in_place]
            on_progress(end)
            in_place += 1


def _cut(
    size: int, target: Array, source: Array, on_progress: Callable[[int], None]
) -> Iterator[tuple[float, Array, Array, Callable[[int], None], int]]:
    if source.flags.c_contiguous and target.flags.c_contiguous:
        target, source = target.reshape(-1), source.reshape(-1)
        if source.dtype == target.dtype:
            target, source = target.view(np.uint8), source.view(np.uint8)
    rows, row = len(target), target.nbytes // len(target)
    for start in range(0, rows, step := -(-size // row)):
        end = min(start + step, rows)
        yield start / rows, target[start:end], source[start:end], on_progress, end * row
