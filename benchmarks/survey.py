"""Times each of cases.py through each way of running it, beside CuPy and a warm Ray actor.

It needs a card, and the right to make network namespaces.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from itertools import chain, cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import gpusched_client as gs
from benchmarks.cases import CASES, Job
from benchmarks.nodes import Cluster
from benchmarks.systems import service
from benchmarks.work import Array, require
from gpusched.config import Config, has_cards
from gpusched.protocol import keys

Way = Callable[[Iterable[Job]], Array]  # it runs them all, and gives the last one's output
_SECONDS, _THREADS, _WINDOW, _WINDOW_BYTES, _HUGE = 0.05, 8, 256, 256 << 20, 1 << 30
_SYSTEMS = ("private", "shared", "TCP", "on Ray", "CuPy", "Ray", "Ray Client")
_WAYS = ("call", "split", "submit", "map", "plan", "threads")
_WITH_ONE_LAUNCH = ("map", "split", "plan")
_WITH_HUGE = ("private", "CuPy", "Ray")
_DEVICE = "cuda:0" if has_cards() else "cpu"


def in_turn(call: Callable[[Job], Array]) -> Way:
    return lambda jobs: deque(map(call, jobs), 1)[0]


def at_once(start: Callable[[Job], Any], finish: Callable[[Any], Array]) -> Way:
    def run(jobs: Iterable[Job]) -> Array:
        window = deque[Any]()
        for job in jobs:
            window.append(start(job))
            if len(window) > min(_WINDOW, max(_WINDOW_BYTES // (4 * job.n), 2)):
                finish(window.popleft())
        return deque(map(finish, window), 1)[0]

    return run


def on_threads(call: Callable[[Job], Array]) -> Way:
    threads = ThreadPoolExecutor(_THREADS)

    def run(jobs: Iterable[Job]) -> Array:
        listed = list(jobs)[::-1]
        shares = filter(None, (listed[start::_THREADS][::-1] for start in range(_THREADS)))
        last, *_ = threads.map(in_turn(call), shares)
        return last

    return run


def _as_plan(client: gs.Client, kernel: gs.Kernel, job: Job) -> Callable[[], Array]:
    """Each run sends the inputs again, as the other ways do."""
    arrays = {name: each for name, each in job.arguments.items() if isinstance(each, np.ndarray)}
    held, out = {name: client.put(each) for name, each in arrays.items()}, client.zeros(job.n, "f4")
    with client.plan() as plan:
        kernel.over(job.n)(**job.arguments | held, out=out, n=job.n)

    def run() -> Array:
        for name, array in arrays.items():
            held[name].set(array)
        plan.submit()
        return out.get()

    return run


def ours(client: gs.Client) -> dict[str, Way]:
    kernel, recorded = cache(client.kernel), list[Any]()
    splitter = cache(
        lambda source, n, names: kernel(source).over(n).split(**dict.fromkeys(names, gs.rows()))
    )

    def call(job: Job) -> Array:
        return kernel(job.source).over(job.n)(*job.arguments.values(), gs.out(job.n), job.n)["out"]

    def submit(job: Job) -> gs.Job:
        return kernel(job.source).over(job.n).submit(*job.arguments.values(), gs.out(job.n), job.n)

    def split(job: Job) -> Array:
        flat = [name for name, value in job.arguments.items() if np.ndim(value) == 1]
        launch = splitter(job.source, job.n, (*flat, "out"))
        return launch(*job.arguments.values(), gs.out(job.n), job.n)["out"]

    def mapped(jobs: Iterable[Job]) -> Array:
        first, rest = next(jobs := iter(jobs)), (job.arguments for job in jobs)
        launch, items = kernel(first.source).over(first.n), chain([first.arguments], rest)
        return deque(launch.map(items, out=gs.out(first.n), n=first.n, progress=False), 1)[0]["out"]

    def planned(job: Job) -> Array:
        if not recorded or recorded[0] is not job:
            recorded[:] = job, _as_plan(client, kernel(job.source), job)
        return recorded[1]()  # type: ignore[no-any-return]

    many = at_once(submit, lambda job: job.result()["out"])
    return {
        "call": in_turn(call),
        "split": in_turn(split),
        "submit": many,
        "map": mapped,
        "plan": in_turn(planned),
        "threads": on_threads(call),
    }


@cache
def _raw_kernel(source: str) -> Any:
    import cupy

    return cupy.RawKernel(source, "k")


def with_cupy(source: str, arguments: list[Any], n: int) -> Array:
    import cupy

    def on_card(array: Array) -> Any:
        if array.dtype.fields:
            return cupy.asarray(array.view(np.uint8))
        return cupy.asarray(array.astype(np.float32, order="C", copy=False))

    given = [on_card(each) if isinstance(each, np.ndarray) else each for each in arguments]
    out = cupy.empty(n, np.float32)
    _raw_kernel(source)((-(-n // 256),), (256,), (*given, out, np.uint64(n)))
    return out.get()


class Actor:
    def run(self, *request: Any) -> Array:
        return with_cupy(*request)


def _request(job: Job) -> tuple[Any, ...]:
    return job.source, list(job.arguments.values()), job.n


def _serve_ray_clients(stack: ExitStack) -> str:
    """Ray's way in from a machine outside the cluster, and so the peer of TCP."""
    options = "--mode=legacy", "--host=127.0.0.1", f"--address={os.environ['RAY_ADDRESS']}"
    server = subprocess.Popen([sys.executable, "-m", "ray.util.client.server", *options])
    stack.callback(server.kill)
    return "ray://127.0.0.1:10001"


def _ways(system: str, stack: ExitStack) -> dict[str, Way]:
    if system == "CuPy":
        return {"call": in_turn(lambda job: with_cupy(*_request(job)))}
    if system.startswith("Ray"):
        import ray

        address = _serve_ray_clients(stack) if system == "Ray Client" else os.environ["RAY_ADDRESS"]
        stack.callback(ray.shutdown)
        ray.init(address, logging_level="ERROR")
        actor = ray.remote(num_gpus=1)(import_module("benchmarks.survey").Actor).remote()

        def start(job: Job) -> Any:
            return actor.run.remote(*_request(job))

        return {"call": in_turn(lambda job: ray.get(start(job))), "submit": at_once(start, ray.get)}
    if system == "private":
        return ours(stack.enter_context(gs.local([_DEVICE])))
    if system == "on Ray":
        client = gs.local(ray=os.environ["RAY_ADDRESS"])
    else:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        keyring, key = keys.Keyring(folder), folder / "key"
        keyring.authorise("root", keys.public_of(keys.ensure_secret(key)))
        settings = f'state_dir = "{folder}"\ncache_dir = "{Config().cache_folder}"\n'
        settings += 'tcp_address = "127.0.0.1:7411"'
        stack.callback((shared := service.System([_DEVICE], settings)).close)
        remote = f"tcp://{keys.public_of(keys.read_secret(keyring.secret_path))}@127.0.0.1:7411"
        client = gs.connect(remote, key=key) if system == "TCP" else shared.client
    return ours(stack.enter_context(client))


def _seconds(way: Way, jobs: list[Job], least: int) -> float:
    """A job, in the better of two equal rounds, since a longer one first has to find memory."""

    def timed(count: int) -> float:
        start = perf_counter()
        way(islice(cycle(jobs), count))
        return perf_counter() - start

    require(np.array_equal(way(jobs), jobs[-1].expected()))
    count, tries = max(len(jobs), least), 2 if jobs[0].n < _HUGE else 1
    while (elapsed := min(timed(count) for _ in range(tries))) < _SECONDS:
        count *= 3
    return elapsed / count


def measure(system: str, titles: list[str], names: list[str]) -> None:
    with ExitStack() as stack:
        ways = _ways(system, stack)
        for title in titles:
            jobs = CASES[title]()
            for name, way in ways.items():
                is_unlike = len(jobs) > 1 and name in _WITH_ONE_LAUNCH
                is_huge = jobs[0].n >= _HUGE and (
                    name not in ("call", "split") or system not in _WITH_HUGE
                )
                if name in names and not (is_unlike or is_huge):
                    seconds = _seconds(way, jobs, 10 * _THREADS if name == "threads" else 1)
                    print(json.dumps([title, f"{system}: {name}", seconds]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=_SYSTEMS, default=_SYSTEMS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ways", nargs="+", choices=_WAYS, default=list(_WAYS))
    arguments, figures = parser.parse_args(), dict[tuple[str, str], float]()
    with Cluster(
        store_bytes=24 << 30 if has_cards() else 1 << 30, cpus=1, gpus=int(has_cards())
    ) as cluster:
        for system in arguments.systems:
            code = (
                f"import benchmarks.survey as s; s.measure{system, arguments.cases, arguments.ways}"
            )
            words = [
                *cluster.prefix(),
                f"RAY_ADDRESS={cluster.address}",
                sys.executable,
                "-c",
                code,
            ]
            with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child:
                for line in child.stdout or ():
                    if line.startswith('["'):
                        title, column, seconds = json.loads(line)
                        figures[title, column] = seconds
                        print(f"{title}, {column}: {1e6 * seconds:,.0f} µs", file=sys.stderr)
    columns = list(dict.fromkeys(column for _, column in figures))
    print(f"| µs a job | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for title in arguments.cases:
        cells = (
            f"{1e6 * figures[title, c]:,.0f}" if (title, c) in figures else "" for c in columns
        )
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
