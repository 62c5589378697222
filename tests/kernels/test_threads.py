"""Threads that work together. On a card these tests prove their own expectations."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusched as gs

LANES = np.arange(64) % 32
THREADS = np.arange(64)
SOURCE = """
template <int which> __global__ void warp(int* out) {
    const int t = threadIdx.x, lane = t % 32;
    const unsigned all = ~0u;
    int v = 0;
    if (which == 0) v = __shfl_sync(all, t, 3, 8);
    if (which == 1) v = __shfl_up_sync(all, t, 2, 16);
    if (which == 2) v = __shfl_down_sync(all, (double)t, 5);
    if (which == 3) v = __shfl_xor_sync(all, t, 9);
    if (which == 4) v = __popc(__ballot_sync(all, t % 3 == 0));
    if (which == 5) v = __any_sync(all, t == 40) + 2 * __all_sync(all, t != 40);
    if (which == 6) v = lane < 16 ? __shfl_sync(0xffff, t, 1) : __shfl_sync(0xffff0000, t, 17);
    if (which == 7) v = __match_any_sync(all, t / 4) >> lane / 4 * 4;
    if (which == 8) v = __syncthreads_count(t < 10) + 100 * __syncthreads_and(t);
    if (which == 8) v += 1000 * __syncthreads_or(t);
    out[t] = v;
}
__global__ void multiply(const float* a, const float* b, float* c, int n) {
    __shared__ float left[8][8], right[8][8];
    const int x = threadIdx.x, y = threadIdx.y;
    const int row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 8) {
        left[y][x] = a[row * n + start + x], right[y][x] = b[(start + y) * n + column];
        __syncthreads();
        for (int k = 0; k < 8; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}
__global__ void reverse_some(int* data, int n) {
    extern __shared__ __align__(16) unsigned char bytes[];
    int* held = (int*)bytes;
    if (threadIdx.x >= n) return;
    held[threadIdx.x] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = held[n - 1 - threadIdx.x];
}
__global__ void atomics(const int* in, int* bins, int* extremes, unsigned* wrapped) {
    const int v = in[blockIdx.x * blockDim.x + threadIdx.x];
    atomicAdd(&bins[v], 1), atomicInc(wrapped, 6);
    atomicMax(extremes, v), atomicMin(extremes + 1, -v);
    for (int seen = 0, old; (old = atomicCAS(extremes + 2, seen, seen + v)) != seen;) seen = old;
}
__global__ void mathematics(float x, float* out) {
    const float values[] = {
        rsqrtf(x), __expf(x), sinpif(x), cospif(x), normcdff(x), __saturatef(x), min(x, 1.0f),
        (float)__float2int_rn(x), __int_as_float(__float_as_int(x) ^ 1 << 31), (float)__clz(5),
        (float)(__brev(6) >> 29), (float)__umulhi(~0u, 8), (float)max(-1, 2), __fdividef(1, x)};
    for (float value : values) *out++ = value;
}
"""


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        *enumerate(
            [
                THREADS // 8 * 8 + 3,
                np.where(THREADS % 16 >= 2, THREADS - 2, THREADS),
                np.where(LANES < 27, THREADS + 5, THREADS),
                THREADS ^ 9,
                11,
                np.where(THREADS < 32, 2, 1),
                THREADS // 16 * 16 + 1,
                15,
                1010,
            ]
        )
    ],
)
def test_shuffles_votes_and_counting_barriers(client, which, expected):
    assert_array_equal(client.kernel(SOURCE, f"warp<{which}>")[2, 64](gs.out(64))["out"], expected)


def test_tiles_in_shared_memory(client):
    a, b = np.random.default_rng(0).integers(0, 9, (2, 40, 40)).astype(np.float32)
    launch = client.kernel(SOURCE, "multiply").over(a.shape, block=(8, 8))
    assert_array_equal(launch(a, b, gs.out(a.shape), 40)["c"], a @ b)


def test_a_barrier_does_not_wait_for_threads_that_have_returned(client):
    data = np.arange(1000, dtype=np.int32)
    client.kernel(SOURCE, "reverse_some")[1, 1024, 4000](data, 1000)
    assert_array_equal(data, np.arange(1000)[::-1])


def test_atomics(client):
    values = np.random.default_rng(0).integers(0, 10, 640, np.int32)
    result = client.kernel(SOURCE, "atomics")[10, 64](values, gs.out(10), gs.out(3), gs.out(1))
    assert_array_equal(result["bins"], np.bincount(values))
    assert_array_equal(result["extremes"], [9, -9, values.sum()])
    assert result["wrapped"][0] == 640 % 7


def test_mathematical_functions(client):
    x = 2.25
    expected = [
        *(x**-0.5, math.exp(x), 0.5**0.5, 0.5**0.5, math.erfc(-x / 2**0.5) / 2),
        *(1, 1, 2, -x, 29, 3, 7, 2, 1 / x),
    ]
    assert_allclose(
        client.kernel(SOURCE, "mathematics")[1, 1](x, gs.out(14))["out"], expected, 1e-5
    )


def test_cooperative_groups_within_a_block(client):
    source = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    __global__ void k(int* out) {
        auto block = cg::this_thread_block();
        auto tile = cg::tiled_partition<16>(block);
        int sum = cg::reduce(tile, (int)block.thread_rank(), cg::plus<int>());
        cg::sync(block);
        if (tile.thread_rank() == 0) out[tile.meta_group_rank()] = sum;
    }"""
    assert_array_equal(
        client.kernel(source)[1, 64](gs.out(4))["out"], THREADS.reshape(4, 16).sum(1)
    )
