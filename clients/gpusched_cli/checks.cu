// The kernels of `gpusched burn` and `gpusched doctor`.
typedef unsigned long long Word;

// How many values were wrong; and of the first, its index and the bits that differed.
struct Wrong { Word count, index, bits; };

__device__ void compare(Word found, Word expected, Word index, Word* report) {
    Wrong* wrong = (Wrong*)report;
    if (found != expected && atomicAdd(&wrong->count, 1ULL) == 0) {
        wrong->index = index;
        wrong->bits = found ^ expected;
    }
}

// Odd rounds invert even ones, so each cell holds both values. Hashes show crossed addresses.
__device__ Word pattern(Word index, unsigned round) {
    Word hash = (index + round / 2 + 1) * 0x9E3779B97F4A7C15ULL, word;
    switch (round / 2 % 4) {
        case 0: word = (hash ^ hash >> 31) * 0xBF58476D1CE4E5B9ULL; break;
        case 1: word = index % 2 ? 0x5555555555555555ULL : 0xAAAAAAAAAAAAAAAAULL; break;
        case 2: word = 1ULL << (index + round / 8) % 64; break;
        default: word = 0;
    }
    return round % 2 ? ~word : word;
}

#define EACH(i, n) \
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < n; i += gridDim.x * (size_t)blockDim.x)

__global__ void fill(Word* words, size_t n, Word first, unsigned round) {
    EACH(i, n) words[i] = pattern(first + i, round);
}

__global__ void verify(const Word* words, size_t n, Word first, unsigned round, Word* report) {
    EACH(i, n) compare(words[i], pattern(first + i, round), first + i, report);
}

// Chaotic orbits, which magnify any wrong bit, rounded as IEEE 754 says. See `answers` in burning.py.
__global__ void orbit(const Word* answers, unsigned seeds, int steps, int repeats, Word* report) {
    size_t thread = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    for (int repeat = 0; repeat < repeats; repeat++) {
        unsigned seed = (thread + repeat) % seeds, hash = seed;
        float x = seed / 1024.0f, y = -x - 0.125f;
        double z = x;
        for (int step = 0; step < steps; step++) {
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                x = fmaf(x, x, -1.9f);
                y = fmaf(y, y, -1.95f);
                hash = hash * 1664525 + (__float_as_uint(x) ^ __float_as_uint(y));
            }
            z = __dadd_rn(__dmul_rn(z, z), -1.9);
        }
        compare((Word)__double_as_longlong(z) ^ hash, answers[seed], thread, report);
    }
}

// 64 multiply-adds a step, in chains that do not wait for each other.
template <class Real> __global__ void peak(Real factor, int steps, Real* sum) {
    Real chains[8], total = 0;
    for (int i = 0; i < 8; i++) chains[i] = threadIdx.x + i;
    for (int step = 0; step < steps; step++) {
        #pragma unroll
        for (int i = 0; i < 64; i++) chains[i % 8] = chains[i % 8] * factor + factor;
    }
    for (int i = 0; i < 8; i++) total += chains[i];
    if (total < 0 || blockIdx.x + threadIdx.x == 0) *sum = total;
}
