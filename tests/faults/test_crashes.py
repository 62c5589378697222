import os
import signal

import numpy as np
import pytest

import gpusched as gs
from benchmarks.chaos import chaos
from support import A_WHILE, children, eventually, floats, is_running, saxpy_over, spinner


def test_exactly_the_guilty_job_fails(client):
    saxpy = saxpy_over(client, 1)
    jobs = [saxpy.submit(a, floats(1), None if a == 25 else floats(1), 1) for a in range(51)]
    with pytest.raises(gs.KernelFault, match=r"saxpy crashed: .*illegal"):
        jobs.pop(25).result()
    assert [job.result()["y"][0] for job in jobs] == [a + 1 for a in range(51) if a != 25]


@pytest.mark.parametrize(
    ("statement", "cause"), [("assert(*o == 5)", r"source\.cu:1.*\*o == 5"), ("__trap()", "trap")]
)
def test_asserts_and_traps(client, statement, cause):
    with pytest.raises(gs.KernelFault, match=cause):
        client.kernel(f"__global__ void k(int* o) {{ {statement}; }}")[1, 1](gs.out(1))
    assert saxpy_over(client, 1)(2, floats(1), gs.out(1), 1)["y"][0] == 2


def test_a_killed_contexts_jobs_run_again_and_apply_no_update_twice(device):
    with gs.local([device], spare_context=False) as client:
        spin, shared, resident = spinner(client), client.empty(1, np.int32), client.put([7], "i4")
        spin(0, gs.out(into=shared))
        worker = client.devices()[0].pid
        assert resident.get()[0] == 7
        jobs = spin.submit(2 * A_WHILE, [1]), spin.submit(2 * A_WHILE, shared)
        client.devices()  # the daemon has now seen both jobs
        (context,) = children(worker)
        os.kill(context, signal.SIGKILL)
        assert [job.result()["count"][0] for job in jobs] == [2, 2]
        assert resident.get()[0] == 7


def test_a_killed_worker_is_replaced_and_its_job_runs_again(device):
    with gs.local([device]) as client:
        job, worker = spinner(client).submit(2 * A_WHILE, [1]), client.devices()[0].pid
        os.kill(worker, signal.SIGKILL)
        assert job.result()["count"][0] == 2
        eventually(lambda: client.devices()[0].pid != worker)


@pytest.mark.parametrize("victim", ["worker", "context"])
def test_a_frozen_process_is_replaced_and_a_long_kernel_is_not(alone, victim):
    spin, resident, worker = spinner(alone), alone.put([7], "i4"), alone.devices()[0].pid
    assert resident.get()[0] == 7
    (context,) = children(worker)
    if victim == "context":
        spin(8 * A_WHILE, [1])
        assert children(worker) == [context]
    os.kill(worker if victim == "worker" else context, signal.SIGSTOP)
    if victim == "worker":
        eventually(lambda: alone.devices()[0].pid != worker)
    assert spin(0, [1])["count"][0] == 2
    assert not is_running(context)
    assert resident.get()[0] == 7


def test_a_worker_that_dies_as_it_restarts_is_tried_again(alone):
    for _ in range(2):
        worker = alone.devices()[0].pid
        os.kill(worker, signal.SIGKILL)
        eventually(lambda worker=worker: alone.devices()[0].pid != worker)
    assert spinner(alone)(0, [1])["count"][0] == 2
    assert alone.devices()[0].state == "ready"


def test_a_short_chaos_run(device):
    assert "none lost" in chaos([device, device], jobs=3000, blows=8)
