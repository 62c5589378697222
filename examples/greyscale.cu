// Luma by ITU-R BT.601.
__global__ void greyscale(const uchar4* rgba, unsigned char* grey, size_t pixels) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= pixels) return;
    uchar4 p = rgba[i];
    grey[i] = (299 * p.x + 587 * p.y + 114 * p.z + 500) / 1000;
}
