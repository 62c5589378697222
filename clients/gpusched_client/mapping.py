"""`launch.map`: a window of jobs that slides over the items."""

import secrets
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpusched.errors import ArgumentError, Error, LaunchError, OutOfMemory
from gpusched.protocol import jobs, messages
from gpusched_client.staging import Staged
from gpusched_client.uses import WRITE, RaggedUse, TextureUse, Use

if TYPE_CHECKING:
    from gpusched_client.launch import Launch

_JOBS_A_DEVICE = 512
_BYTES_A_DEVICE = 128 << 20


def run_map(
    launch: "Launch",
    items: Iterable[Mapping[str, Any]],
    fixed: dict[str, Any],
    return_errors: bool,
    progress: bool | None,
) -> Iterator[Any]:
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        raise ArgumentError("map takes an iterable of dicts, one for each job.")
    results = _Map(launch, fixed).results(items, return_errors)
    if not (sys.stderr and sys.stderr.isatty() if progress is None else progress):
        return results
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    total = len(items) if isinstance(items, Sized) else None
    return iter(track(results, escape(launch.kernel.name), total, console=Console(stderr=True)))


class _Map:
    def __init__(self, launch: "Launch", fixed: dict[str, Any]) -> None:
        launch.session.check_open()
        self._launch, self._session = launch, launch.session
        (block, uses), self._left = launch.kernel.binder.split(fixed)
        self._snapshots = Staged(launch)  # no job: it holds the fixed arrays as they are now
        self._start = block, [use for use in uses if not self._fix(use)]
        self._described = launch.described
        if self._snapshots.rows:
            kept = jobs.Fixed(secrets.randbits(63), self._snapshots.rows, self._snapshots.memory)
            self._described = replace(launch.described, fixed=kept)

    def _fix(self, use: Use | RaggedUse | TextureUse) -> bool:
        """Take a fixed argument as it is now. Says whether it can stay on the devices."""
        stager, snapshots = self._session.stager, self._snapshots
        if isinstance(use, RaggedUse):
            for piece in use.pieces:
                piece.array = None if piece.array is None else piece.array.copy()
            return False
        if isinstance(use, TextureUse):
            use = use.use
        if use.array is None or (use.access & WRITE and stager.stretch_of(use.array, True)):
            return False
        use.source, use.array = stager.snapshot(snapshots, use), None
        if use.is_const and use.size:
            snapshots.rows += jobs.ARRAY.pack(use.at, use.size, use.source, 0)
            snapshots.memory += jobs.aligned(use.size)
            return True
        return False

    def results(self, items: Iterable[Any], return_errors: bool) -> Generator[Any, None, None]:
        session, names = self._session, self._launch.kernel.binder.names
        window: deque[Staged] = deque()
        try:
            for staged in self._finished(items, window):
                result = session.result_of(staged, names, write_back=False)
                if isinstance(result, Exception) and not (
                    return_errors and isinstance(result, Error)
                ):
                    raise result
                yield result
        finally:  # this may run in a finaliser
            session.abandon([staged.id for staged in window if staged.outcome is None])
            if self._described.fixed:
                session.outbox.post(messages.ReleaseFixed(self._described.fixed.id))

    def _finished(self, items: Iterable[Any], window: deque[Staged]) -> Iterator[Staged]:
        session, launch = self._session, self._launch
        complete, start, left = launch.kernel.binder.complete, self._start, self._left
        devices = len(launch.kernel.client.known_devices)
        most_jobs, most_bytes, held = devices * _JOBS_A_DEVICE, devices * _BYTES_A_DEVICE, 0
        failure = None

        def first_has_ended() -> object:
            return window[0].outcome

        try:
            for item in items:
                staged = Staged(self)
                try:
                    has_left = launch.send(
                        self._described, complete(start, left, item), staged, False
                    )
                except (ArgumentError, LaunchError, OutOfMemory) as error:
                    staged.outcome, has_left = error, True
                window.append(staged)
                held += staged.size
                if len(window) >= most_jobs or (
                    held > most_bytes and len(window) >= session.least_jobs
                ):
                    session.wait(first_has_ended)
                elif has_left:
                    session.wait(first_has_ended, 0)
                else:
                    session.outbox.send_soon()
                    continue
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
