"""What a shared daemon costs: many clients, a busy neighbour, remote arrays and detached jobs."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter, sleep
from typing import Any

import numpy as np
import zmq

import gpusched_client as gs
from benchmarks.nodes import free_port
from benchmarks.work import SOURCE, require
from gpusched.config import has_cards
from gpusched.protocol import keys
from gpusched_client.connecting import open_link
from gpusched_client.remote_link import RemoteLink

_BULK, _CHUNK = 256 << 20, 1 << 20
_SHARE_SECONDS, _FILLING_BLOCKS = 2, 4096 if has_cards() else 1
_ONES = np.ones(1024, np.float32)
_ITEM = {"a": _ONES, "b": _ONES}


def seconds(action: Callable[[], object]) -> float:
    start = perf_counter()
    action()
    return perf_counter() - start


def small(client: gs.Client) -> gs.Launch:
    return client.kernel(SOURCE, "average").over(1024)


def trips(launch: gs.Launch, count: int = 300) -> str:
    def trip() -> None:
        require(launch(_ONES, _ONES, gs.out(1024), 1024)["out"][-1] == 1)

    times = [seconds(trip) for _ in range(count + 5)][5:]
    return f"{1e3 * median(times):.2f} ms, p99 {1e3 * quantiles(times, n=100)[-1]:.2f} ms"


def sweep(launch: gs.Launch, count: int) -> None:
    results = launch.map([_ITEM] * count, out=gs.out(1024), n=1024, progress=False)
    require(sum(result["out"][-1] for result in results) == count)


def curve_alone() -> float:
    """Bytes a second between two bare sockets."""
    public, secret = zmq.curve_keypair()
    with zmq.Context() as one, zmq.Context() as other, one.socket(zmq.PULL) as pull:
        pull.curve_server, pull.curve_secretkey = True, secret
        with other.socket(zmq.PUSH) as push:
            push.curve_serverkey = public
            push.curve_publickey, push.curve_secretkey = zmq.curve_keypair()
            push.connect(f"tcp://127.0.0.1:{pull.bind_to_random_port('tcp://127.0.0.1')}")
            chunk, count = bytes(_CHUNK), _BULK // _CHUNK

            def carry() -> None:
                for _ in range(count):
                    push.send(chunk, copy=False)
                for _ in range(count):
                    pull.recv(copy=False)

            return _BULK / median(seconds(carry) for _ in range(3))


def neighbour(address: str, secret: str, is_bulk: bool, started: Any, done: Any) -> None:
    with open_link(RemoteLink(address, 5, secret)) as client:
        launch = client.kernel(SOURCE, "linger")[1, 1]
        for _ in range(0 if is_bulk else 100_000):
            launch.submit(200_000, gs.out(1))
        started.set()
        while not done.wait(0 if is_bulk else 1):
            if is_bulk:
                client.put(np.ones(_BULK, np.uint8)).get(-1)
        client.close(cancel=True)


def shares(address: str, secrets: Iterable[str], job_seconds: float) -> float:
    """How many jobs the first user finishes for each of the second's, while both have some left."""
    with ExitStack() as stack:
        clients = [stack.enter_context(open_link(RemoteLink(address, 5, key))) for key in secrets]
        launches = [client.kernel(SOURCE, "churn")[_FILLING_BLOCKS, 256] for client in clients]
        sample = min(each(100_000, gs.out(256)).timings.kernel for each in launches * 3)
        rounds, count = int(job_seconds * 100_000 / sample), int(_SHARE_SECONDS / job_seconds)
        pairs = [[each.submit(rounds, gs.out(256)) for each in launches] for _ in range(count)]

        def finished() -> Any:
            return np.sum([[job.done() for job in pair] for pair in pairs], 0)

        before = finished()
        pairs[count * 9 // 10][0].result()
        first, second = finished() - before
        for client in clients:
            client.close(cancel=True)
    return float(first / second)


def main(folder: Path) -> None:
    where = f"127.0.0.1:{free_port()}"
    keyring = keys.Keyring(folder)
    secrets = {user: keys.ensure_secret(folder / user) for user in ("near", "far", "heavy")}
    for user, secret in secrets.items():
        keyring.authorise(user, keys.public_of(secret))
    address = f"tcp://{keys.public_of(keys.read_secret(keyring.secret_path))}@{where}"
    settings = {"state_dir": str(folder), "tcp_address": where, "share_cpu_device": True}
    settings["users"] = {"heavy": {"weight": 10}}
    devices = ["cuda:0" if has_cards() else "cpu"]
    with gs.local(devices, address=f"ipc://{folder}/socket", **settings) as local:
        launch = small(local)
        print(f"Round trip, local: {trips(launch)}")
        print(f"map, one client: {20_000 / seconds(lambda: sweep(launch, 20_000)):,.0f}/s")
        crowd = [small(gs.connect(local.address)) for _ in range(200)]
        with ThreadPoolExecutor(200) as threads:
            spent = seconds(lambda: list(threads.map(lambda each: sweep(each, 200), crowd)))
        print(f"map, 200 clients in one process: {40_000 / spent:,.0f}/s")
        for each in crowd:
            each.kernel.client.close()

        kept = launch.options(detach=True)
        sweep(kept, 10)
        print(f"Detached sweep, fetched: {10_000 / seconds(lambda: sweep(kept, 10_000)):,.0f}/s")
        spent = seconds(lambda: [kept.submit(_ONES, _ONES, gs.out(1024), 1024) for _ in range(500)])
        print(f"Detached submit, one at a time: {500 / spent:,.0f}/s")

        with open_link(RemoteLink(address, 5, secrets["near"])) as remote:
            print(f"Round trip, remote: {trips(afar := small(remote))}")
            print(f"map, remote: {10_000 / seconds(lambda: sweep(afar, 10_000)):,.0f}/s")
            resident, bare = remote.put(array := np.ones(_BULK, np.uint8)), curve_alone()
            for title, action in (
                ("put", lambda: remote.put(array).get(-1)),
                ("get", resident.get),
            ):
                rate = _BULK / median(seconds(action) for _ in range(3))
                print(f"Remote {title}: {rate / 1e9:.2f} GB/s, {rate / bare:.0%} of CURVE alone")
            spawning = multiprocessing.get_context("spawn")
            for title, is_bulk in (("a bulk transfer", True), ("100,000 queued jobs", False)):
                started, done = spawning.Event(), spawning.Event()
                orders = address, secrets["far"], is_bulk, started, done
                (other := spawning.Process(target=neighbour, args=orders)).start()
                require(started.wait(120))
                sleep(1)
                print(f"Beside another user's {title.removeprefix('a ')}:")
                print(f"  local {trips(launch, 200)}; remote {trips(afar, 200)}")
                done.set()
                other.join()
        for each in (0.0005, 0.002, 0.02):
            ratio = shares(address, (secrets["heavy"], secrets["near"]), each)
            print(f"Weights of 10:1, jobs of {1e3 * each:g} ms: {ratio:.1f}:1")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
