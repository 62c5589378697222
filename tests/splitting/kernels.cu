#define INDEX size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x
#define STRIDE gridDim.x * (size_t)blockDim.x

__global__ void window_sum(const int* in, int* out, int n, int radius) {
    INDEX;
    if (i >= n) return;
    int sum = 0;
    for (int j = (int)i - radius; j <= (int)i + radius; j++) sum += j >= 0 && j < n ? in[j] : 0;
    out[i] = sum;
}

// Its blocks take uneven times, so each device seems to have a speed of its own.
__global__ void blur(const float* in, float* out, int h, int w, int radius, int dawdle) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= w || y >= h) return;
    if (x == 0 && threadIdx.y == 0) __nanosleep(blockIdx.y * dawdle % 1000 * 1000);
    float sum = out[y * w + x];
    for (int j = max(y - radius, 0); j <= min(y + radius, h - 1); j++) sum += 0.1f * in[j * w + x];
    out[y * w + x] = sum;
}

__global__ void coordinates(int4* out) {
    size_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int threads = blockDim.x * blockDim.y * blockDim.z;
    out[block * threads + thread] = make_int4(blockIdx.x, blockIdx.y, blockIdx.z, gridDim.z);
}

__global__ void scale_strided(float* x, float a, size_t n) {
    INDEX;
    for (; i < n; i += STRIDE) x[i] *= a;
}

__global__ void scatter(const int* where, const unsigned char* what, unsigned char* out, int n) {
    INDEX;
    if (i < n) out[where[i]] = what[i];
}

__global__ void gather(const int* where, const int* in, int* out, int n) {
    INDEX;
    if (i < n) out[i] = in[where[i]];
}

__global__ void find_any(const int* x, int* found, int n) {
    INDEX;
    if (i < n && x[i]) *found = x[i];
}

__global__ void interior(const int* in, int* out, int n) {
    INDEX;
    if (i + 2 < n) out[i + 1] = in[i] + in[i + 1] + in[i + 2];
}

__global__ void pairs(int* x, int n) {
    INDEX;
    if (2 * i + 1 < n) x[2 * i] += x[2 * i + 1];
}

__global__ void row_sums(const int* in, int* sums, int w) {
    for (int x = threadIdx.x; x < w; x += blockDim.x) atomicAdd(&sums[blockIdx.x], in[blockIdx.x * w + x]);
}

__global__ void extremes(const int* x, int* low, int* high, double* total, int n) {
    INDEX;
    if (i < n) atomicMin(low, x[i]), atomicMax(high, x[i]), atomicAdd(total, (double)x[i]);
}

__global__ void slow_count(int* counts, int milliseconds) {
    for (int k = 0; k < milliseconds; k++) __nanosleep(1000000);
    counts[blockIdx.x] += 1;
}
