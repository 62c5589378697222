// A kernel with the parameters that a user declared for a binary. Debug information describes a
// struct only where code needs its layout, so each pointer is stepped once.
__device__ const volatile void* stepped;

template <class T>
__device__ void step(const T&) {}
__device__ void step(void*) {}
__device__ void step(const void*) {}
template <class T>
__device__ void step(T* pointer) {
    stepped = pointer + 1;
    step(*pointer);
}

template <class... Parameters>
__device__ void step_each(void (*)(Parameters...)) {
    (step(*(Parameters*)stepped), ...);
}

__device__ void prototype(PARAMETERS) {}
__global__ void declared(PARAMETERS) { step_each(prototype); }
