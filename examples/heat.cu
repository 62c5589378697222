// One explicit step of the heat equation. The edges keep their temperatures.
__global__ void step(const float* now, float* next, int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    size_t i = (size_t)y * width + x;
    bool is_edge = x == 0 || y == 0 || x == width - 1 || y == height - 1;
    next[i] = is_edge ? now[i] : (now[i - 1] + now[i + 1] + now[i - width] + now[i + width]) / 4;
}
