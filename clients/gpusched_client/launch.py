"""A kernel with a grid, a block and options: the thing that is called."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpusched.errors import LaunchError
from gpusched.protocol import jobs
from gpusched_client.binding import Packed
from gpusched_client.constants import pack_constants
from gpusched_client.jobs import Job
from gpusched_client.mapping import run_map
from gpusched_client.results import Result
from gpusched_client.staging import Staged

if TYPE_CHECKING:
    from gpusched_client.kernel import Kernel

_MAX_STACK_BYTES = 512 << 10
_MAX_NAME_CHARACTERS = 200


class Launch:
    """Immutable, so it can be kept and shared between threads."""

    __slots__ = ("_may_be_empty", "described", "kernel", "session")

    def __init__(self, kernel: "Kernel", described: jobs.Launch, may_be_empty: bool) -> None:
        self.kernel, self.described, self._may_be_empty = kernel, described, may_be_empty
        self.session = kernel.client.session

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.described.grid

    @property
    def block(self) -> tuple[int, int, int]:
        return self.described.block

    def __repr__(self) -> str:
        return f"<Launch {self.kernel.name}[{self.grid}, {self.block}]>"

    def options(
        self,
        *,
        device: int | None = None,
        name: str | None = None,
        constants: Mapping[str, Any] | None = None,
        heap: int | None = None,
        stack: int | None = None,
        cooperative: bool | None = None,
    ) -> "Launch":
        """A launch like this one, with these changes.

        `device` is an index into `client.devices()`, and `name` a label for messages. `constants`
        sets `__constant__` and `__device__` variables. `heap` is the bytes that `malloc` can give
        out, and `stack` each thread's. `cooperative` is for a cubin with a grid-wide barrier.
        """
        described, changes = self.described, dict[str, Any]()
        if device is not None:
            index = _whole("device", device, len(self.kernel.client.known_devices) - 1)
            if reason := self.kernel.why_not(index, self.grid, self.block, described.shared):
                raise LaunchError(reason)
            changes["devices"] = (index,)
        if name is not None:
            changes["name"] = str(name)[:_MAX_NAME_CHARACTERS].encode(errors="replace").decode()
        if constants is not None:
            merged = dict(described.constants) | pack_constants(self.kernel.info, constants)
            changes["constants"] = tuple(merged.items())
        if heap is not None:
            changes["heap"] = _whole("heap", heap, 1 << 44)
        if stack is not None:
            changes["stack"] = _whole("stack", stack, _MAX_STACK_BYTES)
        if cooperative is not None:
            changes["cooperative"] = bool(cooperative)
        return Launch(self.kernel, replace(described, **changes), self._may_be_empty)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Result:
        """Run, and wait. What the kernel writes lands in the arrays that were passed."""
        session, binder, staged = self.session, self.kernel.binder, Staged(self)
        self.send(self.described, binder.pack(arguments, keywords), staged, is_call=True)
        try:
            session.wait(lambda: staged.outcome)
        except KeyboardInterrupt:
            session.abandon([staged.id])
            session.outbox.flush()
            raise
        result = session.result_of(staged, binder.names, write_back=True)
        if isinstance(result, Exception):
            raise result
        return result

    def submit(self, /, *arguments: Any, **keywords: Any) -> Job:
        """Queue a job. Ordinary arrays are taken as they are now, and never changed."""
        binder, staged = self.kernel.binder, Staged(self)
        job = staged.job = Job(self.session, binder.names)
        if not self.send(self.described, binder.pack(arguments, keywords), staged, is_call=False):
            self.session.outbox.send_soon()
        return job

    def map(
        self,
        items: Iterable[Mapping[str, Any]],
        /,
        *,
        return_errors: bool = False,
        progress: bool | None = None,
        **fixed: Any,
    ) -> Iterator[Any]:
        """One job for each dict of arguments, with `fixed` sent once. Yields results in order."""
        return run_map(self, items, fixed, return_errors, progress)

    def send(self, described: jobs.Launch, packed: Packed, staged: Staged, is_call: bool) -> bool:
        """Stage a job and put it in the outbox. Says whether it has left."""
        session, (parameters, uses) = self.session, packed
        if not self._may_be_empty and 0 in described.grid:
            self._check_empty(uses)
        session.await_credit()
        session.stager.stage(staged, uses, is_call)
        if not staged.streamed:
            return session.submit(described, parameters, staged)
        with session.stager.streaming(staged):
            return session.submit(described, parameters, staged)

    def _check_empty(self, uses: list[Any]) -> None:
        if all(getattr(use, "size", 1) for use in uses):
            raise LaunchError(
                f"The grid of {self.kernel.name} is {self.grid}, so it would not run, and no array "
                "is empty. Round the grid up, or use .over(n)."
            )


def _whole(option: str, value: Any, most: int) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) <= most:
        raise LaunchError(f"{option}={value!r:.40} must be a whole number from 0 to {most:,}.")
    return operator.index(value)
