import os
import signal

import numpy as np
import pytest

import gpusched as gs
from support import A_WHILE, children, eventually, floats, saxpy_over, spinner


def test_exactly_the_guilty_job_fails(client):
    saxpy = saxpy_over(client, 1)
    jobs = [saxpy.submit(a, floats(1), None if a == 25 else floats(1), 1) for a in range(51)]
    with pytest.raises(gs.KernelFault, match=r"saxpy crashed: .*illegal"):
        jobs.pop(25).result()
    assert [job.result()["y"][0] for job in jobs] == [a + 1 for a in range(51) if a != 25]


@pytest.mark.parametrize(
    ("statement", "cause"), [("assert(*o == 5)", r"\*o == 5"), ("__trap()", "trap")]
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
