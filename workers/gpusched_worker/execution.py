"""A run of kernel jobs: upload, launch, download."""

from array import array
from collections.abc import Iterable

from gpusched.protocol.jobs import (
    SMALL_BYTES,
    WRITE,
    Arriving,
    Extras,
    Fixed,
    Measured,
)
from gpusched.protocol.messages import Run
from gpusched_worker import repeats, reruns
from gpusched_worker.device import Event, Graph
from gpusched_worker.kernels import Launcher
from gpusched_worker.lanes import SCRATCH_BYTES, Lane
from gpusched_worker.layout import Layout, Pointer, Span
from gpusched_worker.overruns import Guards, own_guards
from gpusched_worker.riders import Riders
from gpusched_worker.routes import Download, Route
from gpusched_worker.work import LARGE_COPY_BYTES, Kept, Resources, Steps, Work

Marks = tuple[Event, Event]  # around a stage
Timed = tuple[int, Event, Event]  # how many jobs lie between two marks


class Execution(Work):
    def __init__(self, shared: Resources, lane: Lane, run: Run) -> None:
        super().__init__(shared, lane, run.run, len(run.jobs), run.launches[0].timeout)
        self._run = run
        self._extras = [(index, job.extras) for index, job in enumerate(run.jobs) if job.extras]
        self._allocations: list[int] = []
        self._keeping_seconds, self._writes_in_place = 0.0, bool(run.homes)
        self._keeping_started: Event | None = None
        self._graph: Graph | None = None  # of all its launches
        self._textures: list[int] = []
        self._tables: list[array[int]] = []  # alive until their copies are done

    def perform(self) -> Steps[Measured]:
        run, shared, launch = self._run, self.shared, self._run.launches[0]
        # Whatever is slow on the host comes before the first mark, or it would show in the timings.
        launcher = shared.kernels.launcher(run.launches, self.stream)
        if run.homes:
            launcher.place(run.homes, (yield from self.addresses(run.homes.values())))
        is_pure = not (self._extras or run.homes or launch.debug)  # it writes nothing in place
        # A caller stages each call where it staged the last, so like calls take the same route.
        is_call = is_pure and run.signs_as is not None and not launch.fixed
        key = self.lane, run.jobs[0].arrays
        if not (is_call and (route := shared.routes.get(key))):
            route = yield from self._find_route(is_pure)
            if is_call and route.size <= SCRATCH_BYTES:
                shared.remember(key, route)
        elif graph := repeats.graph_for(self, run, route, launcher):
            yield from repeats.perform(self, graph, launcher)
            started, uploaded, computed, ended = marks = self.lane.graph_marks
            up = started if route.size else uploaded, uploaded
            down = computed if route.riders.after else ended, ended
            return self._times(route, up, [(1, uploaded, computed)], down, marks)
        for span in route.zeroed:  # before the uploads, where it costs least
            self.device.zero(span.address, span.size, self.stream)
        if launch.fixed:
            kept = yield from self._keep(launch.fixed)
            for series in route.layout.series:
                series.pointers += kept
        if is_pure and len(run.jobs) >= reruns.LEAST_JOBS and not launch.timeout:
            self._graph = shared.reruns.graph_for(run, route.layout, launcher, self.stream)

        guards = Guards(self, run.jobs, launcher, route.guards)
        uploading = yield from self._bring_in(route, guards)
        if run.after:
            yield from self.follow(run.after)
        if launcher.prints:
            yield from self.take_printer()
        timed = self._launch(launcher, route, guards, uploading[1])
        ended = shared.computed[self.id]
        downloading = timed[-1][2] if route.riders.after else ended, ended
        if route.downloads:
            downloading = yield from self._take_out(route, *downloading)
        yield from self.until(downloading[1])
        shared.board.note(self.id, len(run.jobs) + 1)
        self.overruns = guards.findings()
        return self._times(route, uploading, timed, downloading)

    def _bring_in(self, route: Route, guards: Guards) -> Steps[Marks]:
        lane, riders, series, is_armed = self.lane, route.riders, route.layout.series, False
        if is_large := route.size >= LARGE_COPY_BYTES:
            # Not while the next upload waits, unless this one has riders or would overwrite guards.
            has_guards_inside = any(span.target and span.is_joined for span, _ in route.uploads)
            if is_armed := not (has_guards_inside or riders.has_uploads):
                guards.arm_own(riders.before)
            lane.queue_at("upload")
        started = lane.mark()
        if route.uploads:
            arriving = [(series[index].pointers, extra.arriving) for index, extra in self._extras]
            yield from self._upload(route.uploads, arriving)
        for index, row, offsets, table in route.tables:
            self._upload_table(series[index].pointers, row, offsets, table)
        for index, extra in self._extras:
            self._add_other_pointers(extra, series[index].pointers)
            self._writes_in_place |= any(stretch[-1] & WRITE for stretch in extra.stretches)
        if not is_armed:
            guards.arm_own(riders.before)
        uploaded = lane.mark() if route.size or self._extras else started
        if is_large:
            lane.hold("upload", uploaded)
        return started, uploaded

    def _take_out(self, route: Route, started: Event, computed: Event) -> Steps[Marks]:
        lane, is_large = self.lane, route.size >= LARGE_COPY_BYTES
        if not all(self.mappings.is_pinned(span.target) for span, *_ in route.downloads):
            yield from self.until(computed)  # such a copy would block the other lanes meanwhile
            started = lane.mark()
        elif is_large and lane.queue_at("download"):
            started = lane.mark()
        for span, offset, length, target in route.downloads:
            self.device.copy(target, span.address + offset, length, self.stream)
        ended = lane.mark()
        if is_large:
            lane.hold("download", ended)
        return started, ended

    def _times(
        self,
        route: Route,
        up: Marks,
        timed: list[Timed],
        down: Marks,
        marks: list[Event] | None = None,
    ) -> Measured:
        lead, jobs = self.lane.read_marks(marks), len(self._run.jobs)
        has_uploads = route.uploads or route.riders.has_uploads or self._textures
        first = self._keeping_started or (up[0] if has_uploads else None)
        upload = lead[id(up[0])] - lead[id(up[1])] + self._keeping_seconds
        download = lead[id(down[0])]
        leads = (
            None if first is None else lead[id(first)],
            lead[id(timed[0][1])],
            download if route.downloads or route.riders.after else None,
        )
        kernels = [
            (count, (lead[id(start)] - lead[id(end)]) / count) for count, start, end in timed
        ]
        return self.measured(down[1], leads, upload / jobs, download / jobs, kernels)

    def _find_route(self, is_pure: bool) -> Steps[Route]:
        layout, riders, lane = self.lay_out(), Riders(), self.lane
        tables = [
            (index, row, offsets, layout.add_scratch(len(offsets)))
            for index, extra in self._extras
            for row, offsets in extra.tables
        ]
        size = layout.arrange()
        if self._run.launches[0].debug and self.device.is_sanitized:
            yield from self._allocate_apart(layout)
        elif size > SCRATCH_BYTES:
            layout.move_to((yield from self._allocate(size)))
        elif size:
            layout.move_to(lane.scratch or (yield from self.with_memory(lane.allocate_scratch)))
        if is_pure:
            riders.take_from(
                layout, self.mappings, SMALL_BYTES if size >= LARGE_COPY_BYTES else size
            )
        zeroed = [span for span in layout.spans if not span.source and span.size]
        copies = self._uploads(layout), self.downloads(layout)
        return Route(layout, size, riders, zeroed, *copies, own_guards(layout), tables)

    def lay_out(self) -> Layout:
        jobs, joins = self._run.jobs, not self._run.launches[0].debug
        return Layout([job.arrays for job in jobs], joins, not self._extras)

    def downloads(self, layout: Layout) -> list[Download]:
        address = self.mappings.address
        return [
            (s, 0, s.size, address(s.target, s.size)) for s in layout.spans if s.target and s.size
        ]

    def before_launches(self, launcher: Launcher, layout: Layout) -> None:
        """On the stream, once it is the run's turn."""

    def after_launches(self) -> None:
        pass

    def release(self) -> None:
        for address in self._allocations:
            self.device.free(address, self.stream)
        for handle in self._textures:
            self.device.free_texture(handle)
        super().release()

    def _allocate(self, size: int) -> Steps[int]:
        address = yield from self.with_memory(lambda: self.device.allocate(size, self.stream))
        self._allocations.append(address)
        return address

    def _allocate_apart(self, layout: Layout) -> Steps[None]:
        """Each array exactly, so that the sanitizer knows where it ends."""
        for series in layout.series:
            series.guards = []
        for span in layout.spans:
            span.address = yield from self._allocate(span.size or 1)

    def _uploads(self, layout: Layout) -> list[tuple[Span, int]]:
        address = self.mappings.address
        return [(s, address(s.source, s.size)) for s in layout.spans if s.source and s.size]

    def _upload(
        self,
        uploads: list[tuple[Span, int]],
        jobs: Iterable[tuple[list[Pointer], Iterable[Arriving]]],
    ) -> Steps[None]:
        staging = {pointers[row][1]: rest for pointers, rows in jobs for row, *rest in rows}
        for span, source in uploads:
            if span in staging:
                yield from self.upload_as_staged(span.address, source, span.size, *staging[span])
            else:
                self.device.copy(span.address, source, span.size, self.stream)

    def _launch(self, launcher: Launcher, route: Route, guards: Guards, mark: Event) -> list[Timed]:
        """Like jobs are timed together, from `mark` if nothing comes between.

        Only jobs that could not simply run again, or that have a timeout, are tracked one by one,
        since that costs a third as much as a launch.
        """
        lane, run, has_waited = self.lane, self._run, bool(self._run.after)
        is_tracked = self._writes_in_place or run.launches[0].timeout > 0
        has_waited |= lane.queue_at(*launcher.awaited)
        self.before_launches(launcher, route.layout)
        if run.homes:
            guards.arm_resident()
            guards.before(0)
        if is_tracked:
            self.note_progress(1)
        else:
            self.note_all_launched(has_waited)
        if is_tracked or has_waited or launcher.gates or launcher.prints:
            mark = lane.mark()

        if self._graph:
            self._graph.launch(self.stream)
            timed = [(len(run.jobs), mark, lane.mark())]
        else:
            timed = self._start_each(launcher, route.layout, guards, mark, is_tracked)
        guards.after_all(route.riders.after)
        self.after_launches()
        if is_tracked:
            self.note_progress(len(run.jobs) + 1)
        is_awaited = is_tracked or launcher.gates or not route.downloads
        self.shared.computed[self.id] = mark = lane.mark() if is_awaited else timed[-1][2]
        for gate in launcher.gates:
            lane.hold(gate, mark)
        return timed

    def _start_each(
        self, launcher: Launcher, layout: Layout, guards: Guards, mark: Event, is_tracked: bool
    ) -> list[Timed]:
        lane, run, timed = self.lane, self._run, list[Timed]()
        start, like, first = launcher.start, run.jobs[0], 0
        for index, (job, pointers) in enumerate(
            zip(run.jobs, layout.pointers_by_job(), strict=True)
        ):
            if (
                job.parameters != like.parameters
                or job.launch != like.launch
                or job.resident != like.resident
            ):
                timed.append((index - first, mark, mark := lane.mark()))
                like, first = job, index
                if run.homes and guards.before(index):
                    mark = lane.mark()
            if is_tracked and index:
                self.note_progress(index + 1)
            start(job, pointers)
            self.has_effects = self._writes_in_place
        timed.append((len(run.jobs) - first, mark, lane.mark()))
        return timed

    def _upload_table(self, pointers: list[Pointer], row: int, offsets: bytes, table: Span) -> None:
        at, span, start = pointers[row]
        addresses = array("Q", (span.address + start + offset for offset in array("Q", offsets)))
        self._tables.append(addresses)
        if addresses:
            self.device.copy(table.address, addresses.buffer_info()[0], table.size, self.stream)
        pointers[row] = at, table, 0

    def _add_other_pointers(self, extras: Extras, pointers: list[Pointer]) -> None:
        pointers += [(at, *pointers[row][1:]) for at, row in extras.aliases]
        for texture in extras.textures:
            source = self.mappings.address(texture.source, texture.size)
            self._textures.append(self.device.new_texture(texture, source, self.stream))
            pointers.append((texture.at, Span(0, 0, 0), self._textures[-1]))

    def _keep(self, fixed: Fixed) -> Steps[list[Pointer]]:
        while kept := self.shared.kept.get(fixed.id):
            if kept.pointers is not None:
                return kept.pointers
            yield
        kept = self.shared.kept[fixed.id] = Kept()
        try:
            layout = Layout([fixed.arrays])
            size = layout.arrange()
            kept.base = yield from self.with_memory(lambda: self.device.allocate(size, self.stream))
            layout.move_to(kept.base)
            uploads, started = self._uploads(layout), self.lane.mark()
            yield from self._upload(uploads, [(layout.series[0].pointers, fixed.arriving)])
            yield from self.until(ended := self.lane.mark())
            self._keeping_started = started
            self._keeping_seconds = self.device.elapsed(started, ended)
        except Exception:
            if self.shared.kept.pop(fixed.id).base:
                self.device.free(kept.base, self.stream)
            raise
        kept.pointers = layout.series[0].pointers
        return kept.pointers
