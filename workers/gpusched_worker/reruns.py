"""The runs of a map tend to repeat each other, launch for launch. Those become graphs.

Their host memory differs, but their places on the device do not.
"""

import contextlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from functools import partial

from gpusched.errors import Error
from gpusched.protocol.jobs import Launch
from gpusched.protocol.messages import Run
from gpusched_worker.device import Device, Graph, Stream
from gpusched_worker.kernels import Launcher
from gpusched_worker.layout import Layout

LEAST_JOBS = 16
_SIGHTINGS = 3  # before it is recorded, which costs about as much as that many runs
_MAX_GRAPHS, _MAX_SIGHTED = 32, 64


class Reruns:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs = OrderedDict[tuple[int, Hashable], Graph]()  # by the kernel, and the rest
        self._sighted = Counter[int]()

    def graph_for(
        self, run: Run, layout: Layout, launcher: Launcher, stream: Stream
    ) -> Graph | None:
        """All the launches of a run that has no arrays but its own."""
        launch, parameters = run.launches[0], {job.parameters for job in run.jobs}
        if len(run.launches) > 1 or len(parameters) > 1 or launcher.kernels[0].variables:
            return None
        if launcher.launches_kernels or (addresses := _addresses(layout, len(run.jobs))) is None:
            return None
        key = *parameters, len(run.jobs), addresses
        enqueue = partial(_start, launcher, run, layout)
        return self.recorded(launch, key, _SIGHTINGS, enqueue, stream)

    def recorded(
        self,
        launch: Launch,
        rest: Hashable,
        sightings: int,
        enqueue: Callable[[], None],
        stream: Stream,
    ) -> Graph | None:
        """What `enqueue` does, once the launch has come so often with the `rest` of its key."""
        form = launch.grid, launch.block, launch.shared, launch.cooperative, launch.stack
        graph = self._graphs.pop(key := (launch.kernel, (form, rest)), None)
        if not graph and self._count(hash(key)) % sightings == 0:
            if len(self._graphs) >= _MAX_GRAPHS:
                self._graphs.popitem(last=False)[1].close()
            with contextlib.suppress(Error):  # launched one by one, it may yet run
                graph = self._device.record_graph(enqueue, stream)
        if graph:
            self._graphs[key] = graph
        return graph

    def release(self, kernel: int) -> None:
        for key in [key for key in self._graphs if key[0] == kernel]:
            self._graphs.pop(key).close()

    def _count(self, sight: int) -> int:
        if len(self._sighted) >= _MAX_SIGHTED:
            self._sighted.clear()
        self._sighted[sight] += 1
        return self._sighted[sight]


def _addresses(layout: Layout, jobs: int) -> Hashable | None:
    """For each pointer, if every job has it."""
    found = defaultdict[int, list[int]](list)
    for series in layout.series:
        for at, span, offset in series.pointers:
            found[at] += series.offsets(span, span.address + offset)
    is_whole = all(len(addresses) == jobs for addresses in found.values())
    return tuple([(at, *addresses) for at, addresses in found.items()]) if is_whole else None


def _start(launcher: Launcher, run: Run, layout: Layout) -> None:
    for job, pointers in zip(run.jobs, layout.pointers_by_job(), strict=True):
        launcher.start(job, pointers)
