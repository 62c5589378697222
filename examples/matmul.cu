// c = a b, where a is m by k and b is k by n. A block of TILE by TILE threads makes one tile of c.
constexpr int TILE = 16;

__global__ void matmul(const float* a, const float* b, float* c, int m, int k, int n) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0;
    for (int first = 0; first < k; first += TILE) {
        left[y][x] = row < m && first + x < k ? a[(size_t)row * k + first + x] : 0;
        right[y][x] = first + y < k && column < n ? b[(size_t)(first + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < TILE; i++) sum += left[y][i] * right[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[(size_t)row * n + column] = sum;
}
