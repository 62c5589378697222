"""Drives the real scheduler with imaginary devices and an imaginary clock."""

import heapq
from collections import Counter
from itertools import count
from typing import Any

from gpusched.protocol import messages
from gpusched.protocol.jobs import WRITE, Job, Launch, Measured
from gpusched.protocol.kernels import Binary, KernelInfo
from gpusched.protocol.messages import Cause
from gpusched.quotas import Quota
from gpusched.scheduler import events, machine
from gpusched.scheduler.state import State, Store

BINARY = Binary(KernelInfo("k", (), 0, 0, 0, 0, 0, "x", "x", False), "k", b"")


class Simulation:
    """A job takes its worker's `seconds`.

    A copy of a resident array holds the ids of the jobs that have written it, in order.
    """

    def __init__(self, seconds: list[float], memory: int = 1 << 30, peers: bool = True) -> None:
        self.seconds, self.now, self.state = seconds, 0.0, State(1 << 30, Store(1 << 40))
        self.ended: dict[tuple[int, int], tuple[float, int | str]] = {}  # when; where or why not
        self.endings = Counter[tuple[int, int]]()
        self.seen: dict[int, dict[int, tuple[int, ...]]] = {}  # what each job found in its arrays
        self.moved = self.events = 0
        self.overruns: dict[int, list[int]] = {}  # by run, as on a board
        self._contents: dict[tuple[int, int], tuple[int, ...]] = {}
        self._contexts: dict[int, tuple[int, dict[int, int]]] = {}  # its worker, and its progress
        self._free_at = [0.0] * len(seconds)
        self._coming: list[tuple[float, int, int, messages.Run | messages.Move | None]] = []
        self._numbers = count(1)
        cards = tuple(f"card {worker}" for worker in range(len(seconds)))
        self.readies = [
            events.WorkerReady(i, "sm", memory, card, cards * peers) for i, card in enumerate(cards)
        ]
        for ready in self.readies:
            self.tell(ready)

    def join(self, client: int, user: int = 0, quota: Quota | None = None) -> None:
        self.tell(events.ClientJoined(client, str(user), quota or Quota()))
        self.tell(events.KernelBuilt(client, client + 1, {"sm": BINARY}))

    def create_array(self, client: int, size: int) -> int:
        number = next(self._numbers)
        self.tell(events.ClientSent(client, messages.CreateArray(number, size)))
        return number

    def submit(
        self,
        client: int,
        jobs: int = 1,
        memory: int = 256,
        parameters: bytes = b"",
        accesses: dict[int, int] | None = None,
        devices: tuple[int, ...] | None = None,
        **options: Any,
    ) -> list[int]:
        resident = tuple((0, array, access) for array, access in (accesses or {}).items())
        made = [Job(next(self._numbers), 0, parameters, b"", memory, resident) for _ in range(jobs)]
        launch = Launch(client + 1, devices=devices, **options)
        self.tell(events.ClientSent(client, messages.Submit([launch], made)))
        return [job.id for job in made]

    def advance(self) -> bool:
        """To the next thing that happens, if anything will."""
        if not self._coming and self.state.holding:
            self.now += 1
            self.tell(events.Tick())
            return True
        if not self._coming:
            return False
        self.now, _, context, work = heapq.heappop(self._coming)
        if context in self._contexts:
            if isinstance(work, messages.Run):
                self._run(context, work)
            elif work:
                self._move(context, work)
            else:
                self.kill(context, Cause.STOPPED)
        return True

    def finish(self) -> None:
        while self.advance():
            pass

    def kill(self, context: int, cause: Cause, overdue: tuple[int, int] | None = None) -> None:
        progress = self._contexts.pop(context)[1]
        self.tell(events.ContextLost(context, cause, "killed", progress, overdue, self.overruns))

    def tell(self, event: events.Event) -> None:
        self.events += 1
        for action in machine.step(self.state, event, self.now):
            self.obey(action)

    def obey(self, action: events.Action) -> None:
        match action:
            case events.ToContext(context, messages.Run() | messages.Move() as work):
                end = self.end_of(self._contexts[context][0], work)
                heapq.heappush(self._coming, (end, next(self._numbers), context, work))
            case events.ToClient(client, messages.Finished() | messages.Failed() as ending):
                finished = isinstance(ending, messages.Finished)
                how = ending.device if finished else ending.problem.kind
                for job in ending.jobs:
                    self.ended[client, job] = self.now, how
                    self.endings[client, job] += 1
            case events.OpenContext(context, worker):
                self._contexts[context] = worker, {}
            case events.CloseContext(context):
                heapq.heappush(self._coming, (self.now, next(self._numbers), context, None))

    def end_of(self, worker: int, work: messages.Run | messages.Move) -> float:
        self._free_at[worker] = max(self.now, self._free_at[worker]) + self.duration(worker, work)
        return self._free_at[worker]

    def duration(self, worker: int, work: messages.Run | messages.Move) -> float:
        return self.seconds[worker] * (len(work.jobs) if isinstance(work, messages.Run) else 0.1)

    def _run(self, context: int, run: messages.Run) -> None:
        for job in run.jobs:
            self._execute(job, run)
        measured = Measured(
            self.now, 0, 0, [(len(run.jobs), self.seconds[self._contexts[context][0]])]
        )
        self.tell(events.RunEnded(context, messages.Ran(run.run, measured)))

    def _execute(self, job: Job, run: messages.Run) -> None:
        for _, array, access in job.resident:
            place = run.homes[array].slab, run.homes[array].offset
            self.seen.setdefault(job.id, {})[array] = self._contents[place]
            if access & WRITE:
                self._contents[place] += (job.id,)

    def _move(self, context: int, move: messages.Move) -> None:
        source, target = move.source, move.target
        contents = self._contents[source.slab, source.offset] if source else ()
        self._contents[target.slab, target.offset] = contents
        self.moved += target.size if source else 0
        self.tell(events.RunEnded(context, messages.Ran(move.run, Measured(self.now, 0, 0, []))))
