"""Plans: recorded launches, replayed as graphs."""

from gpusched.protocol.jobs import WRITE, Measured
from gpusched.protocol.messages import LoadPlan, Run
from gpusched_worker.device import Graph, Unrecorded
from gpusched_worker.kernels import Launcher
from gpusched_worker.lanes import Lane
from gpusched_worker.overruns import describe, number_for
from gpusched_worker.work import Resources, Steps, Work

_GRAPH_LAUNCHES = 200  # a short plan repeats within one graph, whose own launch then costs little


class Plan:
    def __init__(self, loaded: LoadPlan) -> None:
        self.launches, self.steps = loaded.launches, loaded.steps
        self.graphs: dict[int, Graph] = {}  # by how many repeats each holds
        self.addresses: list[int] = []  # of the arrays, when those were recorded

    def close(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].close()


class Replay(Work):
    def __init__(self, shared: Resources, lane: Lane, run: Run, plan: Plan) -> None:
        super().__init__(shared, lane, run.run, 1, run.launches[0].timeout)
        self._run, self._plan = run, plan

    def perform(self) -> Steps[Measured]:
        run, plan, lane = self._run, self._plan, self.lane
        launcher = Launcher(self.shared.kernels, plan.launches, self.stream, is_recorded=True)
        addresses = yield from self.addresses(run.homes.values())
        launcher.place(run.homes, addresses)
        yield from self.follow(run.after)
        if launcher.prints:
            yield from self.take_printer()
        if addresses != plan.addresses:
            plan.close()
            plan.addresses = addresses
        unrolled = -(-_GRAPH_LAUNCHES // max(len(plan.steps), 1))
        counts = zip((unrolled, 1), divmod(run.repeat if plan.steps else 0, unrolled), strict=True)
        graphs = [(self._graph(launcher, repeats), count) for repeats, count in counts if count]

        lane.queue_at(*launcher.gates)
        written = [array for _, array, access in run.jobs[0].resident if access & WRITE][:0xFFFF]
        guards = b"".join(launcher.guard_of(array, 0, n) for n, array in enumerate(written, 1))
        self.device.do_chores(guards, 0, self.stream)
        self.note_progress(1)
        self.has_effects = True
        started = lane.mark()
        for graph, count in graphs:
            for _ in range(count):
                graph.launch(self.stream)
        ended = lane.mark()
        self.device.do_chores(guards, self.shared.board.overruns_address(self.id), self.stream)
        self.note_progress(2)
        checked = self.shared.computed[self.id] = lane.mark()
        for gate in launcher.gates:
            lane.hold(gate, checked)
        yield from self.until(checked)
        for number in self.shared.board.overruns(self.id).values():
            self.overruns[0] = describe(
                [
                    (launcher.kernels[step.launch].info, number_for(at))
                    for step in plan.steps
                    for at, array, access in step.resident
                    if array == written[number - 1] and access & WRITE
                ]
            )
        seconds, lead = (self.device.elapsed(started, each) for each in (ended, checked))
        return self.measured(checked, (None, lead, None), 0.0, 0.0, [(1, seconds)])

    def _graph(self, launcher: Launcher, repeats: int) -> Graph:
        plan = self._plan

        def enqueue() -> None:
            for step in plan.steps * repeats:
                launcher.start(step, ())

        if launcher.launches_kernels:
            return Unrecorded(enqueue)
        if repeats not in plan.graphs:
            plan.graphs[repeats] = self.device.record_graph(enqueue, self.stream)
        return plan.graphs[repeats]
