"""One run on one lane: upload, launch, download. It yields wherever it would have to wait."""

import ctypes
import struct
from array import array
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field
from math import prod
from time import monotonic

from gpusched.errors import OutOfMemory, Unavailable
from gpusched.protocol.jobs import ABANDONED, Extras, Fixed, Measured
from gpusched.protocol.messages import Run
from gpusched_worker.device import Device, Event
from gpusched_worker.host_memory import HostMemory
from gpusched_worker.kernels import LoadedKernel
from gpusched_worker.lanes import Lane
from gpusched_worker.layout import Layout, Pointer, Span
from gpusched_worker.prints import Prints

Waiting = Generator[None, None, None]
_put_pointer = struct.Struct("<Q").pack_into
_LARGE_COPY_BYTES = 1 << 20
_PATIENCE_SECONDS = 5.0  # for memory, which idle contexts give back sooner than this


@dataclass
class Kept:
    """A `Fixed` on the device."""

    base: int = 0
    pointers: list[Pointer] | None = None  # None until it has arrived


@dataclass
class Resources:
    """What the runs of one context share."""

    device: Device
    host: HostMemory
    prints: Prints = field(default_factory=Prints)
    kept: dict[int, Kept] = field(default_factory=dict)


class Execution:
    def __init__(self, shared: Resources, lane: Lane, kernel: LoadedKernel, run: Run) -> None:
        self._shared, self._device, self._host = shared, shared.device, shared.host
        self._lane, self._stream, self._kernel, self._run = lane, lane.stream, kernel, run
        self._base = 0
        self._textures: list[int] = []
        self._tables: list[array[int]] = []  # alive until their copies are done
        self._is_printing = False

    def perform(self) -> Generator[None, None, Measured]:
        device, lane, jobs, launch = self._device, self._lane, self._run.jobs, self._run.launch
        layout = Layout([job.arrays for job in jobs])
        extras = [(job.extras, layout.pointers[i]) for i, job in enumerate(jobs) if job.extras]
        tables = [
            (pointers, row, offsets, layout.add_scratch(len(offsets)))
            for extra, pointers in extras
            for row, offsets in extra.tables
        ]
        if self._kernel.info.prints:
            yield from self._take_printer()
        if size := layout.arrange():
            self._base = yield from self._allocate(size)
            layout.move_to(self._base)
        is_large = size >= _LARGE_COPY_BYTES

        for span in layout.spans:
            if not span.source and span.size:  # before the uploads, where it costs least
                device.zero(span.address, span.size, self._stream)
        if is_large:
            lane.queue_at("upload")
        started = lane.mark()
        if launch.fixed:
            kept = yield from self._keep(launch.fixed)
            for pointers in layout.pointers:
                pointers += kept
        arriving = {pointers[row][1]: word for e, pointers in extras for row, word in e.arriving}
        for span in layout.spans:
            if span in arriving:
                yield from self._upload_as_staged(span, arriving[span])
            elif span.source:
                self._upload(span, 0, span.size)
        for table in tables:
            self._upload_table(*table)
        for extra, pointers in extras:
            self._add_other_pointers(extra, pointers)
        uploaded = lane.mark()
        if is_large:
            lane.hold("upload", uploaded)

        marks, counts = self._launch(layout, uploaded)

        downloads = [span for span in layout.spans if span.target and span.size]
        if not all(self._host.is_pinned(span.target) for span in downloads):
            yield from self._until(marks[-1])  # such a copy would block the other lanes meanwhile
        download_started = lane.mark() if is_large and lane.queue_at("download") else marks[-1]
        for span in downloads:
            target = self._host.address(span.target, span.size)
            device.copy(target, span.address, span.size, self._stream)
        ended = lane.mark()
        if is_large:
            lane.hold("download", ended)
        while not device.reached(ended):
            yield

        return Measured(
            monotonic(),
            device.elapsed(started, uploaded) / len(jobs),
            device.elapsed(download_started, ended) / len(jobs),
            [(n, device.elapsed(marks[i], marks[i + 1]) / n) for i, n in enumerate(counts)],
            self._printed() if self._is_printing else "",
        )

    def abort(self) -> Waiting:
        """The client reuses a failed job's memory, so its copies must be over first."""
        yield from self._until(self._lane.mark())
        if self._is_printing:
            self._printed()

    def release(self) -> None:
        if self._base:
            self._device.free(self._base, self._stream)
        for handle in self._textures:
            self._device.free_texture(handle)
        self._lane.clear()

    def _launch(self, layout: Layout, uploaded: Event) -> tuple[list[Event], list[int]]:
        """Jobs with the same scalars are timed together: the marks, and the jobs between them."""
        lane, kernel, launch = self._lane, self._kernel, self._run.launch
        gates: list[Hashable] = [kernel] if kernel.variables else []
        if prod(launch.grid) >= self._device.info.limits.processors:
            gates.append("compute")
        waits = [gate for gate in gates if lane.queue_at(gate)]
        start = kernel.launcher(launch, self._stream)
        marks, counts = [lane.mark() if waits else uploaded], [0]
        parameters, scalars = kernel.parameters, self._run.jobs[0].parameters
        is_empty = 0 in launch.grid
        for job, pointers in zip(self._run.jobs, layout.pointers, strict=True):
            if job.parameters != scalars:
                scalars = job.parameters
                marks.append(lane.mark())
                counts.append(0)
            parameters[:] = scalars
            for at, span, offset in pointers:
                _put_pointer(parameters, at, span.address + offset)
            if not is_empty:
                start()
            counts[-1] += 1
        marks.append(lane.mark())
        for gate in gates:
            lane.hold(gate, marks[-1])
        return marks, counts

    def _until(self, event: Event) -> Waiting:
        while not self._device.reached(event):
            yield

    def _allocate(self, size: int) -> Generator[None, None, int]:
        deadline = retry = 0.0
        while True:
            try:
                return self._device.allocate(size, self._stream)
            except OutOfMemory:
                deadline = deadline or monotonic() + _PATIENCE_SECONDS
                if retry > deadline:
                    raise
            self._device.trim()
            retry = monotonic() + 0.05
            while monotonic() < retry:
                yield

    def _upload(self, span: Span, start: int, end: int) -> None:
        if end > start:
            source = self._host.address(span.source + start, end - start)
            self._device.copy(span.address + start, source, end - start, self._stream)

    def _upload_as_staged(self, span: Span, word: int) -> Waiting:
        """The client is still copying it, and counts its progress in the word."""
        staged, sent = ctypes.c_int64.from_address(self._host.address(word, 8)), 0
        while sent < span.size:
            if (ready := min(staged.value, span.size)) == ABANDONED:
                raise Unavailable("The client was interrupted while it sent the job's arrays.")
            self._upload(span, sent, ready)
            sent = max(sent, ready)
            yield

    def _upload_table(self, pointers: list[Pointer], row: int, offsets: bytes, table: Span) -> None:
        at, span, start = pointers[row]
        addresses = array("Q", (span.address + start + offset for offset in array("Q", offsets)))
        self._tables.append(addresses)
        if addresses:
            self._device.copy(table.address, addresses.buffer_info()[0], table.size, self._stream)
        pointers[row] = at, table, 0

    def _add_other_pointers(self, extras: Extras, pointers: list[Pointer]) -> None:
        pointers += [(at, *pointers[row][1:]) for at, row in extras.aliases]
        for texture in extras.textures:
            source = self._host.address(texture.source, texture.size)
            self._textures.append(self._device.new_texture(texture, source, self._stream))
            pointers.append((texture.at, Span(0, 0, 0), self._textures[-1]))

    def _keep(self, fixed: Fixed) -> Generator[None, None, list[Pointer]]:
        while kept := self._shared.kept.get(fixed.id):
            if kept.pointers is not None:
                return kept.pointers
            yield
        kept = self._shared.kept[fixed.id] = Kept()
        try:
            layout = Layout([fixed.arrays])
            kept.base = yield from self._allocate(layout.arrange())
            layout.move_to(kept.base)
            for span in layout.spans:
                self._upload(span, 0, span.size)
            yield from self._until(self._lane.mark())
        except Exception:
            if self._shared.kept.pop(fixed.id).base:
                self._device.free(kept.base, self._stream)
            raise
        kept.pointers = layout.pointers[0]
        return kept.pointers

    def _take_printer(self) -> Waiting:
        while self._shared.prints.in_use:
            yield
        self._shared.prints.in_use = self._is_printing = True

    def _printed(self) -> str:
        self._device.flush_prints(self._stream)
        self._shared.prints.in_use = self._is_printing = False
        return self._shared.prints.take()
