"""Drives the real scheduler through seeded faults, and checks its promises after every event.

python -m benchmarks.soak [EVENTS]
"""

import random
import sys
from itertools import count

from benchmarks.invariants import check_ledgers
from benchmarks.simulation import Simulation
from gpusched.errors import Crowded, KernelFault
from gpusched.protocol import messages
from gpusched.protocol.jobs import ALL_LAUNCHED, READ, WRITE, Measured
from gpusched.protocol.messages import Cause, Problem
from gpusched.quotas import Quota
from gpusched.scheduler import events
from gpusched.units import Size

MEMORY = 10_240
GUILT = {b"crashes": "KernelFault", b"overruns": "KernelFault", b"hangs": "JobTimeout"}


class Soak(Simulation):
    """Runs end out of order, and reports come twice or late."""

    def __init__(self, chance: random.Random) -> None:
        self.chance, self.rate = chance, chance.choice([0, 0.02, 0.1])
        self._ends: dict[int, float] = {}
        self._failed: set[int] = set()
        self._reports: list[events.Event] = []
        speeds = [chance.choice([2e-5, 1e-3, 0.1]) for _ in range(chance.randint(1, 4))]
        super().__init__(speeds, MEMORY, peers=chance.random() < 0.5)
        for worker in self.state.workers.values():
            worker.max_contexts = chance.choice([1, 2, 16])

    def tell(self, event: events.Event) -> None:
        super().tell(event)
        check_ledgers(self.state)
        if isinstance(event, events.RunEnded | events.ContextLost):
            self._reports.append(event)
            if self.chance.random() < self.rate:
                super().tell(self.chance.choice(self._reports[-20:]))

    def obey(self, action: events.Action) -> None:
        super().obey(action)
        if isinstance(action, events.ToClient):
            assert all(
                self.endings[action.client, job] == 1 for job in getattr(action.message, "jobs", ())
            )

    def end_of(self, worker: int, work: messages.Run | messages.Move) -> float:
        start = max([self.now, *(self._ends[run] for run in getattr(work, "after", ()))])
        self._ends[work.run] = start + self.duration(worker, work) * self.chance.uniform(0.2, 2)
        return self._ends[work.run]

    def restart(self, worker: int) -> None:
        self._contexts = {n: held for n, held in self._contexts.items() if held[0] != worker}
        self.tell(events.WorkerLost(worker, returning=self.chance.random() < 0.8))
        for _ in range(self.chance.randrange(5)):
            self.advance()
        self.tell(self.readies[worker])

    def quarantine(self, worker: int) -> None:
        self.tell(events.WorkerQuarantined(worker, is_memory_bad=self.chance.random() < 0.3))
        for _ in range(self.chance.randrange(20)):
            self.advance()
        self.tell(self.readies[worker])

    def drain(self, worker: int) -> None:
        self.tell(events.WorkerDrained(worker, True))
        for _ in range(self.chance.randrange(40)):
            self.advance()
        self.tell(events.WorkerDrained(worker, False))

    def _run(self, context: int, run: messages.Run) -> None:
        progress, ran = self._contexts[context][1], messages.Ran(run.run, None)
        if self._failed.isdisjoint(run.after) and self.chance.random() < self.rate / 2:
            ran.problem = Problem.of(Crowded())
        elif self._failed.isdisjoint(run.after):
            is_tracked = run.homes or run.launches[0].timeout
            for number, job in enumerate(run.jobs, 1):
                progress[run.run] = number if is_tracked else ALL_LAUNCHED
                if job.parameters == b"crashes":
                    return self.kill(context, Cause.KERNEL)
                if job.parameters == b"hangs":
                    return self.kill(context, Cause.STOPPED, (run.run, number))
                if self.chance.random() < self.rate / 20:
                    return self.kill(context, Cause.UNKNOWN)
                if job.parameters == b"overruns":
                    ran.overruns[number - 1] = Problem.of(KernelFault())
                    self.overruns.setdefault(run.run, []).append(number - 1)
                self._execute(job, run)
            seconds = self.seconds[self._contexts[context][0]]
            ran.measured = Measured(self.now, 0, 0, [(len(run.jobs), seconds)])
        if not ran.measured:
            self._failed.add(run.run)
        return self.tell(events.RunEnded(context, ran))


class Users:
    def __init__(self, run: Soak) -> None:
        self.run, self.chance = run, run.chance
        self.arrays: dict[int, list[int]] = {}  # of the clients that are present
        self.sent: dict[int, list[tuple[int, bytes, dict[int, int]]]] = {}

    def act(self, number: int) -> None:
        run, chance = self.run, self.chance
        action, who = chance.random(), chance.choice([*self.arrays] or [0])
        if action < 0.03 or not self.arrays:
            user = chance.randrange(3)
            run.join(
                number, user, Quota(weight=1 + user, device_memory=None if user else Size(10_000))
            )
            self.arrays[number] = [
                run.create_array(number, chance.choice([1, 3000])) for _ in range(6)
            ]
            self.sent[number] = []
        elif action < 0.55:
            self._submit(who)
        elif action < 0.58 and self.sent[who]:
            jobs = [job for job, *_ in chance.choices(self.sent[who], k=3)]
            run.tell(events.ClientSent(who, messages.Cancel(1, jobs)))
        elif action < 0.63:
            for cause in list(run.state.clients[who].failures):
                run.tell(events.ClientSent(who, messages.FailureSeen(cause)))
        elif action < 0.64:
            del self.arrays[who]
            run.tell(events.ClientLeft(who))
        elif action < 0.65 and run.state.contexts:
            run.kill(chance.choice(list(run.state.contexts)), Cause.UNKNOWN)
        elif action < 0.65 + run.rate / 5:
            chance.choice([run.restart, run.quarantine, run.drain])(
                chance.randrange(len(run.seconds))
            )
        else:
            for _ in range(chance.randrange(12)):
                run.advance()

    def _submit(self, who: int) -> None:
        run, chance = self.run, self.chance
        vice = chance.choice([*GUILT]) if chance.random() < run.rate else b""
        chosen = chance.sample(self.arrays[who], chance.randrange(4))
        uses = {array: chance.choice([READ, READ | WRITE]) for array in chosen}
        jobs = 1 if vice else chance.choice([1, 1, 20])
        memory = chance.choice([0, 10, 10, 1000, 1000, 1000, MEMORY + 1 if run.rate else 0])
        devices, timeout = chance.choice([None, None, (0,)]), float(vice == b"hangs")
        made = run.submit(
            who,
            jobs,
            memory,
            vice,
            uses,
            devices,
            timeout=timeout,
            priority=chance.choice([0, 0, 1]),
        )
        self.sent[who] += [(job, vice, uses) for job in made]

    def check(self, client: int) -> None:
        """Each result has seen exactly the writes before it, and only the guilty fail unaided."""
        run, written = self.run, dict.fromkeys(self.arrays[client], ())
        for job, vice, uses in self.sent[client]:
            how = run.ended[client, job][1]
            if isinstance(how, int):
                assert not vice
                assert run.seen.get(job, {}) == {array: written[array] for array in uses}
                written |= {a: (*written[a], job) for a in uses if uses[a] & WRITE}
            elif not uses and how not in ("CancelledError", "OutOfMemory", "Unavailable"):
                assert how == GUILT[vice]


def soak(seed: int) -> int:
    """Gives the number of events."""
    run = Soak(random.Random(seed))
    users = Users(run)
    for number in range(200):
        users.act(number)
    run.finish()
    assert not any(user.jobs for user in run.state.users.values()), "jobs wait for ever"
    for client in users.arrays:
        users.check(client)
        run.tell(events.ClientLeft(client))
    run.finish()
    stores = [run.state.host, *run.state.workers.values()]
    assert not any(store.used or store.shared_slabs for store in stores)
    return run.events


if __name__ == "__main__":
    wanted, total = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, 0
    for seed in count():
        try:
            total += soak(seed)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
        if total >= wanted:
            break
    print(f"{total:,} events in {seed + 1:,} runs, all clean")
