"""What cannot be split, or is declared wrongly, ends in an error and costs no data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import INDEX, split_kernel

SUM = gs.reduce("sum")


@pytest.mark.parametrize(
    ("body", "access", "advice"),
    [
        ("atomicAdd(a, 1);", {}, r'split\(a=gs.reduce\("sum"\)\)'),
        ("atomicAdd(a, 1); if (b[1] < 0) atomicMax(b, 1);", {"a": SUM}, r'b=gs.reduce\("max"\)'),
        ("atomicMin(a, i);", {"a": SUM}, r'a=gs.reduce\("min"\)'),
        ("add(b + i);", {}, r'b=gs.reduce\("sum"\)'),
        (
            "b[atomicAdd(a, 1)] = i;",
            {"a": SUM, "b": gs.rows()},
            "value that a global atomic returns",
        ),
        ("atomicOr(a, i);", {"a": SUM}, r"no gs.reduce matches .* \(or\)"),
        ("if (!i) *a = 0; atomicAdd(a + 1, 1);", {"a": SUM}, "besides its atomics it writes a"),
        ("a[i] = 1;", {"a": SUM}, "no atomics on a"),
        ("atomicAdd(&counter, 1);", {}, "__device__ variable"),
        ("a[i] = 1; __threadfence(); while (!*(volatile int*)b);", {}, "wait for each other"),
        ("a[i] = 1;", {"n": gs.rows()}, "n, which is no array"),
        ("a[i] = 1;", {"a": "rows"}, r"a=gs.rows\(\)"),
    ],
)
def test_the_compiled_code_says_what_to_declare(client, body, access, advice):
    source = f"""
    __device__ int counter;
    __device__ __noinline__ void add(int* p) {{ atomicAdd(p, 2); }}
    __global__ void k(int* a, int* b, int n) {{ {INDEX} {body} }}"""
    with pytest.raises(gs.SplitError, match=advice):
        client.kernel(source)[4, 32].split(**access)


@pytest.mark.gpu
def test_grid_barriers_and_cubins_are_refused(client):
    from gpusched_worker.compiler import nvrtc

    source = """#include <cooperative_groups.h>
    __global__ void k() { cooperative_groups::this_grid().sync(); }"""
    with pytest.raises(gs.SplitError, match="grid-wide barrier"):
        client.kernel(source)[2, 32].split()
    target = client.devices()[0].target
    cubin = nvrtc.compile_files(
        "k", {"k": "__global__ void k() {}"}, None, [f"-arch={target}"]
    ).cubin
    with pytest.raises(gs.SplitError, match="binary with no PTX"):
        client.kernel(cubin)[2, 32].split()


@pytest.mark.parametrize(
    "make", [lambda: gs.rows(-1), lambda: gs.rows(1.5), lambda: gs.reduce("mean")]
)
def test_a_declaration_checks_its_arguments(make):
    with pytest.raises(gs.SplitError):
        make()


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_halo_is_checked_again_for_each_radius_whatever_the_data(client, is_resident):
    n, place = 10_000, client.put if is_resident else np.copy
    zeros, out = place(np.zeros(n, "i4")), place(np.full(n, 7, "i4"))
    launch = (
        split_kernel(client, "window_sum").over(n).split(**{"in": gs.rows(1), "out": gs.rows()})
    )
    for _ in range(3):
        launch(zeros, gs.out(n), n, 1)
    with pytest.raises(gs.SplitError, match=r"reads row [\d,]+ of in .*halo=1.*Widen the halo"):
        launch(zeros, out, n, 5)
    assert (np.asarray(out) == 7).all()


def test_a_grid_stride_loop_declared_by_rows_changes_nothing(trio):
    x = np.arange(100_000, dtype=np.float32)
    pinned = trio.empty(x.shape, x.dtype)
    pinned[:] = x
    launch = split_kernel(trio, "scale_strided")[12, 64].split(x=gs.rows())
    for array in (x.copy(), trio.put(x), pinned):
        with pytest.raises(gs.SplitError, match="grid-stride"):
            launch(array, 2, len(x))
        assert_array_equal(np.asarray(array), x)


def test_one_stray_index_is_found_on_first_use_or_when_always_checked(trio):
    n, where = 5000, np.arange(5000, dtype=np.int32)
    stray, gather = np.where(where == 1234, 4000, where), split_kernel(trio, "gather").over(n)
    checked = gather.split(**{"in": gs.rows(always_check=True)})
    assert_array_equal(checked(where, where.copy(), gs.out(n), n)["out"], where)
    for launch in (gather.split(**{"in": gs.rows(halo=3)}), checked):
        with pytest.raises(gs.SplitError, match="reads row 4,000 of in"):
            launch(stray, where, gs.out(n), n)


def test_a_read_past_the_end_is_the_kernels_fault(trio):
    launch = split_kernel(trio, "window_sum").over(64).split(**{"in": gs.rows()})
    with pytest.raises(gs.KernelFault, match=r"reads row 6\d of in, which has 60"):
        launch(np.zeros(60, "i4"), gs.out(64), 64, 0)


def test_writes_beside_atomics_that_cannot_be_traced_are_refused(trio):
    source = """struct P { int* image[2]; int* counts[2]; };
    __global__ void k(P p) {
        atomicAdd(p.counts[blockIdx.y], p.image[blockIdx.y][threadIdx.x] /= 2);
    }"""
    declared = {f"p.{name}[{index}]": SUM for name in ("image", "counts") for index in (0, 1)}
    with pytest.raises(gs.SplitError, match=r'writes p.image.*\*\*{"p.image\[0\]": gs.rows'):
        trio.kernel(source)[(1, 2), 32].split(**declared)


@pytest.mark.parametrize("body", ["b[i].v[0] = first(b[95 - i]);", "b[95 - i] = filled(i);"])
def test_structs_that_are_passed_by_value_are_checked(trio, body):
    source = f"""struct B {{ float v[8]; }};
    __device__ __noinline__ float first(B b) {{ return b.v[threadIdx.x % 8]; }}
    __device__ __noinline__ B filled(float x) {{ return {{x, x, x, x, x, x, x, x}}; }}
    __global__ void k(B* b) {{ {INDEX} {body} }}"""
    with pytest.raises(gs.SplitError, match="owns rows"):
        trio.kernel(source)[3, 32].split(b=gs.rows())(np.zeros((96, 8), "f4"))


def test_a_flat_index_into_rows_is_named(trio):
    launch = trio.kernel(f"__global__ void k(int* y) {{ {INDEX} y[i] = 1; }}")[20, 32]
    with pytest.raises(gs.SplitError, match=r"none of its 20 rows.*y.ravel"):
        launch.split(y=gs.rows())(np.zeros((20, 32), "i4"))


def test_an_array_that_could_not_be_spilled_midway_stays_whole(device):
    source, n = f"__global__ void k(int* y) {{ {INDEX} y[i] += 1; }}", 10 << 20
    with gs.local([device] * 2, device_memory="32 MiB", spill_memory="30 MiB") as client:
        launch, y = client.kernel(source).over(n).split(y=gs.rows()), client.zeros(n, "i4")
        launch.options(shards=2)(y)
        with pytest.raises(gs.OutOfMemory, match="spill_memory"):
            launch.options(shards=1)(y)
        assert (y.get() == 1).all()


def test_a_trial_has_the_jobs_timeout_and_leaves_the_array_whole(trio, device):
    wait = "if (!threadIdx.x) for (long long t = clock64(); clock64() - t < 100000000;);"
    kernel = trio.kernel(f"__global__ void k(int* y) {{ {INDEX} {wait} y[i]++; }}")

    def run(blocks, y):
        kernel[blocks, 1024].options(timeout=0.3, device=0).split(y=gs.rows(halo=1))(y)

    one_wave, many_waves = (1, 8) if device == "cpu" else (16, 8000)
    run(one_wave, gs.out(into=trio.zeros(one_wave * 1024, "i4")))
    with pytest.raises(gs.JobTimeout):
        run(many_waves, y := trio.put(np.ones(many_waves * 1024, "i4")))
    assert (y.get() == 1).all()
