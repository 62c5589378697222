"""`get` and `set` for a resident array that lies in pieces, or that no one device could hold."""

from gpusched.protocol.jobs import ARRAY, READ, WRITE, Extras, Job, Launch, array_row
from gpusched.ranges import Range, Ranges
from gpusched.scheduler import storage
from gpusched.scheduler.splitting import crews
from gpusched.scheduler.splitting.crews import Steps, Tally
from gpusched.scheduler.state import Array, Crew, Reach, State, Worker

_LARGEST_PIECE = 1 << 30


def transfer(state: State, crew: Crew) -> Steps[Tally]:
    task = crew.task
    ((array, _),), (offset, size, source, target, *_) = task.arrays, ARRAY.unpack(task.job.arrays)
    if offset + size > array.size:
        raise ValueError("past the end of its resident array")
    pieces = _pieces(state, array, (offset, offset + size))
    counters = task.job.extras.arriving if task.job.extras else []
    crew.has_effects = bool(source)
    if task.replaces_array:
        storage.clear(array)
    for (start, end), worker in pieces:
        done = start - offset
        row = array_row(start, end - start, source and source + done, target and target + done)
        access, arriving = WRITE if source else READ, [(0, c, done) for _, c, _ in counters]
        job = Job(0, 0, b"", row, 0, ((0, array.id, access),), Extras(arriving=arriving))
        launch = Launch(task.launch.kernel, devices=(worker.id,) if worker else None)
        reaches = {array: Reach((start, end), (start, end))}
        crews.add(state, crew, job, launch, [(array, access)], reaches)
    tally = Tally()
    if finished := (yield from crews.all_news(crew)):
        tally.add([crews.times_of(news, 0, 0) for news in finished], "")
    return tally


def _pieces(state: State, array: Array, wanted: Range) -> list[tuple[Range, Worker | None]]:
    """Each goes to the worker that holds it. The rest is spread in the order of the rows."""
    rest, pieces = Ranges(*wanted), list[tuple[Range, Worker | None]]()
    user = array.client.user
    for copy in array.copies:
        store = copy.store  # which may hold more than a quota that has since been lowered
        if isinstance(store, Worker) and store.takes_jobs and copy.charge <= store.memory_for(user):
            for piece in [piece for gap in rest for piece in storage.landed(copy, gap)]:
                pieces.append((piece, store))
                rest.remove(*piece)
    workers = [worker for worker in state.workers.values() if worker.takes_jobs and worker.memory]
    step = min([_LARGEST_PIECE, *(max(worker.memory_for(user) // 8, 1) for worker in workers)])
    for start, end in rest:
        for first in range(start, end, step):
            worker = workers[first * len(workers) // array.size] if workers else None
            pieces.append(((first, min(first + step, end)), worker))
    return sorted(pieces, key=lambda piece: piece[0])
