// cuRAND's generators in their host form, which declares built-in variables of its own.
#pragma once

#define QUALIFIERS static inline
#define threadIdx curand_threadIdx
#define blockDim curand_blockDim
#include_next <curand_kernel.h>
#undef threadIdx
#undef blockDim
