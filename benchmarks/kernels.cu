extern "C" __global__ void average(const float* a, const float* b, float* out, size_t n) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < n) out[i] = (a[i] + b[i]) / 2;
}

extern "C" __global__ void grey(const uchar4* rgba, unsigned char* out, size_t n) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < n) out[i] = (77 * rgba[i].x + 150 * rgba[i].y + 29 * rgba[i].z) >> 8;
}

extern "C" __global__ void churn(int rounds, unsigned* out) {
    unsigned state = threadIdx.x;
    for (int round = 0; round < rounds; round++) state = state * 1664525 + 1013904223;
    out[threadIdx.x] = state;
}

extern "C" __global__ void increment(int* counts) { counts[threadIdx.x] += 1; }

extern "C" __global__ void decrement_twice(int* counts) { counts[threadIdx.x] -= 2; }

extern "C" __global__ void linger(long long ticks, int* count) {
    for (long long last = clock64(), now; ticks > 0; last = now)
        if ((now = clock64()) > last) ticks -= now - last;
    *count += 1;
}

extern "C" __global__ void churn_each(int rounds, unsigned* out) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    unsigned state = i;
    for (int round = 0; round < rounds; round++) state = (state ^ state >> 7) * 1664525 + 1;
    out[i] = state;
}
