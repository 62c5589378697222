import itertools

import numpy as np
import pytest

import gpusched as gs
from support import INDEX, SAXPY, floats, saxpy_over

UNGUARDED = SAXPY.replace("if (i < n) y[i] += a * x[i]", "y[i] += a * x[0]")
PAST_Y = "saxpy wrote past the end of y"


@pytest.mark.parametrize("n", [1, 1000, 100_001])
def test_a_missing_index_check_names_the_parameter_even_if_it_adds_zero(client, n):
    saxpy, ordinary = client.kernel(UNGUARDED).over(n), np.ones(n, "f4")
    for y in (ordinary, gs.out(n), client.empty(n, "f4"), client.zeros(n, "f4")):
        with pytest.raises(gs.KernelFault, match=PAST_Y):
            saxpy(0, floats(1), y, n)
    assert (ordinary == 1).all()


def test_one_byte_past_a_member_of_a_struct(client):
    source = "struct P { char* a; char* b; }; __global__ void k(P p) { p.a[2] = p.b[3] = 0; }"
    with pytest.raises(gs.KernelFault, match=r"past the end of p\.b\. "):
        client.kernel(source)[1, 1]((gs.out(3), gs.out(3)))


def test_only_the_guilty_job_of_a_batch_fails(client):
    fill = client.kernel("__global__ void k(int* o, int n, int v) { while (n--) o[n] = v; }")[1, 1]
    items = [{"n": 60 if v == 700 else 8, "v": v} for v in range(1000)]
    results = list(fill.map(items, o=gs.out(8), return_errors=True))
    assert isinstance(results.pop(700), gs.KernelFault)
    assert [set(r["o"]) for r in results] == [{v} for v in range(1000) if v != 700]


@pytest.mark.parametrize("kind", ["resident", "shared"])
def test_a_long_overrun_spoils_no_neighbour_that_reads_in_place(client, kind):
    (x := client.empty(1, "f4"))[:] = 1
    add = client.kernel(SAXPY.replace("x[i]", "x[0]"))[4, 64]
    x = client.put(x) if kind == "resident" else x
    items = [{"x": x, "y": np.zeros(64, "f4"), "n": 64 + 86 * (i % 100 == 50)} for i in range(2000)]
    for i, result in enumerate(add.map(items, a=1, return_errors=True)):
        assert isinstance(result, gs.KernelFault) if i % 100 == 50 else (result["y"] == 1).all()


def test_a_neighbour_that_cannot_run_again_is_right_or_says_that_it_lost_data(client):
    source = f"""__global__ void k(int* count, int* y, int n) {{
        {INDEX} if (i < n) y[i] += 1; if (!i) *count += 1; }}"""
    counts, add = [client.zeros(1, "i4") for _ in range(600)], client.kernel(source)[16, 64]
    for n in (64, 1000):  # the first round places the counts, so that the second is batched
        items = [{"count": c, "y": np.zeros(64, "i4"), "n": 64} for c in counts]
        items[300]["n"] = n
        results = list(add.map(items, return_errors=True))
    assert isinstance(results.pop(300), gs.KernelFault)
    del counts[300]
    right = [not isinstance(result, gs.DataLost) for result in results]
    assert sum(right) > 300
    for result, count in itertools.compress(zip(results, counts, strict=True), right):
        assert (result["y"] == 1).all()
        assert count.get() == 2


def test_in_a_chain_it_spoils_only_its_own_array_and_what_follows(client):
    good, bad = saxpy_over(client, 100), client.kernel(UNGUARDED).over(100)
    x, y, z = client.put(np.ones(100, "f4")), client.zeros(100, "f4"), client.zeros(100, "f4")
    for _ in range(3):
        good(0, x, y, 100)
    jobs = [(bad if i == 150 else good).submit(1, x, (y, z)[i % 2], 100) for i in range(300)]
    failed = [i for i, job in enumerate(jobs) if job.exception()]
    assert failed == list(range(150, 300, 2))
    assert str(jobs[150].exception()).startswith(PAST_Y)
    assert (z.get() == 150).all()
    with pytest.raises(gs.DataLost):
        y.get()


def test_in_a_plan_and_in_a_split_job(client):
    bad, x = client.kernel(UNGUARDED).over(1000), floats(1)
    with client.plan() as plan:
        bad(1, x, client.zeros(1000, "f4"), 1000)
    with pytest.raises(gs.KernelFault, match=PAST_Y):
        plan.run(3)
    for access in ({}, {"y": gs.rows()}):
        with pytest.raises(gs.KernelFault, match=f"{PAST_Y}|row 1,0.. of y, which has 1,000"):
            bad.options(shards=2).split(**access)(1, x, gs.out(1000), 1000)


@pytest.mark.parametrize("statement", ["o[i] = 1;", "o[i << 40] = 1;"])
def test_debug_gives_the_source_line_where_it_can(client, statement):
    from gpusched_worker.supervision import find_sanitizer

    debug = client.kernel(f"__global__ void k(int* o) {{\n{INDEX}\n{statement}\n}}")[1, 32].options(
        debug=True
    )
    assert client.kernel(SAXPY).over(1).options(debug=True)(2, [1], [1], 1)["y"][0] == 3
    has_lines = client.devices()[0].kind == "cuda" and find_sanitizer()
    with pytest.raises(
        gs.KernelFault, match=r"source\.cu:3" if has_lines else "past the end|sanitizer"
    ):
        debug(gs.out(20))


def test_an_overrun_that_depends_on_the_data_is_found_among_repeated_jobs(client):
    source = """
    __global__ void count(int* n) { *n += 1; }
    __global__ void follow(int* n) { if (*n == 200) n[1] = 0; }"""
    launches, n = (
        [client.kernel(source, k)[1, 1] for k in ("count", "follow")],
        client.zeros(1, "i4"),
    )
    jobs = [launch.submit(n) for launch in launches * 300]
    assert "follow wrote past the end of n" in str(jobs[399].exception())
    assert all(job.exception() for job in jobs[399:])


def test_an_overrun_is_reported_though_a_later_job_of_its_batch_crashes():
    source = "__global__ void k(int* y, long long at) { y[at] = 1; }"
    with gs.local(["cpu"]) as client:
        launch, (y, z) = client.kernel(source)[1, 1], (client.zeros(1, "i4") for _ in range(2))
        for array in (y, z) * 20:
            launch(array, 0)
        client.drain(0)
        overrun, crash = launch.submit(y, 1), launch.submit(z, 1 << 44)
        client.resume(0)
        assert "wrote past the end" in str(overrun.exception())
        assert "crashed" in str(crash.exception())
