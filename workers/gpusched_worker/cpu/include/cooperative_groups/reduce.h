// Reductions over a tile.
#pragma once

#include <cooperative_groups.h>

namespace cooperative_groups {

template <class T> struct plus { T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { T operator()(T a, T b) const { return a < b ? b : a; } };

template <unsigned width, class T, class Combine>
T reduce(const thread_block_tile<width>& tile, T value, Combine combine) {
    for (unsigned by = width / 2; by; by /= 2) value = combine(value, tile.shfl_xor(value, by));
    return value;
}

}  // namespace cooperative_groups
