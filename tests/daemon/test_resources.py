import gc
import os
from pathlib import Path

import numpy as np
import pytest

import gpusched as gs
from support import A_WHILE, SAXPY, children, eventually, floats, parent_of, saxpy_over, spinner

MIB_OF_FLOATS = 1 << 18


def test_jobs_spread_over_the_workers(device):
    with gs.local([device, device]) as client:
        assert len({each.pid for each in client.devices()}) == 2
        results = list(spinner(client).map([{"ticks": A_WHILE // 25}] * 24, count=gs.out(1)))
    assert [r["count"][0] for r in results] == [1] * 24
    assert min(sum(r.devices == [index] for r in results) for index in (0, 1)) >= 4


def test_the_ledger_admits_waits_or_refuses(device):
    with gs.local([device], device_memory="100 MiB") as client:
        saxpy = saxpy_over(client, 1)
        jobs = [
            saxpy.submit(m, floats(1), gs.out(m * MIB_OF_FLOATS), 1) for m in (50, 80, 60, 60, 101)
        ]
        with pytest.raises(gs.OutOfMemory, match=r"needs 105,906,\d+ bytes.*has 104,857,600"):
            jobs.pop().result()
        assert [job.result()["y"][0] for job in jobs] == [50, 80, 60, 60]


def test_tight_limits_slow_a_client_down_and_lose_nothing(device):
    settings = {"max_queued_jobs": 10, "max_queued_memory": "2 MiB", "pinned_memory": "4 MiB"}
    with gs.local([device], **settings) as client:
        jobs = []
        for a, n in enumerate([MIB_OF_FLOATS] * 30 + [1] * 300 + [40 * MIB_OF_FLOATS]):
            jobs.append(saxpy_over(client, n).submit(a, np.ones(n, "f4"), gs.out(n), n))
            assert sum(not job.done() for job in jobs) <= 20
    assert all((job.result()["y"] == a).all() for a, job in enumerate(jobs))


def test_a_long_run_leaves_memory_descriptors_and_modules_flat(device):
    with gs.local([device], spare_context=False) as client:
        worker = client.devices()[0].pid
        pids = [os.getpid(), parent_of(worker), *children(worker)]

        def work():
            for n in (10, 100_000, 1_000_000):
                launch, x = client.kernel(SAXPY).over(n), np.ones(n, "f4")
                assert len([0 for _ in launch.map([{"a": 1}] * 8, x=x, y=gs.out(n), n=n)]) == 8
                launch.submit(1, x, x.copy(), n).result()
            gc.collect()

        def usage():
            mappings = sum(Path(f"/proc/{pid}/maps").read_text().count("memfd:") for pid in pids)
            return mappings + sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)

        for _ in range(5):
            work()
        before = usage()
        for _ in range(30):
            work()
        eventually(lambda: usage() <= before + 12)


def test_a_damaged_cache_only_costs_a_compile(device, tmp_path):
    for _ in range(2):
        with gs.local([device], cache_dir=tmp_path) as client:
            assert saxpy_over(client, 1)(2, floats(1), gs.out(1), 1)["y"][0] == 2
        (entry,) = tmp_path.iterdir()
        whole = entry.read_bytes()
        assert len(whole) > 1000
        entry.write_bytes(whole[:500])
