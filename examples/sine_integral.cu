// The midpoint rule for sin(t) / t. Each block adds up its share in shared memory.
constexpr int THREADS = 256;

__global__ void integrate(double start, double end, int steps, double* total) {
    __shared__ double sums[THREADS];
    double width = (end - start) / steps, sum = 0;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < steps; i += gridDim.x * THREADS) {
        double t = start + (i + 0.5) * width;
        sum += sin(t) / t;
    }
    sums[threadIdx.x] = sum * width;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(total, sums[0]);
}
