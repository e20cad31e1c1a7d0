__device__ int total = 3;
__global__ void add(int value) { total += value; }

extern "C" int add_to_total(int value) {
    add<<<1, 1>>>(value);
    cudaMemcpyFromSymbol(&value, total, 4);
    return value;
}
