"""Where shards and their bytes go."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import ROOT, SAXPY, children, eventually, split_kernel

BY_ROWS = {"in": gs.rows(halo=1), "out": gs.rows()}


def smoothed(x, steps):
    for _ in range(steps):
        x = np.convolve(x, np.ones(3, x.dtype), "same")
    return x


@pytest.mark.parametrize("peer_copies", [True, False])
def test_a_stencil_exchanges_only_its_halos_and_runs_in_a_plan(device, peer_copies):
    n, x = 300_000, np.random.default_rng(0).integers(0, 9, 300_000, np.int32)
    with gs.local([device] * 3, spare_context=False, peer_copies=peer_copies) as client:
        step = split_kernel(client, "window_sum").over(n).options(shards=3).split(**BY_ROWS)
        a, b = client.put(x), client.zeros(n, np.int32)
        moved = [step(*pair, n, 1).moved for pair in [(a, b), (b, a)] * 2]
        halos = 4 * 4 * (1 if peer_copies else 2)  # four rows of one int, there and perhaps back
        assert moved[0] > n
        assert moved[1:] == [halos] * 3
        with client.plan() as plan:
            step(a, b, n, 1)
            step(b, a, n, 1)
        result = plan.run(5)
        assert (result.moved, result.devices) == (10 * halos, [0, 1, 2])
        expected = smoothed(x, 14)
        assert_array_equal(a.get(), expected)
        assert_array_equal(a.get(slice(99_000, 201_000)), expected[99_000:201_000])

        expected[99_000:201_000] = 5
        a.set(5, slice(99_000, 201_000))
        step(a, b, n, 1)
        split_kernel(client, "window_sum").over(n)(b, a, n, 1)
        assert_array_equal(a.get(), smoothed(expected, 2))


def test_n_body_gathers_only_positions(trio):
    n, source = 600, ROOT / "examples/nbody.cu"
    start = np.random.default_rng(1).random((n, 4), np.float32)

    def run(prepare):
        kick, drift = (trio.kernel(source, name).over(n, block=50) for name in ("kick", "drift"))
        kick, drift = prepare(kick, "velocities"), prepare(drift, "positions", "velocities")
        positions, velocities = trio.put(start), trio.zeros((n, 3), np.float32)
        with trio.plan() as plan:
            kick(positions, velocities, 1e-3, n)
            drift(positions, velocities, 1e-3, n)
        plan.run(2)
        return plan.run(10).moved, positions.get()

    moved, split = run(
        lambda k, *names: k.options(shards=3).split(**dict.fromkeys(names, gs.rows()))
    )
    assert moved == 10 * 2 * start.nbytes  # each of three devices lacks two thirds
    assert_array_equal(split, run(lambda launch, *_: launch)[1])


def test_arrays_by_rows_may_be_larger_than_all_the_devices_together(device):
    n = 6_000_001
    x = np.random.default_rng(0).integers(0, 9, n, np.int32)
    with gs.local([device] * 2, spare_context=False, device_memory="8 MiB") as client:
        whole = split_kernel(client, "window_sum").over(n)
        step = whole.split(**BY_ROWS)
        assert_array_equal(step(x, gs.out(n), n, 1)["out"], smoothed(x, 1))
        a, b = client.put(x), client.zeros(n, np.int32)
        for pair in [(a, b), (b, a), (a, b)]:
            step(*pair, n, 1)
        assert_array_equal(b.get(), smoothed(x, 3))
        for launch in (whole, whole.split()):
            with pytest.raises(gs.OutOfMemory, match="split it by"):
                launch(a, b, n, 1)


def test_a_small_job_ends_up_on_one_device_and_a_long_one_does_not(trio):
    saxpy, x = trio.kernel(SAXPY).over(1000, block=32).split(), np.ones(1000, "f4")
    results = [saxpy(a, x, gs.out(1000), 1000) for a in range(12)]
    assert len(results[0].devices) > 1
    assert [(len(r.devices), r.shards, r["y"][-1]) for r in results[-1:]] == [(1, [], 11)]
    count = split_kernel(trio, "slow_count")[6, 1].split(counts=gs.rows())
    result = count(gs.out(6), 100)
    assert result["counts"].tolist() == [1] * 6
    assert len(result.devices) > 1
    assert all(shard.kernel > 0.05 for shard in result.shards)


def test_a_plan_of_small_split_steps_is_replayed_whole(trio):
    saxpy, y = trio.kernel(SAXPY).over(100, block=32).split(y=gs.rows()), trio.zeros(100, "f4")
    with trio.plan() as plan:
        saxpy(1, np.ones(100, "f4"), y, 100)
    assert len(plan.run(50_000).devices) == 1
    assert (y.get() == 50_000).all()


def test_cancel_covers_all_shards_and_a_plan_stops_between_repeats(trio):
    count = split_kernel(trio, "slow_count")[60, 1].options(shards=60).split(counts=gs.rows())
    job = count.submit(gs.out(60), 200)
    trio.devices()
    assert job.cancel()
    counts = trio.zeros(60, np.int32)
    with trio.plan() as plan:
        count(counts, 0)
    job = plan.submit(1_000_000)
    eventually(lambda: job.repeats > 2)
    assert job.cancel()
    assert (counts.get() == job.repeats).all()


@pytest.mark.parametrize("access", [{}, {"counts": gs.rows()}])
@pytest.mark.parametrize("victim", ["worker", "context"])
def test_shards_of_a_killed_process_finish_elsewhere(device, access, victim):
    with gs.local([device] * 2, spare_context=False) as client:
        count = split_kernel(client, "slow_count")[8, 1].options(shards=8).split(**access)
        count(gs.out(8), 0)
        job, worker = count.submit(np.arange(8, dtype="i4"), 150), client.devices()[1].pid
        os.kill(worker if victim == "worker" else children(worker)[0], signal.SIGKILL)
        assert job.result()["counts"].tolist() == list(range(1, 9))
