"""`launch.map`: a window of jobs that slides over the items."""

import contextlib
import secrets
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpusched.errors import ArgumentError, Error, LaunchError, OutOfMemory, SplitError
from gpusched.protocol import jobs, messages
from gpusched.protocol.jobs import READ, WRITE
from gpusched_client.binding import Packed
from gpusched_client.overlaps import merge_aliases
from gpusched_client.progress import is_wanted, progress_bar
from gpusched_client.shared import stretch_of
from gpusched_client.staged import Staged
from gpusched_client.uses import RaggedUse, ResidentUse, TextureUse, Use

if TYPE_CHECKING:
    from gpusched_client.launch import Launch

_JOBS_A_DEVICE = 512
_BYTES_A_DEVICE = 128 << 20
_LEAST_AHEAD, _AHEAD_BYTES, _AHEAD_ITEMS = 512 << 10, 48 << 20, 24


def run_map(
    launch: "Launch",
    items: Iterable[Mapping[str, Any]],
    fixed: dict[str, Any],
    return_errors: bool,
    progress: bool | None,
) -> Iterator[Any]:
    if launch.session.recording.get(None):
        raise LaunchError("A plan cannot record a map. Call the launch once for each item.")
    results = _Map(launch, fixed).results(items, return_errors)
    total = len(items) if isinstance(items, Sized) else None
    return _with_bar(results, launch.kernel.name, total) if is_wanted(progress) else results


def _with_bar(results: Iterator[Any], title: str, total: int | None) -> Iterator[Any]:
    with progress_bar(title, total, True) as show:
        for done, result in enumerate(results, 1):
            show(done)
            yield result


class _Map:
    def __init__(self, launch: "Launch", fixed: dict[str, Any]) -> None:
        launch.session.check_open()
        self._launch, self._session = launch, launch.session
        (block, uses), self._left = launch.kernel.binder.split(fixed)
        self._snapshots = Staged([launch])  # no job: it holds the fixed arrays as they are now
        self._fixed = uses
        twice = self._copy_aliases(uses)
        self._start = block, [u for u in uses if getattr(u, "key", "") in twice or not self._fix(u)]
        self._described = launch.described
        if self._snapshots.rows:
            kept = jobs.Fixed(secrets.randbits(63), self._snapshots.rows, self._snapshots.memory)
            self._described = replace(launch.described, fixed=kept)

    def _copy_aliases(self, uses: list[Any]) -> set[str]:
        """An array that is passed twice must stay one buffer. Gives the keys of those."""
        by_key, keys = {use.key: use for use in uses if isinstance(use, Use)}, set[str]()
        for alias, merged in merge_aliases(uses)[1]:
            first = by_key[merged.key]
            if first.array is not None and not stretch_of(first.array, self._session.pool):
                first.array = first.array if first.key in keys else first.array.copy()
                alias.array = first.array  # a buffer has the shape of its first use
            keys |= {alias.key, first.key}
        return keys

    def _fix(self, use: Use | RaggedUse | TextureUse | ResidentUse) -> bool:
        """Take a fixed argument as it is now. Says whether it can stay on the devices."""
        stager, snapshots = self._session.stager, self._snapshots
        if isinstance(use, ResidentUse):
            return False
        if isinstance(use, RaggedUse):
            for piece in use.pieces:
                stager.await_turn(piece.array, READ)
                piece.array = None if piece.array is None else piece.array.copy()
            return False
        if isinstance(use, TextureUse):
            use = use.use
        if use.array is None or (use.access & WRITE and stretch_of(use.array, stager.pool)):
            return False
        stager.await_turn(use.array, READ)
        use.source, use.array = stager.snapshot(snapshots, use) * (use.access & READ), None
        if use.is_const and use.size and not self._launch.splitter:
            snapshots.rows += jobs.array_row(use.at, use.size, use.source, 0)
            snapshots.memory += jobs.aligned(use.size)
            return True
        return False

    def results(self, items: Iterable[Any], return_errors: bool) -> Generator[Any, None, None]:
        session, info = self._session, self._launch.kernel.info
        window, tolerated = deque[Staged](), Error if return_errors else ()
        try:
            for staged in self._finished(items, window):
                result = session.result_of(staged, info, write_back=False)
                if staged.cause:
                    session.note_seen(staged.cause)
                if isinstance(result, Exception) and not isinstance(result, tolerated):
                    raise result
                yield result
        finally:  # this may run in a finaliser
            session.abandon([staged.id for staged in window if staged.outcome is None], False)
            if self._described.fixed:
                session.outbox.post(messages.ReleaseFixed(self._described.fixed.id))

    def _stage_ahead(self, items: Sequence[Any]) -> list[tuple[Any, Staged, Packed]]:
        """Several items at once, since one is too little to share among threads. The last first."""
        ahead, wanted, size = [], list[tuple[Staged, Use]](), 0
        with contextlib.suppress(ArgumentError):  # it is raised again in its turn
            for item in items:
                packed = self._launch.kernel.binder.complete(self._start, self._left, item)
                ahead.append((item, staged := Staged([self]), packed))
                for use in packed[1][len(self._start[1]) :]:
                    if self._session.stager.would_snapshot(use):
                        wanted.append((staged, use))
                        size += use.size
                if size >= _AHEAD_BYTES:
                    break
        self._session.stager.snapshot_together(wanted)
        return ahead[::-1]

    def _finished(self, items: Iterable[Any], window: deque[Staged]) -> Iterator[Staged]:
        session, launch = self._session, self._launch
        complete, start, left = launch.kernel.binder.complete, self._start, self._left
        held, devices = 0, len(session.devices)
        failure, staged, ahead = None, Staged([]), list[tuple[Any, Staged, Packed]]()
        known = items if isinstance(items, list | tuple) else ()  # a generator may reuse its arrays

        def first_has_ended() -> object:
            return window[0].outcome

        try:
            for index, item in enumerate(items):
                is_worth_it = known and not ahead and _LEAST_AHEAD < staged.size < _AHEAD_BYTES / 2
                staged = Staged([self])
                try:
                    if is_worth_it:
                        ahead = self._stage_ahead(known[index : index + _AHEAD_ITEMS])
                    if ahead and ahead[-1][0] is item:
                        _, staged, (parameters, uses) = ahead.pop()
                    else:
                        ahead, (parameters, uses) = [], complete(start, left, item)
                    if launch.needs_empty_array:
                        launch.check_empty(uses + self._fixed)
                    if launch.splitter:
                        staged.more().split = launch.split_of(parameters, uses)
                    has_left = session.submit(self._described, parameters, uses, staged)
                except (ArgumentError, LaunchError, OutOfMemory, SplitError) as error:
                    staged.outcome, has_left = error, True
                window.append(staged)
                held += staged.size
                if len(window) >= devices * _JOBS_A_DEVICE or (
                    held > devices * _BYTES_A_DEVICE and len(window) >= session.least_jobs
                ):
                    session.wait(first_has_ended)
                elif has_left:
                    session.wait(first_has_ended, 0)
                else:
                    continue
                devices = len(session.devices)
                while window and window[0].outcome:
                    held -= window[0].size
                    yield window.popleft()
        except Exception as error:  # the items' own, which must not cost the earlier results
            failure = error
        while window:
            if not window[0].outcome:
                session.wait(first_has_ended)
            yield window.popleft()
        if failure:
            raise failure
