import asyncio
import concurrent.futures
import contextlib
import gc
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import (
    A_WHILE,
    INDEX,
    SAXPY,
    TOO_LONG,
    eventually,
    floats,
    program,
    saxpy_over,
    spinner,
)


def test_like_calls_each_see_their_own_values_and_keep_their_results(client):
    saxpy, results = saxpy_over(client, 300), []
    for k in range(200):
        results.append(saxpy(k % 3, np.full(300, k, "f4"), gs.out(300), 300))
        if k % 50 == 49:
            with pytest.raises(gs.KernelFault, match="past the end"):
                saxpy_over(client, 301)(1, np.ones(301, "f4"), gs.out(300), 301)
    assert [set(result["y"]) for result in results] == [{k % 3 * k} for k in range(200)]


@pytest.mark.parametrize("n", [32_767, 32_769, 65_537, 300_007, 349_000, 350_000])
def test_odd_sizes_around_where_the_way_of_copying_changes(client, n):
    add = client.kernel(f"""
    __global__ void k(const char* x, char* y, char* z, int n) {{
        {INDEX} if (i < n) z[i] += (y[i] += x[i]);
    }}""").over(n)
    for x, y in np.random.default_rng(n).integers(0, 60, (4, 2, n), "i1"):
        expected = x + y
        assert_array_equal(add(x, y, gs.out(n), n)["z"], expected)
        assert_array_equal(y, expected)


def test_middling_arrays_of_every_form_arrive_together(client):
    n, names = 100_003, [f"a{index}" for index in range(12)]
    total = client.kernel(f"""
    __global__ void k({"".join(f"const int* {name}, " for name in names)} int* y, int n) {{
        {INDEX} if (i < n) y[i] = {" + ".join(f"{name}[i]" for name in names)};
    }}""")
    ramp = np.arange(40 * n, dtype="i4")
    arrays = [ramp[:n] * k for k in range(8)]
    arrays += [ramp[::40], ramp[:n].astype(">i4"), ramp, np.broadcast_to(np.int32(5), n)]
    assert_array_equal(total.over(n)(*arrays, gs.out(n), n)["y"], sum(a[:n] for a in arrays))


def test_a_call_writes_into_the_array_passed(client):
    y = np.zeros(3, np.float32)
    result = saxpy_over(client, 3)(2.0, floats(1, 2, 3), y, 3)
    assert_array_equal(y, [2, 4, 6])
    assert result["y"] is result[2] is y
    assert result.devices[0] in range(len(client.devices()))
    with pytest.raises(KeyError, match="outputs are: y"):
        result["x"]


@pytest.mark.parametrize("n", [1, 255, 16_385, 300_001, 9_000_001])
def test_submit_takes_arrays_as_they_are_and_never_changes_them(client, n):
    x, y = np.arange(n, dtype=np.float32), np.ones(n, np.float32)
    job = saxpy_over(client, n).submit(1, x, n=n, y=y)
    x[:] = -1
    assert_array_equal(job.result()["y"], np.arange(1, n + 1))
    assert (y == 1).all()


def test_timings_add_up_and_follow_the_kernel(client):
    spin = spinner(client)
    short, long = (spin(ticks, gs.out(1)).timings for ticks in (0, A_WHILE // 5))
    assert short.kernel < long.kernel
    assert long.kernel > 0.02
    assert long.batch == 1
    assert 0 < long.queued + long.upload + long.kernel + long.download <= long.total * 1.01


def test_jobs_that_travel_together_keep_their_own_kernel_times(client):
    spin = spinner(client)
    items = [{"ticks": 0}] * 400 + [{"ticks": A_WHILE // 10}] + [{"ticks": 0}] * 10
    results = list(spin.map(items, count=gs.out(1)))
    assert results[400].timings.kernel > 0.01


def test_outputs_start_as_zeros_in_reused_memory(client):
    for n in (100, 1_000_000):
        saxpy, ones = saxpy_over(client, n), np.ones(n, np.float32)
        for _ in range(3):
            assert_array_equal(saxpy(1, ones, gs.out(n), n)["y"], ones)


def test_held_results_are_not_overwritten_by_later_jobs(client):
    n = 100_000
    saxpy, ones = saxpy_over(client, n), np.ones(n, np.float32)
    held = [saxpy(a, ones, gs.out(n), n)["y"][::2] for a in range(30)]
    assert [set(y) for y in held] == [{a} for a in range(30)]


def test_thousands_of_jobs_of_mixed_sizes_each_get_their_own_result(client):
    random, kernel = np.random.default_rng(7), client.kernel(SAXPY)
    sizes = random.choice([1, 64, 65, 1000, 1024, 20_000], 3000, p=[0.1, 0.1, 0.1, 0.3, 0.39, 0.01])
    launch = kernel.over(20_000)
    jobs = [
        launch.submit(i, np.full(n, 2, "f4"), np.ones(n, "f4") if i % 3 else gs.out(n), n)
        for i, n in enumerate(sizes)
    ]
    for i, (job, n) in enumerate(zip(jobs, sizes, strict=True)):
        assert_array_equal(job.result()["y"], np.full(n, 2 * i + bool(i % 3)))


def test_threads_share_a_client(client):
    saxpy = saxpy_over(client, 1)

    def work(a):
        one = floats(1)
        called = [saxpy(a, one, gs.out(1), 1)["y"][0] for _ in range(50)]
        jobs = [saxpy.submit(a, one, gs.out(1), 1) for _ in range(50)]
        mapped = [r["y"][0] for r in saxpy.map([{"a": a}] * 50, x=one, y=gs.out(1), n=1)]
        return {*called, *mapped, *(job.result()["y"][0] for job in jobs)}

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [{a} for a in range(8)]


def test_jobs_are_futures_that_finish_unattended(client):
    jobs = [saxpy_over(client, 1).submit(a, floats(1), gs.out(1), 1) for a in range(20)]
    done, _ = concurrent.futures.wait(jobs, timeout=60)
    assert sorted(job.result()["y"][0] for job in done) == list(range(20))


def test_a_callback_can_run_another_job(client):
    saxpy, seen, called = saxpy_over(client, 1), [], threading.Event()

    def follow_up(_):
        seen.append(saxpy.submit(5, floats(1), gs.out(1), 1).result()["y"][0])
        called.set()

    spinner(client).submit(A_WHILE // 10, gs.out(1)).add_done_callback(follow_up)
    assert called.wait(60)
    assert seen == [5]


def test_a_callback_may_need_a_lock_that_a_caller_holds(client):
    spin, lock, got_it = spinner(client), threading.Lock(), []
    with lock:
        job = spin.submit(2 * A_WHILE, gs.out(1))
        job.add_done_callback(lambda _: got_it.append(lock.acquire(timeout=20)))
        job.result()
        spin(0, gs.out(1))
    eventually(lambda: got_it)
    assert got_it == [True]


def test_a_callback_is_not_recorded_in_the_plan_of_a_thread_that_waits(client):
    spin, own, planned = spinner(client), client.zeros(1, "i4"), client.zeros(1, "i4")
    job, follow_ups = spin.submit(A_WHILE // 5, own), []
    job.add_done_callback(lambda _: follow_ups.append(spin.submit(0, own)))
    with client.plan() as plan:
        job.result()
        spin(0, planned)
    plan.run(10)
    eventually(lambda: follow_ups)
    assert (own.get(), planned.get()) == (2, 10)


def test_closing_waits_for_callbacks_and_their_jobs_even_after_one_has_exited(device):
    def count_down(left):
        time.sleep(0.01)
        seen.append(left)
        if left:
            spin.submit(A_WHILE // 50, gs.out(1)).add_done_callback(lambda _: count_down(left - 1))

    with gs.local([device]) as client:
        spin, seen = spinner(client), []
        spin.submit(A_WHILE // 5, gs.out(1)).add_done_callback(sys.exit)
        count_down(20)
    assert seen == list(range(20, -1, -1))


def test_callbacks_run_even_where_no_thread_can_be_started(client):
    job, seen = spinner(client).submit(A_WHILE, gs.out(1)), []
    job.add_done_callback(seen.append)
    usual = threading.stack_size(1 << 60)
    try:
        job.result()
        eventually(lambda: seen)
    finally:
        threading.stack_size(usual)


def test_a_failure_frees_its_arrays_without_the_cycle_collector(client):
    launch = client.kernel("__global__ void k(const int* x, int* y) { y[1] = *x; }")[1, 1]
    ways = (
        lambda x: launch(x, gs.out(1)),
        lambda x: launch.submit(x, gs.out(1)).result(),
        lambda x: list(launch.map([{"x": x}] * 3, y=gs.out(1))),
        lambda x: list(launch.map([{"y": "text"}] * 3, x=x)),
        lambda x: list(launch.map(({"y": gs.out(2 // n)} for n in (1, 0)), x=x)),
    )
    gc.disable()
    try:
        for way in ways:
            alive = weakref.ref(held := client.zeros(1, "i4"))
            with contextlib.suppress(gs.Error, ZeroDivisionError):
                way(held)
            del held
            eventually(lambda alive=alive: client.devices() and alive() is None, seconds=5)
    finally:
        gc.enable()


def test_a_private_daemon_lists_explains_and_cancels_its_jobs(device):
    with gs.local([device]) as client:
        job = spinner(client).options(name="long").submit(TOO_LONG, gs.out(1))
        assert [each.name for each in client.jobs()] == [client.why("long").job.name] == ["long"]
        assert client.cancel("long") == 1
        eventually(job.cancelled)
        with pytest.raises(gs.Denied, match="state_dir"):
            spinner(client).options(detach=True).submit(0, gs.out(1))


def test_awaiting_and_calling_inside_an_event_loop(client):
    saxpy = saxpy_over(client, 1)

    async def main():
        awaited = await asyncio.gather(*(saxpy.submit(a, floats(1), gs.out(1), 1) for a in (1, 2)))
        return [result["y"][0] for result in (*awaited, saxpy(3, floats(1), gs.out(1), 1))]

    assert asyncio.run(main()) == [1, 2, 3]


def test_asyncio_waits_for_jobs(client):
    async def main():
        job = spinner(client).submit(A_WHILE, gs.out(1))
        assert await asyncio.wait([job], timeout=0.001) == (set(), {job})
        assert await asyncio.wait([job]) == ({job}, set())

    asyncio.run(main())


def test_a_timeout_leaves_the_job_running_and_a_queued_job_can_be_cancelled(client):
    spin, count = spinner(client), client.empty(1, np.int32)
    count[:] = 0
    first, second = spin.submit(A_WHILE, count), spin.submit(0, count)
    with pytest.raises(TimeoutError):
        first.result(timeout=0.001)
    assert second.cancel()
    assert second in concurrent.futures.wait([second], timeout=10).done
    with pytest.raises(concurrent.futures.CancelledError):
        second.result()
    assert first.result()["count"][0] == 1
    assert not first.cancel()


def test_a_failure_that_nobody_reads_is_logged(client, caplog):
    saxpy = saxpy_over(client, 1)
    read, unread = (saxpy.options(name=name).submit(1, None, None, 1) for name in ("read", "lost"))
    concurrent.futures.wait([read, unread])
    assert isinstance(read.exception(), gs.KernelFault)
    del read, unread
    saxpy(1, floats(1), gs.out(1), 1)
    gc.collect()
    assert "saxpy (lost)" in caplog.text
    assert "saxpy (read)" not in caplog.text


def test_an_array_of_over_4_gib(client):
    n = 2**32 + 5
    if client.devices()[0].memory < 2.5 * n:
        pytest.skip("needs 20 GiB of memory")
    ends = client.kernel(f"__global__ void k(char* o, size_t n) {{ {INDEX} o[i * (n - 1)] = 7; }}")
    written = ends[1, 2](gs.out(n), n)["o"]
    assert (written[0], written[2**31 + 4], written[-2], written[-1]) == (7, 0, 0, 7)


def test_threads_with_large_arrays_share_one_core(client):
    code = """
from concurrent.futures import ThreadPoolExecutor
with gs.connect(sys.argv[1]) as client, ThreadPoolExecutor(3) as threads:
    n = 6_000_000
    x, launch = np.ones(n, "f4"), saxpy_over(client, n)
    print(*threads.map(lambda a: int(launch(a, x, gs.out(n), n)["y"][-1]), range(9)))"""
    core = str(min(os.sched_getaffinity(0)))
    with program(code, client.address, prefix=["timeout", "60", "taskset", "-c", core]) as user:
        assert user.stdout.read() == "0 1 2 3 4 5 6 7 8\n"


def test_many_callbacks_may_each_call_and_wait(client):
    saxpy, seen = saxpy_over(client, 1), []

    def go_on(job):
        called = saxpy(1, floats(1), job.result()["y"], 1)["y"]
        seen.append(saxpy.submit(1, floats(1), called, 1).result()["y"][0])

    spinner(client).submit(A_WHILE, [0])
    for a in range(400):
        saxpy.submit(1, floats(0), floats(a), 1).add_done_callback(go_on)
    eventually(lambda: len(seen) == 400)
    assert sorted(seen) == list(range(2, 402))
