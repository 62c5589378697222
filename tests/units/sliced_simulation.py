"""Imaginary cards that divide their time among contexts, which shows in the jobs' timings."""

import heapq
from collections import defaultdict, deque

from benchmarks.simulation import Simulation
from gpusched.protocol import messages
from gpusched.protocol.jobs import Measured
from gpusched.scheduler import events


class SlicedSimulation(Simulation):
    def __init__(self, seconds):
        self._queues = defaultdict(lambda: defaultdict(deque))  # by worker, then by context
        self._left, self._began, self._updated = {}, {}, defaultdict(float)
        super().__init__(seconds)

    def obey(self, action):
        if not (isinstance(action, events.ToContext) and isinstance(action.message, messages.Run)):
            return super().obey(action)
        worker, run = self._contexts[action.context][0], action.message
        self._catch_up(worker)
        self._queues[worker][action.context].append(run)
        self._left[run.run] = self.duration(worker, run)
        return self._foresee(worker)

    def _run(self, context, run):
        self._catch_up(worker := self._contexts[context][0])
        self._queues[worker][context].popleft()
        self._foresee(worker)
        each = (self.now - self._began[run.run]) / len(run.jobs)
        measured = Measured(self.now, 0, 0, [(len(run.jobs), each)])
        self.tell(events.RunEnded(context, messages.Ran(run.run, measured)))

    def _running(self, worker):
        return {context: queue[0] for context, queue in self._queues[worker].items() if queue}

    def _catch_up(self, worker):
        for run in (running := self._running(worker)).values():
            self._left[run.run] -= (self.now - self._updated[worker]) / len(running)
        self._updated[worker] = self.now

    def _foresee(self, worker):
        own, running = self._queues[worker], self._running(worker)
        self._coming = [c for c in self._coming if not (c[2] in own and type(c[3]) is messages.Run)]
        for context, run in running.items():
            self._began.setdefault(run.run, self.now)
            end = self.now + max(self._left[run.run], 0) * len(running)
            self._coming.append((end, next(self._numbers), context, run))
        heapq.heapify(self._coming)
