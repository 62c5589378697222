// Atomics and cache hints. Threads switch only where they wait, so plain code is atomic.
#pragma once

// `GpuschedSame<T>` keeps the value from deciding T, so that it converts as it does in CUDA.
template <class T>
using GpuschedSame = typename std::common_type<T>::type;

#define GPUSCHED_ATOMIC(name, updated)         \
    template <class T>                         \
    T name(T* address, GpuschedSame<T> value) {        \
        const T old = *address;                \
        *address = updated;                    \
        return old;                            \
    }                                          \
    template <class T>                         \
    T name##_block(T* address, GpuschedSame<T> value) { return name(address, value); } \
    template <class T>                         \
    T name##_system(T* address, GpuschedSame<T> value) { return name(address, value); }

GPUSCHED_ATOMIC(atomicAdd, old + value)
GPUSCHED_ATOMIC(atomicSub, old - value)
GPUSCHED_ATOMIC(atomicExch, value)
GPUSCHED_ATOMIC(atomicMin, value < old ? value : old)
GPUSCHED_ATOMIC(atomicMax, value > old ? value : old)
GPUSCHED_ATOMIC(atomicAnd, old & value)
GPUSCHED_ATOMIC(atomicOr, old | value)
GPUSCHED_ATOMIC(atomicXor, old ^ value)
GPUSCHED_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
GPUSCHED_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <class T>
T atomicCAS(T* address, GpuschedSame<T> expected, GpuschedSame<T> value) {
    const T old = *address;
    if (old == expected) *address = value;
    return old;
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS

template <class T>
T __ldg(const T* address) { return *address; }
template <class T>
void __stwb(T* address, GpuschedSame<T> value) { *address = value; }
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldcv __ldg
#define __ldlu __ldg
#define __stcg __stwb
#define __stcs __stwb
#define __stwt __stwb
