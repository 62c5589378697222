"""A small call that repeats, in all but its arrays' contents, is one graph, marks included."""

from functools import partial

from gpusched.protocol.jobs import Job
from gpusched.protocol.messages import Run
from gpusched_worker.device import Device, Graph
from gpusched_worker.kernels import Launcher
from gpusched_worker.lanes import Lane
from gpusched_worker.overruns import describe
from gpusched_worker.routes import Route
from gpusched_worker.work import Steps, Work

_SIGHTINGS = 32  # before it is recorded, which costs about what that many repeats save


def graph_for(work: Work, run: Run, route: Route, launcher: Launcher) -> Graph | None:
    """Its key holds every address that it uses, so it cannot outlive their meaning."""
    shared, lane, riders, job = work.shared, work.lane, route.riders, run.jobs[0]
    if route.layout.spans or run.launches[0].timeout or shared.clock.needs_anchor:
        return None
    if launcher.kernels[0].variables or launcher.prints or launcher.launches_kernels:
        return None
    key = lane, job.arrays, job.parameters, riders.before, riders.after
    overruns = shared.board.lanes_overrun_address(lane.number)
    enqueue = partial(_enqueue, shared.device, lane, job, route, launcher, overruns)
    return shared.reruns.recorded(run.launches[0], key, _SIGHTINGS, enqueue, lane.stream)


def _enqueue(
    device: Device, lane: Lane, job: Job, route: Route, launcher: Launcher, overruns: int
) -> None:
    (started, uploaded, computed, ended), stream = lane.graph_marks, lane.stream
    device.record_in_graph(started, stream)
    device.do_chores(route.riders.before + route.guards, 0, stream)
    device.record_in_graph(uploaded, stream)
    launcher.start(job, *route.layout.pointers_by_job())
    device.record_in_graph(computed, stream)
    device.do_chores(route.riders.after + route.guards, overruns, stream)
    device.record_in_graph(ended, stream)


def perform(work: Work, graph: Graph, launcher: Launcher) -> Steps[None]:
    """The lane's graph marks then hold its times."""
    board, (*_, computed, ended) = work.shared.board, work.lane.graph_marks
    work.note_all_launched(has_waited=work.lane.queue_at(*launcher.gates))
    graph.launch(work.stream)
    for gate in launcher.gates:
        work.lane.hold(gate, computed)
    work.shared.computed[work.id] = ended
    yield from work.until(ended)
    board.note(work.id, 2)
    if number := board.take_lanes_overrun(work.lane.number):
        work.overruns = {0: describe([(launcher.kernels[0].info, number)])}
