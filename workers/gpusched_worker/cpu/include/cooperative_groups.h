// The cooperative groups that lie within one block, and the grid without its barrier.
#pragma once

namespace cooperative_groups {

struct thread_block {
    static void sync() { __syncthreads(); }
    static unsigned thread_rank() { return gpusched::current; }
    static unsigned size() { return gpusched::block_size; }
    static unsigned num_threads() { return size(); }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_dim() { return blockDim; }
    static dim3 dim_threads() { return blockDim; }
};

struct grid_group {
    static size_t num_blocks() { return size_t(gridDim.x) * gridDim.y * gridDim.z; }
    static size_t block_rank() { return (size_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
    static size_t thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
    static size_t size() { return num_blocks() * thread_block::size(); }
    static size_t num_threads() { return size(); }
};

template <unsigned width, class Parent = void>
struct thread_block_tile {
    static_assert(width <= 32, "tiles wider than a warp need a card");
    static unsigned first_lane() { return gpusched::lane() & -width; }
    static unsigned mask() { return ~0u >> (32 - width) << first_lane(); }

    static void sync() { __syncwarp(mask()); }
    static unsigned thread_rank() { return gpusched::lane() % width; }
    static constexpr unsigned size() { return width; }
    static constexpr unsigned num_threads() { return width; }
    static unsigned meta_group_rank() { return thread_block::thread_rank() / width; }
    static unsigned meta_group_size() { return (thread_block::size() + width - 1) / width; }
    template <class T> static T shfl(T value, int from) { return __shfl_sync(mask(), value, from, width); }
    template <class T> static T shfl_up(T value, int by) { return __shfl_up_sync(mask(), value, by, width); }
    template <class T> static T shfl_down(T value, int by) { return __shfl_down_sync(mask(), value, by, width); }
    template <class T> static T shfl_xor(T value, int by) { return __shfl_xor_sync(mask(), value, by, width); }
    static unsigned ballot(int predicate) { return __ballot_sync(mask(), predicate) >> first_lane(); }
    static int any(int predicate) { return __any_sync(mask(), predicate); }
    static int all(int predicate) { return __all_sync(mask(), predicate); }
};

inline thread_block this_thread_block() { return {}; }
inline grid_group this_grid() { return {}; }
template <unsigned width>
thread_block_tile<width> tiled_partition(const thread_block&) { return {}; }
template <class Group>
void sync(const Group& group) { group.sync(); }

}  // namespace cooperative_groups
