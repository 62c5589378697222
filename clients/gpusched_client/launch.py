"""A kernel with a grid, a block and options: the thing that is called."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from gpusched.errors import ArgumentError, LaunchError
from gpusched.protocol import jobs
from gpusched.protocol.splits import Split
from gpusched_client import keeping
from gpusched_client.constants import pack_constants
from gpusched_client.declarations import ByRows, Reduced
from gpusched_client.detached import DetachedJob, Sweep, written_back
from gpusched_client.geometry import whole_number
from gpusched_client.inquiries import label
from gpusched_client.jobs import Job
from gpusched_client.mapping import run_map
from gpusched_client.results import Result
from gpusched_client.session import Session
from gpusched_client.splitting import Splitter
from gpusched_client.staged import Staged
from gpusched_client.uses import ResidentUse

if TYPE_CHECKING:
    from gpusched_client.kernel import Kernel

_MAX_STACK_BYTES = 512 << 10
_FOR_EVER = 1e12  # seconds
_MAX_SHARDS = 1 << 16


class Launch(Struct, frozen=True, eq=False):
    """Immutable, so it can be kept and shared between threads."""

    kernel: "Kernel"
    described: jobs.Launch
    session: Session
    needs_empty_array: bool = False  # a grid of no blocks would pass for a job that had run
    splitter: Splitter | None = None
    shards: int = 0
    is_detached: bool = False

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
        timeout: float | None = None,
        priority: int | None = None,
        detach: bool | None = None,
        device: int | None = None,
        name: str | None = None,
        constants: Mapping[str, Any] | None = None,
        heap: int | None = None,
        stack: int | None = None,
        cooperative: bool | None = None,
        shards: int | None = None,
        debug: bool | None = None,
    ) -> "Launch":
        """A launch like this one, with these changes.

        `device` is an index into `client.devices()`, and `name` a label for messages. `constants`
        sets `__constant__` and `__device__` variables. `heap` is the bytes that `malloc` can give
        out, and `stack` each thread's. `cooperative` is for a cubin with a grid-wide barrier.
        `shards` makes `split` cut the grid evenly, whatever the devices' speeds. `timeout` is
        seconds of running time. `debug` runs it unsplit, under compute-sanitizer. Among your own
        jobs, a higher `priority` goes first. `detach` has the daemon keep the job and its result.
        """
        described, changes = self.described, dict[str, Any]()
        if timeout is not None:
            if not isinstance(timeout, Real) or not timeout > 0:
                raise LaunchError(f"timeout={timeout!r:.40} must be a number of seconds above 0.")
            changes["timeout"] = float(min(timeout, _FOR_EVER))
        if priority is not None:
            if not isinstance(priority, Integral) or not abs(int(priority)) < 1 << 31:
                raise LaunchError(f"priority={priority!r:.40} must be a whole number, of 32 bits.")
            changes["priority"] = int(priority)
        if debug is not None:
            kernel = self.kernel.with_lines() if debug else self.kernel
            changes |= {"debug": bool(debug), "kernel": kernel.number}
        if device is not None:
            client = self.kernel.client
            known = client.known_devices
            if device not in range(len(known)) or not known[int(device)].target:
                known = client.devices()  # it may just have joined
            index = whole_number("device", device, len(known) - 1)
            if reason := self.kernel.why_not(index, self.grid, self.block, described.shared):
                raise LaunchError(reason)
            changes["devices"] = (index,)
        if name is not None:
            changes["name"] = label(str(name))
        if constants is not None:
            merged = dict(described.constants) | pack_constants(self.kernel.info, constants)
            changes["constants"] = tuple(merged.items())
        if heap is not None:
            changes["heap"] = whole_number("heap", heap, 1 << 44)
        if stack is not None:
            changes["stack"] = whole_number("stack", stack, _MAX_STACK_BYTES)
        if cooperative is not None:
            changes["cooperative"] = bool(cooperative)
        count = self.shards if shards is None else whole_number("shards", shards, _MAX_SHARDS)
        is_detached = self.is_detached if detach is None else bool(detach)
        described = replace(described, **changes)
        return replace(self, described=described, shards=count, is_detached=is_detached)

    def split(self, /, **access: ByRows | Reduced) -> "Launch":
        """This launch, spread over the devices. `access` declares arrays by their names."""
        return replace(self, splitter=Splitter(self.kernel, access))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Result:
        """Run, and wait. What the kernel writes lands in the arrays that were passed."""
        binder, staged = self.kernel.binder, Staged([self])
        parameters, uses = binder.pack(arguments, keywords)
        if self.is_detached:
            return written_back(self.submit_packed(parameters, uses).result(), uses)
        if self._is_recorded(parameters, uses, staged):
            return None  # type: ignore[return-value]
        self.session.submit(self.described, parameters, uses, staged, is_call=True)
        return self.session.await_result(staged, binder.info)

    def submit(self, /, *arguments: Any, **keywords: Any) -> Job:
        """Queue a job. Ordinary arrays are taken as they are now, and never changed."""
        return self.submit_packed(*self.kernel.binder.pack(arguments, keywords))

    def submit_packed(self, parameters: bytearray, uses: list[Any]) -> Job:
        if self.is_detached:
            entry = keeping.keep_job(self, (parameters, uses))
            return DetachedJob(self.kernel.client, entry)  # type: ignore[return-value]
        binder, staged = self.kernel.binder, Staged([self])
        if self._is_recorded(parameters, uses, staged):
            return None  # type: ignore[return-value]
        job = staged.job = Job(self.session, binder.info)
        self.session.submit(self.described, parameters, uses, staged)
        return job

    def map(
        self,
        items: Iterable[Mapping[str, Any]],
        /,
        *,
        return_errors: bool = False,
        progress: bool | None = None,
        **fixed: Any,
    ) -> Iterable[Any]:
        """One job for each dict of arguments, with `fixed` sent once. Yields results in order."""
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise ArgumentError("map takes an iterable of dicts, one for each job.")
        if not self.is_detached:
            return run_map(self, items, fixed, return_errors, progress)
        sweep = Sweep(self.kernel.client, keeping.keep_sweep(self, items, fixed))
        sweep.return_errors = return_errors
        return sweep

    def split_of(self, parameters: Any, uses: list[Any]) -> Split | None:
        if self.splitter is None or self.described.debug:
            return None
        return self.splitter.describe(self.described, self.shards, parameters, uses)

    def _is_recorded(self, parameters: bytearray, uses: list[Any], staged: Staged) -> bool:
        if self.needs_empty_array:
            self.check_empty(uses)
        if plan := self.session.recording.get(None):
            plan.record(self, (parameters, uses))
        elif self.splitter:
            staged.more().split = self.split_of(parameters, uses)
        return plan is not None

    def check_empty(self, uses: list[Any]) -> None:
        shapes = [
            use.array.shape if isinstance(use, ResidentUse) else getattr(use, "shape", ())
            for use in uses
        ]
        if not any(0 in shape for shape in shapes):
            raise LaunchError(
                f"The grid of {self.kernel.name} is {self.grid}, so it would not run, and no array "
                "is empty. Round the grid up, or use .over(n)."
            )
