"""Keeps several runs going at once, so that their uploads, kernels and downloads overlap."""

import struct
from collections import deque
from collections.abc import Callable, Iterator

from gpusched.errors import Error, ProtocolError
from gpusched.protocol import messages
from gpusched.protocol.kernels import Binary
from gpusched_worker.device import Device
from gpusched_worker.execution import Execution, Resources
from gpusched_worker.host_memory import HostMemory
from gpusched_worker.kernels import LoadedKernel
from gpusched_worker.lanes import Gates, Lane

_ENDED = object()
Release = messages.ReleaseKernel | messages.ReleaseFixed | messages.Unshare


class Pipeline:
    def __init__(
        self, device: Device, host: HostMemory, report: Callable[[messages.Ran], object]
    ) -> None:
        self._device, self._report = device, report
        self._resources = Resources(device, host)
        self._gates: Gates = {}
        self._idle_lanes = [Lane(device, self._gates)]
        self._housekeeping = device.new_stream()
        self._binaries: dict[int, Binary] = {}
        self._kernels: dict[int, LoadedKernel] = {}
        self._active: dict[int, Iterator[None]] = {}  # by the run's id, which only grows
        self._fixed_of: dict[int, int] = {}
        self._releases: deque[tuple[int, Release]] = deque()  # each after the runs up to this one

    @property
    def is_busy(self) -> bool:
        return bool(self._active)

    def accept(self, message: messages.ToContext) -> None:
        if isinstance(message, messages.Run):
            self._active[message.run] = self._perform(message)
            if message.launch.fixed:
                self._fixed_of[message.run] = message.launch.fixed.id
        elif isinstance(message, messages.Load):
            self._binaries[message.kernel] = message.binary
        elif (
            isinstance(message, messages.ReleaseFixed)
            and message.fixed not in self._fixed_of.values()
        ):
            self._release(message)  # at once, since the scheduler may send it again
        else:
            self._releases.append((max(self._active, default=0), message))

    def advance(self) -> bool:
        """Whether a run ended."""
        ended = [run for run, steps in self._active.items() if next(steps, _ENDED) is _ENDED]
        for run in ended:
            del self._active[run]
            self._fixed_of.pop(run, None)
        while self._releases and self._releases[0][0] < min(self._active, default=1 << 63):
            self._release(self._releases.popleft()[1])
        return bool(ended)

    def _perform(self, run: messages.Run) -> Iterator[None]:
        lane = self._idle_lanes.pop() if self._idle_lanes else Lane(self._device, self._gates)
        execution = None
        try:
            execution = Execution(self._resources, lane, self._kernel_for(run), run)
            self._report(messages.Ran(run.run, (yield from execution.perform())))
        except (Error, struct.error, ValueError, IndexError, OverflowError) as error:
            if execution:
                yield from execution.abort()
            named = (
                error
                if isinstance(error, Error)
                else ProtocolError(f"A job is malformed: {error}.")
            )
            self._report(messages.Ran(run.run, None, messages.Problem.of(named)))
        if execution:
            execution.release()
        self._idle_lanes.append(lane)

    def _kernel_for(self, run: messages.Run) -> LoadedKernel:
        launch = run.launch
        if launch.heap or launch.stack:
            self._device.reserve(launch.heap, launch.stack)
        if launch.kernel not in self._kernels:
            self._kernels[launch.kernel] = LoadedKernel(self._device, self._binaries[launch.kernel])
        return self._kernels[launch.kernel]

    def _release(self, message: Release) -> None:
        match message:
            case messages.Unshare(segment):
                self._resources.host.release(segment)
            case messages.ReleaseKernel(kernel):
                del self._binaries[kernel]
                if loaded := self._kernels.pop(kernel, None):
                    loaded.close(self._housekeeping)
            case messages.ReleaseFixed(fixed):
                if kept := self._resources.kept.pop(fixed, None):
                    self._device.free(kept.base, self._housekeeping)
