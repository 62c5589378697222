"""Drives the real scheduler with imaginary devices and an imaginary clock."""

import heapq
from collections import Counter
from itertools import count

from gpusched.protocol import messages
from gpusched.protocol.jobs import Extras, Job, Launch, Measured
from gpusched.protocol.kernels import Binary, KernelInfo
from gpusched.scheduler import events, machine
from gpusched.scheduler.state import State

_BINARY = Binary(KernelInfo("k", (), 0, 0, 0, 0, 0, "x", "x", False), "k", b"")


class Simulation:
    """A job takes its worker's `seconds`. One whose parameters are b"bad" crashes its context."""

    def __init__(self, seconds: list[float], memory: int = 1 << 30) -> None:
        self.seconds, self.now, self.state = seconds, 0.0, State(max_jobs=1 << 30)
        self.ended: dict[
            tuple[int, int], tuple[float, int | str]
        ] = {}  # when, and where or why not
        self.endings = Counter[tuple[int, int]]()
        self._workers: dict[int, int] = {}  # by context
        self._free_at = [0.0] * len(seconds)
        self._coming: list[tuple[float, int, events.Event]] = []
        self._numbers = count(1)
        for worker in range(len(seconds)):
            self.tell(events.WorkerReady(worker, "sm", memory))

    def join(self, client: int, user: int = 0) -> None:
        self.tell(events.ClientJoined(client, user))
        self.tell(events.KernelBuilt(client, client, {"sm": _BINARY}))

    def submit(
        self,
        client: int,
        jobs: int = 1,
        memory: int = 256,
        parameters: bytes = b"",
        extras: Extras | None = None,
        devices: tuple[int, ...] | None = None,
    ) -> list[int]:
        made = [Job(next(self._numbers), parameters, b"", memory, extras) for _ in range(jobs)]
        launch = Launch(client, (1, 1, 1), (1, 1, 1), devices=devices)
        self.tell(events.ClientSent(client, messages.Submit(launch, made)))
        return [job.id for job in made]

    def advance(self) -> bool:
        """To the next thing that happens, if anything will."""
        if not self._coming:
            return False
        self.now, _, event = heapq.heappop(self._coming)
        self.tell(event)
        return True

    def finish(self) -> None:
        while self.advance():
            pass

    def tell(self, event: events.Event) -> None:
        for action in machine.step(self.state, event, self.now):
            match action:
                case events.ToContext(context, messages.Run() as run):
                    self._perform(context, run)
                case events.ToClient(client, messages.Finished() | messages.Failed() as ending):
                    how = (
                        ending.device
                        if isinstance(ending, messages.Finished)
                        else ending.problem.kind
                    )
                    for job in ending.jobs:
                        self.ended[client, job] = self.now, how
                        self.endings[client, job] += 1
                case events.OpenContext(context, worker):
                    self._workers[context] = worker
                case events.CloseContext(context):
                    self._at(self.now, events.ContextLost(context, False, "closed"))

    def _perform(self, context: int, run: messages.Run) -> None:
        worker = self._workers[context]
        seconds = self.seconds[worker]
        end = self._free_at[worker] = max(self.now, self._free_at[worker]) + seconds * len(run.jobs)
        if any(job.parameters == b"bad" for job in run.jobs):
            self._at(end, events.ContextLost(context, True, "bad"))
        else:
            measured = Measured(end, 0, 0, [(len(run.jobs), seconds)])
            self._at(end, events.RunEnded(context, messages.Ran(run.run, measured)))

    def _at(self, time: float, event: events.Event) -> None:
        heapq.heappush(self._coming, (time, next(self._numbers), event))
