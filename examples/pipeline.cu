#include "greyscale.cu"

// The mean of each 3 x 3 neighbourhood, with the edges repeated.
__global__ void blur(const unsigned char* in, unsigned char* out, int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    int sum = 0;
    for (int row = y - 1; row <= y + 1; row++)
        for (int column = x - 1; column <= x + 1; column++)
            sum += in[min(max(row, 0), height - 1) * width + min(max(column, 0), width - 1)];
    out[y * width + x] = sum / 9;
}

__global__ void histogram(const unsigned char* in, unsigned* counts, size_t pixels) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < pixels) atomicAdd(&counts[in[i]], 1);
}
