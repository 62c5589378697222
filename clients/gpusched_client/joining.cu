// Joins what two workers wrote to their own copies of one array. All take the same parameters.

// Takes the elements that differ from the original, which is all zeros where it is null.
template <class T>
__global__ void merge(T* into, const T* from, const T* original, size_t count) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < count && from[i] != (original ? original[i] : T(0))) into[i] = from[i];
}

enum Reduction { SUM, MIN, MAX };

template <class T, Reduction reduction>
__global__ void reduce(T* into, const T* from, const T*, size_t count) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= count) return;
    T a = into[i], b = from[i];
    if (reduction != SUM) into[i] = (reduction == MIN ? b < a : a < b) ? b : a;
    else if (b != T(0)) into[i] = a + b;  // the others may be no such numbers at all
}
