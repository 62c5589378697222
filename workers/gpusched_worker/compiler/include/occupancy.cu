// For blocks of 32, 64, ... 1024 threads: how many fit a multiprocessor, and what limits them.
#define INT_MAX 0x7fffffff
#include "calculator"

struct Table {
    unsigned char rows[32][2];
};

constexpr Table calculate() {
    cudaOccDeviceProp device;
    device.computeMajor = ARCHITECTURE / 10;
    device.computeMinor = ARCHITECTURE % 10;
    device.maxThreadsPerBlock = 1024;
    device.maxThreadsPerMultiprocessor = RESIDENT_THREADS;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.warpSize = 32;
    device.numSms = 1;
    device.reservedSharedMemPerBlock = ARCHITECTURE >= 80 ? 1024 : 0;
    device.sharedMemPerBlock = 48 << 10;
    device.sharedMemPerMultiprocessor = PROCESSOR_SHARED;
    device.sharedMemPerBlockOptin = PROCESSOR_SHARED - device.reservedSharedMemPerBlock;

    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = 1024;
    kernel.numRegs = REGISTERS;
    kernel.sharedSizeBytes = STATIC_SHARED;
    kernel.numBlockBarriers = 1;

    cudaOccDeviceState state;
    Table table{};
    for (int row = 0; row < 32; row++) {
        cudaOccResult result{};
        cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, 32 * (row + 1), 0);
        table.rows[row][0] = result.activeBlocksPerMultiprocessor;
        table.rows[row][1] = result.limitingFactors;
    }
    return table;
}

__device__ constinit Table occupancy = calculate();
