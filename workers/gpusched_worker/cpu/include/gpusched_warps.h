// Shuffles and votes. Each lane offers a value, waits for the others, and reads theirs.
#pragma once

namespace gpusched {

static inline int lane() { return current % 32; }

template <class T>
void offer(unsigned mask, const T& value) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    wait(State::in_warp_operation, mask, bits);
}

template <class T>
T shuffle(unsigned mask, T value, int from, bool in_range) {
    offer(mask, value);
    if (!in_range) return value;
    // CUDA leaves the value of a lane that takes no part undefined. Cards give zero.
    const uint64_t bits = exchanging >> from & 1 ? exchanged[from] : 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline unsigned lanes_that_offered(uint64_t bits) {
    unsigned lanes = 0;
    for (int other = 0; other < 32; other++) lanes |= unsigned(exchanged[other] == bits) << other;
    return lanes & exchanging;
}

static inline unsigned active_lanes(unsigned line) {
    wait(State::asking_who_is_active, line, 0);
    return exchanging;
}

}  // namespace gpusched

#define __activemask() gpusched::active_lanes(__LINE__)

static inline void __syncwarp(unsigned mask = ~0u) { gpusched::offer(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = 32) {
    return gpusched::shuffle(mask, value, (gpusched::lane() & -width) | (from & (width - 1)), true);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    const int lane = gpusched::lane();
    return gpusched::shuffle(mask, value, lane - delta % 32, lane % width >= delta % 32);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    const int lane = gpusched::lane();
    return gpusched::shuffle(mask, value, lane + delta % 32, lane % width + delta % 32 < width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    const int lane = gpusched::lane(), from = (lane ^ flip) & 31;
    return gpusched::shuffle(mask, value, from, from / width <= lane / width);
}

static inline unsigned __ballot_sync(unsigned mask, int predicate) {
    gpusched::offer(mask, predicate != 0);
    return gpusched::lanes_that_offered(1);
}
static inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
static inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    gpusched::offer(mask, value);
    return gpusched::lanes_that_offered(gpusched::exchanged[gpusched::lane()]);
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all_equal) {
    const unsigned same = __match_any_sync(mask, value);
    return (*all_equal = same == gpusched::exchanging) ? mask : 0;
}
