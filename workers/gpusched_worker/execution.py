"""A run of kernel jobs: upload, launch, download."""

from array import array
from collections.abc import Iterable
from time import monotonic

from gpusched.protocol.jobs import ALL_LAUNCHED, WRITE, Arriving, Extras, Fixed, Measured
from gpusched.protocol.messages import Run
from gpusched_worker.device import Event
from gpusched_worker.kernels import Launcher
from gpusched_worker.lanes import Lane
from gpusched_worker.layout import Layout, Pointer, Span
from gpusched_worker.work import LARGE_COPY_BYTES, Kept, Resources, Steps, Work

Download = tuple[Span, int, int, int]  # from how far in, how many bytes, and to which address


class Execution(Work):
    def __init__(self, shared: Resources, lane: Lane, run: Run) -> None:
        super().__init__(shared, lane, run.run)
        self._run = run
        self._base, self._keeping_seconds = 0, 0.0
        self._textures: list[int] = []
        self._tables: list[array[int]] = []  # alive until their copies are done

    def perform(self) -> Steps[Measured]:
        device, lane, run, jobs = self.device, self.lane, self._run, self._run.jobs
        # Whatever is slow on the host comes before the first mark, or it would show in the timings.
        launcher = self.shared.kernels.launcher(run.launches, self.stream)
        if run.homes:
            launcher.place(run.homes, (yield from self.addresses(run.homes.values())))
        layout = self.lay_out()
        extras = [(job.extras, layout.pointers[i]) for i, job in enumerate(jobs) if job.extras]
        tables = [
            (pointers, row, offsets, layout.add_scratch(len(offsets)))
            for extra, pointers in extras
            for row, offsets in extra.tables
        ]
        uploads, downloads = self._uploads(layout), self.downloads(layout)
        if size := layout.arrange():
            self._base = yield from self.with_memory(lambda: device.allocate(size, self.stream))
            layout.move_to(self._base)
        is_large = size >= LARGE_COPY_BYTES

        for span in layout.spans:
            if not span.source and span.size:  # before the uploads, where it costs least
                device.zero(span.address, span.size, self.stream)
        if fixed := run.launches[0].fixed:
            kept = yield from self._keep(fixed)
            for pointers in layout.pointers:
                pointers += kept
        if is_large:
            lane.queue_at("upload")
        started = lane.mark()
        yield from self._upload(uploads, [(p, extra.arriving) for extra, p in extras])
        for table in tables:
            self._upload_table(*table)
        for extra, pointers in extras:
            self._add_other_pointers(extra, pointers)
        uploaded = lane.mark() if size or extras else started
        if is_large:
            lane.hold("upload", uploaded)

        if run.after:
            yield from self.follow(run.after)
        if launcher.prints:
            yield from self.take_printer()
        writes_in_place = any(s[-1] & WRITE for extra, _ in extras for s in extra.stretches)
        marks, counts = self._launch(launcher, layout, uploaded, writes_in_place or bool(run.homes))

        download_started = ended = self.shared.computed[self.id]
        if downloads:
            if not all(self.mappings.is_pinned(span.target) for span, *_ in downloads):
                yield from self.until(ended)  # such a copy would block the other lanes meanwhile
                download_started = lane.mark()
            elif is_large and lane.queue_at("download"):
                download_started = lane.mark()
            for span, offset, length, target in downloads:
                device.copy(target, span.address + offset, length, self.stream)
            ended = lane.mark()
            if is_large:
                lane.hold("download", ended)
        yield from self.until(ended)
        self.shared.board.note(self.id, len(jobs) + 1)

        return Measured(
            monotonic(),
            (device.elapsed(started, uploaded) + self._keeping_seconds) / len(jobs),
            device.elapsed(download_started, ended) / len(jobs),
            [(n, device.elapsed(marks[i], marks[i + 1]) / n) for i, n in enumerate(counts)],
            self.printed(),
        )

    def lay_out(self) -> Layout:
        return Layout([job.arrays for job in self._run.jobs])

    def downloads(self, layout: Layout) -> list[Download]:
        address = self.mappings.address
        return [
            (s, 0, s.size, address(s.target, s.size)) for s in layout.spans if s.target and s.size
        ]

    def before_launches(self, launcher: Launcher, layout: Layout) -> bool:
        """On the stream, once it is the run's turn. Says whether it has put anything there."""
        return False

    def after_launches(self) -> bool:
        return False

    def release(self) -> None:
        if self._base:
            self.device.free(self._base, self.stream)
        for handle in self._textures:
            self.device.free_texture(handle)
        super().release()

    def _uploads(self, layout: Layout) -> list[tuple[Span, int]]:
        address = self.mappings.address
        return [(s, address(s.source, s.size)) for s in layout.spans if s.source and s.size]

    def _upload(
        self, uploads: list[tuple[Span, int]], jobs: list[tuple[list[Pointer], Iterable[Arriving]]]
    ) -> Steps[None]:
        staging = {pointers[row][1]: rest for pointers, rows in jobs for row, *rest in rows}
        for span, source in uploads:
            if span in staging:
                yield from self.upload_as_staged(span.address, source, span.size, *staging[span])
            else:
                self.device.copy(span.address, source, span.size, self.stream)

    def _launch(
        self, launcher: Launcher, layout: Layout, uploaded: Event, is_tracked: bool
    ) -> tuple[list[Event], list[int]]:
        """Jobs with one launch and the same scalars are timed together.

        Gives the marks, and how many jobs lie between each two. Only jobs that could not simply run
        again are tracked one by one, since that costs a third as much as a launch.
        """
        lane, run, has_waited = self.lane, self._run, launcher.prints or bool(self._run.after)
        for gate in launcher.gates:
            has_waited |= lane.queue_at(gate)
        has_waited |= self.before_launches(launcher, layout)
        if is_tracked:
            self.note_progress(1)
        else:
            self.shared.board.note(self.id, ALL_LAUNCHED)
        marks, counts = [lane.mark() if has_waited or is_tracked else uploaded], [0]
        like, start = run.jobs[0], launcher.start
        for number, (job, pointers) in enumerate(zip(run.jobs, layout.pointers, strict=True), 1):
            if is_tracked and number > 1:
                self.note_progress(number)
            if job.parameters != like.parameters or job.launch != like.launch:
                like = job
                marks.append(lane.mark())
                counts.append(0)
            start(job, pointers)
            self.has_effects = is_tracked
            counts[-1] += 1
        marks.append(lane.mark())
        has_more = self.after_launches() or is_tracked
        if is_tracked:
            self.note_progress(len(run.jobs) + 1)
        self.shared.computed[self.id] = lane.mark() if has_more else marks[-1]
        for gate in launcher.gates:
            lane.hold(gate, marks[-1])
        return marks, counts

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
            yield from self._upload(uploads, [(layout.pointers[0], fixed.arriving)])
            yield from self.until(ended := self.lane.mark())
            self._keeping_seconds = self.device.elapsed(started, ended)
        except Exception:
            if self.shared.kept.pop(fixed.id).base:
                self.device.free(kept.base, self.stream)
            raise
        kept.pointers = layout.pointers[0]
        return kept.pointers
