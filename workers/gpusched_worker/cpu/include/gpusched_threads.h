// Runs a block's threads. One fiber runs them in a plain loop. A thread that has to wait keeps
// that fiber, and a new one carries the loop on, so a kernel that never waits never switches.
#pragma once

#ifndef __x86_64__
#include <ucontext.h>
#endif

static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;
static constexpr int warpSize = 32;

#include "gpusched_shards.h"

namespace gpusched {

struct Launch {  // mirrored in device.py
    void** arguments;
    size_t argument_bytes;
    char* stacks;
    size_t stack_bytes;
    unsigned grid[3], block[3];
};
static Launch launch;

#ifdef __x86_64__
struct Fiber {
    void* stack_pointer;

    void prepare(char* stack, size_t size, void (*entry)()) {
        void** top = reinterpret_cast<void**>(stack + size);
        top[-1] = nullptr;
        top[-2] = reinterpret_cast<void*>(entry);
        stack_pointer = top - 8;  // under the six saved registers
    }
};

extern "C" __attribute__((visibility("hidden"))) void gpusched_switch(Fiber* from, Fiber* to);
asm(R"(.pushsection .text
gpusched_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
.popsection)");
#else
struct Fiber {
    ucontext_t context;

    void prepare(char* stack, size_t size, void (*entry)()) {
        getcontext(&context);
        context.uc_stack = {stack, 0, size};
        makecontext(&context, entry, 0);
    }
};

static void gpusched_switch(Fiber* from, Fiber* to) { swapcontext(&from->context, &to->context); }
#endif

enum class State : char { not_waiting, at_barrier, in_warp_operation, asking_who_is_active };

struct Thread {
    Fiber fiber;
    State state;
    unsigned mask;     // of a warp operation, or the line that asks who is active
    uint64_t offered;  // to the other lanes
};

static Thread threads[1024];
static Fiber scheduler;
static unsigned block_size, started, current, waiting;
static uint3 next_index;
static uint64_t exchanged[32];  // what the lanes of the group being released offered
static unsigned exchanging;     // which lanes those are
static unsigned barrier_votes;

[[noreturn]] static void fault(const char* reason) {
    fprintf(stderr, "%s (block %u, %u, %u)\n", reason, blockIdx.x, blockIdx.y, blockIdx.z);
    abort();
}

__attribute__((noinline)) static void wait(State state, unsigned mask, uint64_t offered) {
    const uint3 index = threadIdx;
    Thread& thread = threads[current];
    thread.state = state, thread.mask = mask, thread.offered = offered;
    waiting++;
    asm volatile("" ::: "memory");
    gpusched_switch(&thread.fiber, &scheduler);
    asm volatile("" ::: "memory");
    threadIdx = index;
}

static void resume(unsigned thread) {
    threads[thread].state = State::not_waiting;
    waiting--;
    current = thread;
    gpusched_switch(&scheduler, &threads[thread].fiber);
}

static unsigned lanes_where(unsigned first, State state, const unsigned* mask = nullptr) {
    unsigned lanes = 0;
    for (unsigned lane = 0; lane < 32; lane++) {
        const Thread& thread = threads[first + lane];
        lanes |= unsigned(thread.state == state && (!mask || thread.mask == *mask)) << lane;
    }
    return lanes;
}

// Lets one group of a warp's lanes go on, if all that it waits for have come or ended.
static bool release_group(unsigned first) {
    for (State state : {State::asking_who_is_active, State::in_warp_operation}) {
        for (unsigned left = lanes_where(first, state); left;) {
            const unsigned mask = threads[first + __builtin_ctz(left)].mask;
            const unsigned group = lanes_where(first, state, &mask);
            left &= ~group;
            const unsigned elsewhere = ~group & ~lanes_where(first, State::not_waiting);
            if (state == State::in_warp_operation && (mask & elsewhere)) continue;
            exchanging = group;
            for (unsigned lane = 0; lane < 32; lane++) exchanged[lane] = threads[first + lane].offered;
            for (unsigned lanes = group; lanes; lanes &= lanes - 1) resume(first + __builtin_ctz(lanes));
            return true;
        }
    }
    return false;
}

static void release_barrier() {
    barrier_votes = 0;
    for (unsigned thread = 0; thread < block_size; thread++) {
        if (threads[thread].state == State::at_barrier)
            barrier_votes += threads[thread].offered;
        else if (threads[thread].state != State::not_waiting)
            fault("a warp operation's mask names a lane that does not take part");
    }
    for (unsigned thread = 0; thread < block_size; thread++)
        if (threads[thread].state == State::at_barrier) resume(thread);
}

template <void body()>
void run_unstarted_threads() {
    while (started < block_size) {
        current = started++;
        threadIdx = next_index;
        if (++next_index.x == blockDim.x && (next_index.x = 0, ++next_index.y == blockDim.y))
            next_index.y = 0, next_index.z++;
        body();
    }
    Fiber finished;
    gpusched_switch(&finished, &scheduler);
}

template <void body()>
void run_block() {
    started = 0, next_index = {0, 0, 0};
    while (started < block_size) {
        Fiber fiber;
        // Stacks that all ended on a page boundary would fight over one set of cache lines.
        const size_t stagger = waiting % 256 * 320;
        char* stack = launch.stacks + waiting * launch.stack_bytes;
        fiber.prepare(stack, launch.stack_bytes - stagger, run_unstarted_threads<body>);
        gpusched_switch(&scheduler, &fiber);
    }
    while (waiting) {
        for (unsigned first = 0; first < block_size; first += 32)
            while (release_group(first)) {}
        release_barrier();
    }
}

template <void body()>
void run_grid(const Launch& requested) {
    launch = requested;
    const unsigned *first = gpusched_shard.first_block, *own = launch.grid;
    const unsigned* whole = gpusched_shard.grid[0] ? gpusched_shard.grid : own;
    gridDim = dim3(whole[0], whole[1], whole[2]);
    blockDim = dim3(launch.block[0], launch.block[1], launch.block[2]);
    block_size = blockDim.x * blockDim.y * blockDim.z;
#ifdef GPUSCHED_CHECKED
    const unsigned slices = own[gpusched_shard.is_cut[1] + 2 * gpusched_shard.is_cut[2]];
    mirror_rows(launch.arguments[0], launch.argument_bytes, slices);
#endif
    for (unsigned z = first[2]; z < first[2] + own[2]; z++)
        for (unsigned y = first[1]; y < first[1] + own[1]; y++)
            for (unsigned x = first[0]; x < first[0] + own[0]; x++)
                blockIdx = {x, y, z}, run_block<body>();
#ifdef GPUSCHED_CHECKED
    return_rows(slices);
#endif
}

}  // namespace gpusched

static inline int __syncthreads_count(int predicate) {
    gpusched::wait(gpusched::State::at_barrier, 0, predicate != 0);
    return gpusched::barrier_votes;
}
static inline void __syncthreads() { __syncthreads_count(0); }
static inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) > 0; }
static inline int __syncthreads_and(int predicate) { return !__syncthreads_or(!predicate); }
static inline void __threadfence() {}
static inline void __threadfence_block() {}
static inline void __threadfence_system() {}
[[noreturn]] static inline void __trap() { gpusched::fault("the kernel trapped"); }

// The clock ticks once a nanosecond.
static inline long long clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void __nanosleep(unsigned nanoseconds) {
    const timespec pause{0, nanoseconds < 1000000 ? nanoseconds : 1000000};
    nanosleep(&pause, nullptr);
}
