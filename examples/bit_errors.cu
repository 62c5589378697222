// Sends random BPSK bits through Gaussian noise, and counts those that arrive flipped.
#include <curand_kernel.h>

__global__ void count_errors(float noise, int bits, unsigned long long seed, unsigned* errors) {
    curandStatePhilox4_32_10_t random;
    curand_init(seed, blockIdx.x * blockDim.x + threadIdx.x, 0, &random);
    unsigned flipped = 0;
    for (int bit = 0; bit < bits; bit++) {
        float sent = curand(&random) & 1 ? 1.0f : -1.0f;
        flipped += sent * (sent + noise * curand_normal(&random)) < 0;
    }
    atomicAdd(errors, flipped);
}
