"""A run that is one shard of a split job: its kernel sees whole arrays, and has only windows."""

from gpusched.errors import Error, HaloWritten, KernelFault, SplitError
from gpusched.protocol.jobs import Measured
from gpusched.protocol.memory import address_of_bytes
from gpusched.protocol.messages import Run
from gpusched.protocol.splits import Part, Rows, Shard
from gpusched_worker import shard_table
from gpusched_worker.execution import Execution
from gpusched_worker.kernels import Launcher
from gpusched_worker.lanes import Lane
from gpusched_worker.layout import Layout, Span
from gpusched_worker.routes import Download
from gpusched_worker.work import Resources, Steps

_NOWHERE = Span(0, 0, 0)


class ShardExecution(Execution):
    def __init__(self, shared: Resources, lane: Lane, run: Run, shard: Shard) -> None:
        super().__init__(shared, lane, run)
        self._shard = shard
        self._spans: list[Span | None] = []  # for each window that needs memory of the run's
        self._note, self._table, self._name = _NOWHERE, b"", ""

    def perform(self) -> Steps[Measured]:
        measured = yield from super().perform()
        address, where = shard_table.NOTE.unpack(
            self.shared.board.finding(self.id, shard_table.NOTE.size)
        )
        if address:
            raise self._error_for(*shard_table.untagged(address), *divmod(where, 2))
        return measured

    def lay_out(self) -> Layout:
        layout = Layout([self._run.jobs[0].arrays], joins=False)
        staged = iter(layout.spans.copy())
        for window in self._shard.windows:
            trial = layout.add_scratch(window.end - window.start) if window.is_trial else None
            self._spans.append(trial if window.resident else next(staged, _NOWHERE))
        if self._shard.is_checked:
            self._note = layout.add_scratch(shard_table.NOTE_ROOM)
        return layout

    def downloads(self, layout: Layout) -> list[Download]:
        downloads = []
        for window, span in zip(self._shard.windows, self._spans, strict=True):
            offset, size = window.own[0] - window.start, window.own[1] - window.own[0]
            if span and span.target and size > 0:
                target = self.mappings.address(span.target + offset, size)
                downloads.append((span, offset, size, target))
        return downloads

    def before_launches(self, launcher: Launcher, layout: Layout) -> None:
        shard, checked = self._shard, list[tuple[int, int, Rows]]()
        for window, span in zip(shard.windows, self._spans, strict=True):
            part = window.part
            origin = span.address - window.start if span else launcher.resident[window.resident][0]
            if span and window.resident and span.size:
                source = launcher.resident[window.resident][0] + window.start
                self.device.copy(span.address, source, span.size, self.stream)
            if shard.is_checked and part.rows:
                checked.append((origin, part.size, part.rows))
                origin = shard_table.tagged(len(checked) - 1)
            layout.series[0].pointers += [
                (at, _NOWHERE, origin % (1 << 64)) for at in part.pointers
            ]
        (kernel,) = launcher.kernels
        self._table, self._name = (
            shard_table.pack(shard, self._note.address, checked),
            kernel.info.name,
        )
        source = address_of_bytes(self._table)
        self.device.copy(kernel.shard_table, source, len(self._table), self.stream)

    def after_launches(self) -> None:
        if self._shard.is_checked:
            finding = self.shared.board.finding_address(self.id)
            self.device.copy(finding, self._note.address, shard_table.NOTE.size, self.stream)

    def _error_for(self, index: int, offset: int, block: int, writes: int) -> Error:
        parts = [window.part for window in self._shard.windows if window.part.rows]
        if not 0 <= index < len(parts):
            return KernelFault(f"{self._name} crashed: it used an illegal address.")
        return _breach(self._name, parts[index], offset, "xyz"[self._shard.axis], block, writes)


def _breach(kernel: str, part: Part, offset: int, axis: str, block: int, writes: int) -> Error:
    assert part.rows
    rows, name = part.rows, part.name
    start, end = (rows.first + index * rows.stride for index in (block, block + 1))
    deed = f"{kernel} {'writes' if writes else 'reads'} row {offset // rows.row:,} of {name}"
    if offset < 0 or offset + 1 > part.size:
        return KernelFault(f"{deed}, which has {part.size // rows.row:,}. Check its indices.")
    if block and start >= part.size and offset < start - rows.halo:
        return SplitError(
            f"{deed} from blockIdx.{axis} = {block:,}, which by gs.rows owns none of its "
            f"{part.size // rows.row:,} rows. With one flat index, pass {name}.ravel(). "
            f"With a grid-stride loop, leave {name} undeclared."
        )
    deed += (
        f" from blockIdx.{axis} = {block:,}, which by gs.rows(halo={rows.halo // rows.row}) owns "
        f"rows {start // rows.row:,} to {end // rows.row - 1:,}."
    )
    if writes and start - rows.halo <= offset < end + rows.halo:
        return HaloWritten(
            f"{deed} If its rows start elsewhere, give first=. If blocks add to the same rows, "
            f'declare {name}=gs.reduce("sum").'
        )
    return SplitError(
        f"{deed} Widen the halo, give per_thread= or per_block= if they own several rows, or leave "
        f"{name} undeclared, as a grid-stride loop needs."
    )
