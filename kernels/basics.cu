__device__ long long thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void fill(T *out, T value, long long n) {
    long long i = thread_index();
    if (i < n) out[i] = value;
}

extern "C" __global__ void copy(const T *x, T *out, long long n) {
    long long i = thread_index();
    if (i < n) out[i] = x[i];
}

extern "C" __global__ void tile(T *out, const T *row, long long width, long long n) {
    long long i = thread_index();
    if (i < n) out[i] = row[i % width];
}

extern "C" __global__ void axpy(T a, const T *x, T *y, long long n) {
    long long i = thread_index();
    if (i < n) y[i] += a * x[i];
}
