"""A split job gives what the unsplit one does."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import INDEX, SAXPY, split_kernel


def ints(n, seed=0):
    return np.random.default_rng(seed).integers(-1000, 1000, n, np.int32)


def in_three(launch, **access):
    return launch.options(shards=3).split(**access)


@pytest.fixture(params=["ordinary", "resident", "pinned"])
def place(request, trio):
    def pinned(array):
        (made := trio.empty(array.shape, array.dtype))[...] = array
        return made

    return {"ordinary": np.copy, "resident": trio.put, "pinned": pinned}[request.param]


@pytest.mark.parametrize("ways", range(1, 8))
@pytest.mark.parametrize("access", [{}, {"in": gs.rows(halo=1), "out": gs.rows()}])
def test_a_three_point_sum(trio, ways, access):
    launch = split_kernel(trio, "window_sum").over(5, block=1).options(shards=ways).split(**access)
    result = launch([1, 2, 3, 4, 5], gs.out(5), 5, 1)
    assert result["out"].tolist() == [3, 6, 9, 12, 9]
    assert [block for shard in result.shards for block in shard.blocks] == list(range(5))
    assert result.devices == list(range(min(ways, 3)))


@pytest.mark.parametrize("grid", [(7, 1, 1), (2, 11, 1), (3, 2, 5), (1, 1, 2), (1, 1, 1)])
def test_each_block_sees_the_whole_grid(trio, grid):
    launch, n = split_kernel(trio, "coordinates")[grid, (3, 2, 2)], 12 * np.prod(grid)
    assert_array_equal(in_three(launch)(gs.out(n))["out"], launch(gs.out(n))["out"])


def test_a_grid_stride_loop_in_place(trio, place):
    x = np.random.default_rng(1).random(100_003, np.float32)
    result = in_three(split_kernel(trio, "scale_strided")[13, 96])(placed := place(x), 1.7, len(x))
    assert result.devices == [0, 1, 2]
    assert_array_equal(np.asarray(placed), x * np.float32(1.7))


def test_scattered_bytes_leave_the_rest_alone(trio, place):
    chance = np.random.default_rng(2)
    where = chance.permutation(5001).astype(np.int32)[:3000]
    what, out = chance.integers(0, 3, 3000, np.uint8), chance.integers(0, 3, 5001, np.uint8)
    in_three(split_kernel(trio, "scatter").over(3000))(
        place(where), what, placed := place(out), 3000
    )
    out[where] = what
    assert_array_equal(np.asarray(placed), out)


def test_blocks_that_race_to_one_word_leave_one_of_their_values(trio):
    x = np.array([1, 1 << 8, 1 << 16], np.int32)
    assert in_three(split_kernel(trio, "find_any")[3, 1])(x, gs.out(1), 3)["found"][0] in x


@pytest.mark.parametrize("access", [{}, {"x": gs.rows(), "y": gs.rows()}])
def test_outputs_aliases_maps_and_empty_arrays(trio, place, access):
    n = 10_001
    kernel, x = trio.kernel(SAXPY), np.arange(n, dtype=np.float32)
    saxpy, y = in_three(kernel.over(n - 500), **access), place(x)
    saxpy(1, y, y, n - 500)
    assert_array_equal(np.asarray(y), [*2 * x[:-500], *x[-500:]])
    saxpy(3, x, gs.out(into=y), n - 500)
    assert_array_equal(np.asarray(y), [*3 * x[:-500], *[0] * 500])
    results = list(saxpy.map([{"a": a} for a in range(9)], x=x, y=gs.out(n), n=n - 500))
    assert [(r["y"][7], r.devices) for r in results] == [(7 * a, [0, 1, 2]) for a in range(9)]
    assert in_three(kernel.over(0), **access)(1, x[:0], gs.out(0), 0)["y"].shape == (0,)


def test_large_arrays_upload_while_they_are_staged(trio):
    n = 9_000_001
    x, saxpy = np.arange(n, dtype=np.float32), trio.kernel(SAXPY).over(n)
    for access in ({}, {"x": gs.rows(), "y": gs.rows()}):
        assert_array_equal(
            in_three(saxpy, **access).submit(1, x, x + 1, n).result()["y"], x + (x + 1)
        )


@pytest.mark.parametrize("declared", [gs.rows(halo=1), gs.rows(first=1)])
def test_a_thread_that_writes_the_next_row(trio, place, declared):
    x, out = ints(1000), place(np.full(1000, 7, np.int32))
    launch = split_kernel(trio, "interior").over(998, block=32)
    in_three(launch, **{"in": gs.rows(halo=2), "out": declared})(x, out, 1000)
    assert_array_equal(np.asarray(out), [7, *(x[:-2] + x[1:-1] + x[2:]), 7])


def test_threads_and_blocks_that_own_several_rows(trio):
    x = ints(999)
    pairs = in_three(split_kernel(trio, "pairs").over(500, block=32), x=gs.rows(per_thread=2))
    assert_array_equal(pairs.submit(x, 999).result()["x"][:-1:2], x[:-1:2] + x[1::2])
    access = dict.fromkeys(("in", "sums"), gs.rows(per_block=1))
    sums = in_three(split_kernel(trio, "row_sums")[27, 32], **access)
    assert_array_equal(sums(x.reshape(27, 37), gs.out(27), 37)["sums"], x.reshape(27, 37).sum(1))


def test_reductions_count_the_initial_contents_once(trio, place):
    x = ints(5000)
    low, high, total = (
        place(np.array([5], "i4")),
        place(np.array([5000], "i4")),
        place(np.array([0.5])),
    )
    access = {"low": gs.reduce("min"), "high": gs.reduce("max"), "total": gs.reduce("sum")}
    launch = in_three(split_kernel(trio, "extremes").over(5000), x=gs.rows(), **access)
    for _ in range(2):
        launch(x, low, high, total, 5000)
    assert [np.asarray(a)[0] for a in (low, high, total)] == [x.min(), 5000, 2 * x.sum() + 0.5]


def test_constants_prints_structs_and_lists_of_arrays(trio):
    source = f"""
    __constant__ int step;
    struct Arrays {{ const int** lists; int* out; }};
    __global__ void k(Arrays a) {{ {INDEX} printf("%d ", a.out[i] = a.lists[i][1] + step); }}"""
    launch = trio.kernel(source)[4, 1].options(constants={"step": 100})
    result = in_three(launch, **{"a.out": gs.rows()})(([[0, i] for i in range(4)], gs.out(4)))
    assert result.stdout == "100 101 102 103 "
    assert result["a.out"].tolist() == [100, 101, 102, 103]


@pytest.mark.parametrize("devices", range(1, 8))
def test_split_equals_unsplit_for_random_shapes_blocks_halos_and_speeds(device, devices):
    chance, values = random.Random(devices), np.random.default_rng(devices)
    with gs.local([device] * devices, spare_context=False) as client:
        kernel = split_kernel(client, "blur")
        for _ in range(12):
            h, w, radius = chance.randint(1, 150), chance.randint(1, 70), chance.randint(0, 9)
            whole = kernel.over((h, w), block=(chance.randint(1, 32), chance.randint(1, 9)))
            access = {name: gs.rows(radius) for name in ("in", "out") if chance.random() < 0.7}
            split = whole.options(shards=chance.choice([0, 0, devices, 9])).split(**access)
            expected = [values.random((h, w), np.float32) for _ in range(2)]
            arrays = [chance.choice([np.copy, client.put])(array) for array in expected]
            scalars = h, w, radius, chance.choice([0, 7, 300])
            for source, target in itertools.islice(itertools.cycle([(0, 1), (1, 0)]), 4):
                whole(expected[source], expected[target], h, w, radius, 0)
                split(arrays[source], arrays[target], *scalars)
            assert [np.asarray(a).tobytes() for a in arrays] == [e.tobytes() for e in expected]


@pytest.mark.gpu
def test_inline_ptx_ptx_files_and_textures_see_the_whole_grid(trio):
    source = """
    __global__ void k(cudaTextureObject_t t, float* out) {
        unsigned block, blocks;
        asm("mov.u32 %0, %%ctaid.x; mov.u32 %1, %%nctaid.x;" : "=r"(block), "=r"(blocks));
        out[block] = blocks + tex1D<float>(t, block);
    }"""
    ptx = trio.inspect(source).ptx
    for kernel in (
        trio.kernel(source),
        trio.kernel(ptx, signature="cudaTextureObject_t t, float* out"),
    ):
        result = in_three(kernel[6, 1], out=gs.rows())(
            gs.texture(np.arange(6, dtype="f4")), gs.out(6)
        )
        assert result["out"].tolist() == [6, 7, 8, 9, 10, 11]


def test_an_update_of_a_neighbours_row(trio, place):
    kernel = trio.kernel(f"__global__ void k(int* y) {{ {INDEX} y[i + 1] += 5; }}")
    in_three(kernel[6, 32], y=gs.rows(halo=1))(y := place(np.ones(193, "i4")))
    assert np.asarray(y).tolist() == [1] + [6] * 192


def test_one_inner_block_that_writes_its_halo_costs_no_data(trio, place):
    kernel = trio.kernel(
        f"__global__ void k(int* y) {{ {INDEX} if (i != 96) y[i + (i == 95)]++; }}"
    )
    in_three(kernel[60, 32], y=gs.rows(halo=1))(y := place(np.ones(1920, "i4")))
    assert np.asarray(y).tolist() == [2] * 95 + [1] + [2] * 1824
    kernel = trio.kernel(
        f"__global__ void k(int* y, int* z) {{ {INDEX} y[i]--; if (i == 95) z[96] = 7; }}"
    )
    result = in_three(kernel[60, 32], y=gs.rows(), z=gs.rows(halo=1))(y, gs.out(1920))
    assert (np.asarray(y).sum(), result["z"][96]) == (1919, 7)


@pytest.mark.parametrize(
    ("operation", "atomic"),
    [
        ("min", "atomicMin((unsigned*)h + i / 50, i)"),
        ("min", "atomicMin((unsigned long long*)h, (i * 37 % 190 + 5ull) << 32 | i)"),
        ("sum", "atomicAdd((float*)h + 1, 1.f)"),
        ("sum", "atomicAdd((int*)(h + offsets[i % 2]), 1)"),
        ("sum", "atomicAdd(bin(h, i % 3), 1)"),
        ("sum", "both({o, h}, i)"),
    ],
)
def test_a_reduction_follows_its_atomics_type_and_pointer(trio, operation, atomic):
    source = f"""
    struct Two {{ int* o; char* h; }};
    __device__ __noinline__ int* bin(char* h, int k) {{ return (int*)h + k; }}
    __device__ __noinline__ void both(Two t, int i) {{ t.o[i] += 1; atomicAdd((int*)t.h, i); }}
    __global__ void k(char* h, int* o, const long long* offsets) {{
        {INDEX} o[i] = i; {atomic};
    }}"""
    whole, start = trio.kernel(source)[6, 32], np.array([-1, 99, -1, -1], "i4").view("i1")
    results = [
        launch.submit(start, gs.out(192), [0, 8]).result()
        for launch in (whole, in_three(whole, h=gs.reduce(operation)))
    ]
    assert results[0]["h"].tobytes() == results[1]["h"].tobytes() != start.tobytes()
    assert_array_equal(results[0]["o"], results[1]["o"])


def test_threads_that_are_all_first_to_split_a_kernel_may_each_plan_it(trio):
    kernel = trio.kernel(f"__global__ void first(int* y) {{ {INDEX} y[i] += 1; }}")

    def three_times(_):
        y = trio.zeros(256, np.int32)
        with trio.plan() as plan:
            kernel[8, 32].split(y=gs.rows())(y)
        everyone.wait()
        plan.run(3)
        return set(y.get())

    with ThreadPoolExecutor(4) as threads:
        everyone = threading.Barrier(4, timeout=120)
        assert list(threads.map(three_times, range(4))) == [{3}] * 4


def test_a_flat_image_that_is_one_row_high(trio):
    source = f"__global__ void k(int* y, int w) {{ {INDEX} y[blockIdx.y * w + i] = i; }}"
    launch = trio.kernel(source)[(4, 1), 32].split(y=gs.rows(per_thread=128))
    assert_array_equal(launch(gs.out(128), 128)["y"], np.arange(128))
