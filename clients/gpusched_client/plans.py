"""Plans: launches that are recorded once, and replayed inside the daemon."""

import hashlib
import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec.structs import replace

from gpusched.errors import LaunchError
from gpusched.protocol import jobs, messages
from gpusched.protocol.jobs import READ, WRITE
from gpusched_client.binding import Packed
from gpusched_client.connection import new_kernel_id
from gpusched_client.geometry import whole_number
from gpusched_client.jobs import Job
from gpusched_client.progress import progress_bar
from gpusched_client.resident import DeviceArray, put
from gpusched_client.results import Result
from gpusched_client.staged import Staged
from gpusched_client.uses import ResidentUse, Use

if TYPE_CHECKING:
    from gpusched_client.client import Client
    from gpusched_client.launch import Launch

MAX_STEPS, MAX_BYTES = 100_000, 128 << 20


class Plan:
    """Inside `with client.plan() as plan:`, this thread's calls are recorded and not run."""

    def __init__(self, client: "Client") -> None:
        self._client, self._session = client, client.session
        self._launches: dict[jobs.Launch, int] = {}
        self._steps: list[jobs.Job] = []
        self._bytes = 0
        self._accesses: dict[DeviceArray, int] = {}
        self._inputs: dict[object, DeviceArray] = {}  # ordinary ones, by their contents
        self._kernels: set[object] = set()  # held, so that the daemon keeps them
        self._described: jobs.Launch | None = None

    def __enter__(self) -> Self:
        if self._session.recording.get(None) or self._described:
            raise LaunchError("A plan is recorded once, and not inside another.")
        self._token = self._session.recording.set(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        session, launches = self._session, list(self._launches)
        session.recording.reset(self._token)
        if error_type:
            return
        limited = [set(launch.devices) for launch in launches if launch.devices is not None]
        devices = tuple(sorted(set.intersection(*limited))) if limited else None
        if devices == ():
            raise LaunchError("A plan runs on one device, and none can take all of these launches.")
        heap = max((launch.heap for launch in launches), default=0)
        priority = max((launch.priority for launch in launches), default=0)
        debug = any(launch.debug for launch in launches)
        launches = [replace(launch, heap=heap, debug=debug) for launch in launches]
        weakref.finalize(self, session.release_kernel, number := new_kernel_id())
        session.ask(
            lambda n: messages.DefinePlan(n, number, launches, self._steps), messages.Planned
        )
        self._described = jobs.Launch(
            number, devices=devices, heap=heap, debug=debug, priority=priority
        )

    def record(self, launch: "Launch", packed: Packed) -> None:
        constants = () if launch.described in self._launches else launch.described.constants
        size = self._bytes + len(packed[0]) + sum(len(value) for _, value in constants)
        if len(self._steps) >= MAX_STEPS or size > MAX_BYTES:
            raise LaunchError(
                f"A plan holds {MAX_STEPS:,} launches, and {MAX_BYTES >> 20} MiB of scalars and "
                "constants. Use repeat= for a loop."
            )
        self._bytes = size
        uses = [self._as_resident(launch, use) for use in packed[1]]
        pool = self._session.pool
        resident = tuple((use.at, use.array.number_in(pool), use.access) for use in uses)
        extras = jobs.Extras(split=launch.split_of(packed[0], uses)) if launch.splitter else None
        for use in uses:
            self._accesses[use.array] = self._accesses.get(use.array, READ) | use.access
        index = self._launches.setdefault(launch.described, len(self._launches))
        self._steps.append(jobs.Job(0, index, bytes(packed[0]), b"", 0, resident, extras))
        self._kernels.add(launch.kernel)

    def _as_resident(self, launch: "Launch", use: Any) -> ResidentUse:
        if isinstance(use, ResidentUse):
            return use
        if not isinstance(use, Use):
            raise launch.kernel.binder.error("cannot take textures or lists of arrays in a plan")
        if use.access & WRITE or use.array is None:
            raise launch.kernel.binder.error(
                f"may write {use.key}, which in a plan must be a resident array from client.put "
                "or client.zeros. If it is only read, pass gs.const(array)"
            )
        self._session.stager.await_turn(use.array, READ)
        array = np.asarray(use.array, use.dtype, order="C")
        contents = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        key = use.at, array.dtype, array.shape, contents  # two parameters stay two arrays
        if key not in self._inputs:
            self._inputs[key] = put(self._client, array)
        return ResidentUse(use.key, use.at, READ, self._inputs[key])

    def submit(self, repeat: int = 1) -> Job:
        """Queue the plan. The job's `repeats` counts those done, and it can be cancelled midway."""
        session = self._session
        if self._described is None or session.recording.get(None):
            raise LaunchError(
                "A plan runs after its `with` block has ended, and outside any other."
            )
        staged, pool = Staged([self]), session.pool
        staged.more().repeat = whole_number("repeat", repeat, 1 << 48)
        staged.resident = tuple(
            (0, a.number_in(pool), access) for a, access in self._accesses.items()
        )
        job = staged.job = Job(session, None)
        session.submit(self._described, b"", [], staged)
        session.outbox.flush()
        return job

    def run(self, repeat: int = 1, progress: bool | None = None) -> Result:
        """Replay it, and wait. Ctrl-C stops it after a whole number of repeats."""
        job = self.submit(repeat)
        try:
            self._session.wait(job.has_ended, 0 if progress else 0.5)  # a short run needs no bar
            if not job.has_ended() or progress:
                with progress_bar("plan", repeat, progress) as show:
                    while not job.has_ended():
                        self._session.wait(job.has_ended, 0.1)
                        show(job.repeats)
                    show(job.repeats)
        except KeyboardInterrupt:
            self._session.abandon([job.id], stops_running=True)
            raise
        return job.result()
