import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import eventually, floats, saxpy_over, spinner


@pytest.mark.parametrize("repeat", [0, 1, 7, 1234])
def test_a_plan_runs_nothing_until_it_is_replayed(client, repeat):
    saxpy, given = saxpy_over(client, 2), floats(1, 2)
    x, y, latest = (client.zeros(2, np.float32) for _ in range(3))
    with client.plan() as plan:
        saxpy(1, given, x, 2)
        saxpy.submit(1, x, y, 2)
        saxpy(-1, x, gs.out(into=latest), 2)
    given[:] = 0
    assert not y.get().any()
    for _ in range(2):
        assert plan.run(repeat).timings.kernel >= 0
    steps = 2 * repeat
    assert_array_equal(y.get(), np.array([1, 2]) * steps * (steps + 1) // 2)
    assert_array_equal(latest.get(), [-steps, -2 * steps])


def test_each_step_has_its_own_constants_and_prints_arrive(client):
    source = """
    __constant__ int step = 1;
    __global__ void k(int* sum) { printf("%d ", *sum += step); }"""
    add, total = client.kernel(source)[1, 1], client.zeros(1, np.int32)
    with client.plan() as plan:
        add(total)
        add.options(constants={"step": 10})(total)
    assert plan.run(2).stdout == "1 11 12 22 "
    assert add.options(constants={"step": 100})(total).stdout == "122 "
    assert plan.run().stdout == "123 133 "


def test_a_long_plan_shows_progress_leaves_room_and_can_be_cancelled(client):
    spin, count = spinner(client), client.zeros(1, np.int32)
    with client.plan() as plan:
        spin(100_000, count)
        spin(100_000, count)
    job = plan.submit(500_000)
    eventually(lambda: job.repeats > 10)
    assert spin(0, [1])["count"][0] == 2
    assert not job.done()
    assert job.cancel()
    assert count.get()[0] == 2 * job.repeats < 1_000_000


def test_a_plans_bar(client, capsys):
    with client.plan() as plan:
        spinner(client)(0, client.zeros(1, np.int32))
    plan.run(30, progress=True)
    assert "30/30" in capsys.readouterr().err


def test_a_fault_in_a_plan_is_reported(client):
    y = client.zeros(1, np.float32)
    with client.plan() as plan:
        saxpy_over(client, 1)(1, None, y, 1)
    with pytest.raises(gs.KernelFault, match="plan crashed"):
        plan.run(3)
    with pytest.raises(gs.DataLost):
        y.get()


def test_what_a_plan_cannot_hold_is_refused(client):
    saxpy, y = saxpy_over(client, 1), client.zeros(1, np.float32)
    with client.plan() as plan:
        for cause, misuse in {
            "must be a resident array": lambda: saxpy(1, y, floats(0), 1),
            "outside it": y.get,
            "cannot record a map": lambda: saxpy.map([]),
            "after its `with` block": plan.run,
            "not inside another": client.plan().__enter__,
        }.items():
            with pytest.raises(gs.Error, match=cause):
                misuse()
        saxpy(1, y, y, 1)
    with pytest.raises(gs.LaunchError, match="repeat=-1"):
        plan.run(-1)
    y.free()
    with pytest.raises(gs.ArgumentError, match="freed"):
        plan.run()


def test_steps_share_an_ordinary_input_for_as_long_as_it_stays_the_same(device):
    with gs.local([device], device_memory="32 MiB") as client:
        x, y = np.ones(1 << 18, np.float32), client.zeros(1, np.float32)
        with client.plan() as plan:
            for step in range(50):
                x[0] = 1 + step // 25
                saxpy_over(client, 1)(1, x, y, 1)
        plan.run()
        assert y.get() == 75
