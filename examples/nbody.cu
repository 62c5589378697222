// Softened gravity with G = 1. A body's mass is the w of its position.
constexpr float SOFTENING = 0.1f;

__global__ void kick(const float4* positions, float3* velocities, float dt, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float4 own = positions[i];
    float3 v = velocities[i];
    for (int j = 0; j < n; j++) {
        float4 other = positions[j];
        float x = other.x - own.x, y = other.y - own.y, z = other.z - own.z;
        float inverse = rsqrtf(x * x + y * y + z * z + SOFTENING * SOFTENING);
        float pull = dt * other.w * inverse * inverse * inverse;
        v.x += pull * x, v.y += pull * y, v.z += pull * z;
    }
    velocities[i] = v;
}

__global__ void drift(float4* positions, const float3* velocities, float dt, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    positions[i].x += dt * velocities[i].x;
    positions[i].y += dt * velocities[i].y;
    positions[i].z += dt * velocities[i].z;
}
