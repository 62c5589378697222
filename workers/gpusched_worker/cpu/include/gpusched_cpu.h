// CUDA C++ for a host compiler. Every kernel of the CPU device is compiled after this header.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <initializer_list>
#include <new>
#include <type_traits>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __constant__
#define __managed__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local  // blocks run one after another, on one thread of the host

#include <vector_types.h>
#define __VECTOR_FUNCTIONS_H__  // which would bring in the whole runtime API
#include <vector_functions.hpp>

#define GPUSCHED_ARCH 750
#ifndef CUDA_VERSION
#define CUDA_VERSION (GPUSCHED_MAJOR * 1000 + GPUSCHED_MINOR * 10)
#endif
#define GPUSCHED_PTX(...) gpusched_ptx()
void gpusched_ptx() __attribute__((error("inline PTX")));

#include "gpusched_threads.h"
#include "gpusched_warps.h"
#include "gpusched_atomics.h"
#include "gpusched_math.h"

namespace gpusched {

alignas(1024) static char dynamic_shared[64 << 10];

struct DynamicShared {
    template <class T>
    operator T&() const {
        return *reinterpret_cast<T*>(dynamic_shared);
    }
};

template <auto kernel, class... Parameters, size_t... index>
void call(void (*)(Parameters...), std::index_sequence<index...>) {
    kernel(*static_cast<Parameters*>(launch.arguments[index])...);
}

template <auto kernel, class... Parameters>
void call(void (*typed)(Parameters...)) {
    call<kernel>(typed, std::index_sequence_for<Parameters...>{});
}

// g++ reports no access to a struct that a call takes or returns, so a checked kernel makes none.
#ifdef GPUSCHED_CHECKED
#define GPUSCHED_NOINLINE
#define GPUSCHED_BODY __attribute__((flatten))
#else
#define GPUSCHED_NOINLINE __attribute__((noinline))
#define GPUSCHED_BODY
#endif

template <auto kernel>
GPUSCHED_BODY void thread_body() {
    call<kernel>(kernel);
}

template <class T, class = void>
constexpr size_t pointee_size = 0;
template <class T>
constexpr size_t pointee_size<T*, std::enable_if_t<std::is_object_v<T> && sizeof(T)>> = sizeof(T);

// The arguments are packed by NVRTC's types: each one's size, and its pointee's or 0.
template <size_t... sizes, class... Parameters>
constexpr bool has_sizes(void (*)(Parameters...)) {
    const size_t packed[] = {sizes..., 0}, *next = packed;
    auto fits = [&](size_t own, size_t pointee) {
        next += 2;
        return own == next[-2] && (!next[-1] || !pointee || pointee == next[-1]);
    };
    return (fits(sizeof(Parameters), pointee_size<Parameters>) && ...);
}

}  // namespace gpusched

#define GPUSCHED_EXPORT(kernel, ...)                                                      \
    extern "C" {                                                                          \
    __attribute__((externally_visible)) void* gpusched_variables[] = {__VA_ARGS__};       \
    __attribute__((externally_visible)) void gpusched_launch(const gpusched::Launch* l) { \
        gpusched::run_grid<gpusched::thread_body<&kernel>>(*l);                           \
    }                                                                                     \
    }
