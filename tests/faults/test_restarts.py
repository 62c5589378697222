"""A daemon that stops, and comes back."""

import numpy as np
import pytest

import gpusched as gs
from support import A_WHILE, floats, saxpy_over, spinner


def test_unfinished_jobs_are_sent_again_and_none_is_applied_twice(service):
    with gs.connect(service.address) as client:
        spin, n = spinner(client), 300_000
        saxpy, x = saxpy_over(client, n), np.ones(n, "f4")
        shared, resident = client.empty(1, np.int32), client.put([7], np.int32)
        first = spin.submit(2 * A_WHILE, [1])
        in_place = [spin.submit(2 * A_WHILE, array) for array in (shared, resident)]
        jobs = [saxpy.submit(a, x, gs.out(n), n) for a in range(20)]
        results = saxpy.map([{"a": a} for a in range(200)], x=x, y=gs.out(n), n=n)
        client.devices()
        service.restart()
        assert [r["y"][-1] for r in results] == list(range(200))
        assert [job.result()["y"][-1] for job in jobs] == list(range(20))
        assert first.result()["count"][0] == 2
        assert [type(job.exception()) for job in in_place] == [gs.DataLost] * 2


def test_an_idle_client_keeps_its_kernels_plans_and_pinned_arrays(service):
    with gs.connect(service.address) as client:
        saxpy, x, y = saxpy_over(client, 1), client.empty(1, "f4"), client.put(floats(1))
        x[0], ones = 3, client.put(floats(1))
        with client.plan() as plan:
            saxpy(1, ones, y, 1)
        service.restart()
        fresh = client.put(floats(10))
        saxpy(1, x, fresh, 1)
        assert fresh.get()[0] == 13
        with pytest.raises(gs.DataLost, match="restarted"):
            y.get()
        service.restart()
        assert saxpy(1, floats(1), x, 1)["y"][0] == 4
        service.restart()
        assert saxpy(2, np.ones(1_000_000, "f4"), gs.out(1), 1)["y"][0] == 2
        y.set(5)
        ones.set(1)
        plan.run(3)
        assert y.get()[0] == 8


def test_jobs_fail_when_it_does_not_come_back(service):
    with gs.connect(service.address, reconnect_seconds=0.5) as client:
        job = spinner(client).submit(4 * A_WHILE, [1])
        service.kill()
        with pytest.raises(gs.Unavailable, match="stopped"):
            job.result()
