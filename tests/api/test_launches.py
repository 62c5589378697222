import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusched as gs
from support import HUNGRY, SAXPY, floats

COUNT_VISITS = """
__global__ void visit(int* visits, int depth, int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int z = blockIdx.z * blockDim.z + threadIdx.z;
    if (x < width && y < height && z < depth) visits[(z * height + y) * width + x]++;
}"""
DYNAMIC = """
__global__ void dynamic(int* out, int last) {
    __shared__ int first;
    extern __shared__ int rest[];
    if (threadIdx.x == 0) first = 1, rest[last] = 2;
    __syncthreads();
    out[threadIdx.x] = first + rest[last];
}"""


@pytest.mark.parametrize(
    "shape", [(1,), (1000,), (37, 5), (3, 700), (5, 9, 33), (600_000, 2), (70_000, 1, 1)]
)
def test_over_gives_each_element_a_thread(client, shape):
    extents = (1, 1, *shape)[-3:]
    assert (client.kernel(COUNT_VISITS).over(shape)(gs.out(shape), *extents)["visits"] == 1).all()


def test_over_fits_a_kernel_that_reads_only_one_index(client):
    by_thread = client.kernel("__global__ void k(int* o) { o[threadIdx.x]++; }")
    by_block = client.kernel("__global__ void k(int* o) { o[blockIdx.x]++; }")
    for kernel in (by_thread, by_block):
        assert (kernel.over(700)(gs.out(700))["o"] == 1).all()
    with pytest.raises(gs.LaunchError, match="2,000 along x"):
        by_thread.over(2000)


def test_over_refuses_to_guess(client):
    with pytest.raises(gs.LaunchError, match=r"never reads threadIdx\.y"):
        client.kernel(SAXPY).over((4, 4))
    with pytest.raises(gs.LaunchError, match="shared memory or barriers"):
        client.kernel(DYNAMIC).over(64)
    assert client.kernel(DYNAMIC).over(100, block=64).grid == (2, 1, 1)


def test_registers_limit_the_block(client):
    hungry = client.kernel(HUNGRY, options=["--maxrregcount=128"])
    with pytest.raises(gs.LaunchError, match=r"1\d\d registers a thread.*at most 512 threads"):
        hungry[1, 1024]
    for launch in (hungry[1, 512], hungry.over(256)):
        assert not launch(gs.out(101 * 1024), 1)["data"].any()


def test_launch_bounds_limit_the_block(client):
    bounded = client.kernel(SAXPY.replace("void", "void __launch_bounds__(96)"))
    with pytest.raises(gs.LaunchError, match=r"__launch_bounds__.*at most 96"):
        bounded[1, 97]
    assert_array_equal(bounded.over(200)(1, np.ones(200, "f4"), gs.out(200), 200)["y"], 1)


def test_large_dynamic_shared_memory_is_opted_into(client):
    dynamic, most = client.kernel(DYNAMIC), client.devices()[0].limits.shared_per_block
    for size in (48 << 10, most - dynamic.info.static_shared):
        assert_array_equal(dynamic[1, 2, size](gs.out(2), size // 4 - 1)["out"], [3, 3])
    with pytest.raises(gs.LaunchError, match=f"1,048,576 bytes.*allows {most:,}"):
        dynamic[1, 2, 1 << 20]


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (((1, 65536), 1), "65,536 along y"),
        ((2**31, 1), "along x"),
        ((1, (1, 1, 65)), "65 along z"),
        ((1, (64, 32)), "at most 1,024"),
        ((1, 0), "from 1 up"),
        ((10 / 4, 1), "whole numbers"),
        ((1, 1, -1), "from 0 up"),
        (5, r"kernel\[grid, block\]"),
    ],
)
def test_an_impossible_launch_says_why(client, size, cause):
    with pytest.raises(gs.LaunchError, match=cause):
        client.kernel(SAXPY)[size]


def test_a_grid_rounded_down_to_nothing_does_not_pass_in_silence(client):
    with pytest.raises(gs.LaunchError, match="would not run"):
        client.kernel(SAXPY)[1 // 256, 256](1, floats(1), gs.out(1), 1)


def test_options_make_a_new_launch(client):
    launch, last = client.kernel(SAXPY).over(1), len(client.devices()) - 1
    assert launch.options(device=last)(1, floats(1), gs.out(1), 1).devices == [last]
    with pytest.raises(gs.LaunchError, match="device=99"):
        launch.options(device=99)
