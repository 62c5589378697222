"""Real jobs on a real daemon, while processes are killed and kernels crash, hang and overrun.

python -m benchmarks.chaos [JOBS BLOWS [DEVICE ...]]
"""

import contextlib
import os
import random
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic, sleep

import numpy as np

import gpusched_client as gs
from benchmarks.work import SOURCE, require
from gpusched.config import has_cards


def children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
    return []


class Chaos:
    def __init__(self, client: gs.Client) -> None:
        self.client, self.counts, self.goes_on = client, Counter[str](), True
        self.average, self.increment, self.linger = (
            client.kernel(SOURCE, name) for name in ("average", "increment", "linger")
        )

    def pure_jobs(self, chance: random.Random) -> None:
        """They must all be right, whatever happens."""
        n = chance.choice([7, 1000, 30_000])
        launch, b = self.average.over(n), np.arange(n, dtype="f4")
        if is_split := chance.random() < 0.2:
            launch = launch.options(shards=3).split(**chance.choice([{}, {"out": gs.rows()}]))
        count = 3 if is_split else 100
        items = ({"a": np.full(n, value, "f4")} for value in range(count))
        results = list(launch.map(items, b=b, out=gs.out(n), n=n, progress=False))
        require([np.array_equal(r["out"], (b + value) / 2) for value, r in enumerate(results)])
        require(len(results) == count)
        self.counts["jobs"] += count

    def chain(self, chance: random.Random) -> None:
        """Each update is applied exactly once, or the array says that it is lost."""
        counts, increment = self.client.zeros(256, "i4"), self.increment[1, 256]
        jobs = [increment.submit(counts) for _ in range(chance.randint(1, 100))]
        errors = [error for job in jobs if (error := job.exception())]
        require([isinstance(error, gs.DataLost) for error in errors])
        try:
            require(counts.get() == len(jobs) - len(errors))
        except gs.DataLost:
            self.counts["arrays declared lost"] += 1
        self.counts["jobs"] += len(jobs)

    def settings(self, chance: random.Random) -> None:
        """Each array holds what it was last set to, or says that it is lost."""
        arrays = [self.client.zeros(100, "i4") for _ in range(10)]
        for value in range(rounds := chance.randint(1, 10)):
            for array in arrays:
                array.set(value)
        for array in arrays:
            try:
                require(array.get() == rounds - 1)
            except gs.DataLost:
                self.counts["arrays declared lost"] += 1
        self.counts["jobs"] += rounds * len(arrays)

    def work(self, seed: int) -> None:
        chance = random.Random(seed)
        while self.goes_on:
            chance.choice([self.pure_jobs, self.chain, self.settings])(chance)

    def strike(self, chance: random.Random) -> None:
        blow = chance.choice(["context", "context", "worker", "fault", "timeout", "overrun"])
        ready = [device.pid for device in self.client.devices() if device.state == "ready"]
        if blow in ("context", "worker"):
            victims = ready if blow == "worker" else [c for pid in ready for c in children(pid)[:1]]
            if not victims:
                return
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(victims), signal.SIGKILL)
        elif blow == "timeout":
            job = self.linger[1, 1].options(timeout=0.05).submit(10**10, gs.out(1))
            require(isinstance(job.exception(), gs.JobTimeout))
        else:
            job = self.increment[1, 256].submit(None if blow == "fault" else gs.out(200))
            require(isinstance(job.exception(), gs.KernelFault))
        self.counts[blow] += 1
        self.counts["blows"] += 1

    def run(self, jobs: int, blows: int) -> None:
        chance, self.goes_on = random.Random(blows), True
        with ThreadPoolExecutor(2) as threads:
            workers = [threads.submit(self.work, seed) for seed in range(2)]
            try:
                while not any(worker.done() for worker in workers):
                    if self.counts["jobs"] >= jobs and self.counts["blows"] >= blows:
                        break
                    done = self.counts["jobs"]
                    self.strike(chance)
                    while self.counts["jobs"] < done + 300 and not any(w.done() for w in workers):
                        sleep(0.05)
            finally:
                self.goes_on = False
        for worker in workers:
            worker.result()

    def usage(self) -> tuple[int, int, float]:
        """Once all devices are back: the processes, and the daemon's descriptors and MiB."""
        for index in range(len(self.client.devices())):
            self.increment[1, 256].options(device=index)(gs.out(256))
        sleep(1)
        workers = [device.pid for device in self.client.devices()]
        daemon = int(Path(f"/proc/{workers[0]}/stat").read_text().rpartition(")")[2].split()[1])
        pages = int(Path(f"/proc/{daemon}/statm").read_text().split()[1])
        links = [str(link.readlink()) for link in Path(f"/proc/{daemon}/fd").iterdir()]
        processes = len(workers) + sum(len(children(worker)) for worker in workers)
        return processes, sum("memfd" not in link for link in links), pages / 256


def chaos(devices: list[str], jobs: int, blows: int) -> str:
    with gs.local(devices) as client:
        started, run = monotonic(), Chaos(client)
        run.run(jobs // 4, blows // 4)
        before = run.usage()
        run.run(jobs, blows)
        after = run.usage()
    require(after[0] <= before[0] and after[1] <= before[1] + 8)
    return (
        f"In {monotonic() - started:.0f} s, none lost, doubled or wrong: {dict(run.counts)}\n"
        f"Processes, descriptors and MiB after a quarter: {before}; at the end: {after}"
    )


if __name__ == "__main__":
    jobs, blows = map(int, sys.argv[1:3] or (100_000, 200))
    print(chaos(sys.argv[3:] or ["cuda:0" if has_cards() else "cpu"] * 2, jobs, blows))
