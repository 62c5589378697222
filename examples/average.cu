// The mean of two matrices. Bytes are widened first, so 200 and 100 give 150.
template <class T>
__global__ void average(const T* a, const T* b, T* mean, int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    size_t i = (size_t)y * width + x;
    mean[i] = (a[i] + b[i]) / 2;
}
