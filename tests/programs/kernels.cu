// Launches, symbols, device queries and errors.
#include <assert.h>

#include "checks.h"

struct Span { int *data; int count; };
struct Odd { char tag; double value; short more[3]; };

__constant__ int weights[4] = {1, 2, 3, 4};
__device__ int counter = 7;
__device__ int *stored;

__global__ void set(int *out, int index, int value) { out[index] = value; }
__global__ void get(int *out, const int *in, int index) { *out = in[index]; }
__global__ void mixed(double *out, char c, Odd odd, bool yes, float4 v, short s, const int *optional) {
    *out = c + odd.tag + odd.value + odd.more[2] + yes + v.w + s + (optional ? *optional : 1000);
}
__global__ void through_struct(Span span) { span.data[threadIdx.x] = span.count; }
__global__ void through_table(int **rows) { rows[blockIdx.x][threadIdx.x] = blockIdx.x + 1; }
__global__ void through_symbol() { *stored += 1; }
__global__ void distance(long *out, int *first, int *last) { *out = last - first; }
extern "C" __global__ void untyped(long *out, size_t value, const long *more) { *out = value + (more ? *more : 0); }
template <class T> __global__ void twice(T *value) { *value = 2 * *value + 1; }
__global__ void weigh(int *out) { atomicAdd(&counter, 1); atomicAdd(out, weights[threadIdx.x]); }
__global__ void number(int *out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int index = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    out[index] = index;
}
__global__ void __launch_bounds__(128) reverse(int *data) {
    extern __shared__ int dynamic[];
    __shared__ int fixed[128];
    dynamic[threadIdx.x] = data[threadIdx.x];
    fixed[threadIdx.x] = threadIdx.x;
    __syncthreads();
    data[threadIdx.x] = dynamic[fixed[blockDim.x - 1 - threadIdx.x]];
}
__global__ void say(int value) { printf("device %d\n", value); }
__global__ void insist(int value) { assert(value == 1); }

CASE(arguments) {
    double *out = zeros<double>(1);
    mixed<<<1, 1>>>(out, -1, Odd{2, 0.5, {0, 0, 30}}, true, make_float4(0, 0, 0, 4), -300, nullptr);
    CHECK(fetch(out) == 736.5);
    twice<<<1, 1>>>(out);
    CHECK(fetch(out) == 1474);
    long *sum = zeros<long>(2);
    untyped<<<1, 1>>>(sum, 5, nullptr);
    untyped<<<1, 1>>>(sum + 1, 6, sum);
    CHECK(fetch(sum + 1) == 11);
}

CASE(geometry) {
    std::vector<int> host(2 * 3 * 4 * 5 * 3 * 2);
    int *data = zeros<int>(host.size());
    void *values[] = {&data};
    OK(cudaLaunchKernel((void *)number, dim3(2, 3, 4), dim3(5, 3, 2), values, 0, 0));
    OK(cudaMemcpy(host.data(), data, 4 * host.size(), cudaMemcpyDefault));
    for (int i = 0; i < host.size(); i++) CHECK(host[i] == i);
    cudaLaunchConfig_t config = {1, 64, 256};
    OK(cudaLaunchKernelEx(&config, reverse, data));
    CHECK(fetch(data) == 63);
}

static int launch_inside_arguments(int *data) {
    number<<<1, 8>>>(data);
    return 42;
}

CASE(nested_launches) {
    int *data = zeros<int>(8);
    set<<<1, 1>>>(data, 0, launch_inside_arguments(data));
    CHECK(fetch(data) == 42 && fetch(data + 7) == 7);
}

CASE(pointers) {
    int *data = zeros<int>(100), *other = zeros<int>(8);
    set<<<1, 1>>>(data + 50, -10, 1);
    set<<<1, 1>>>(data + 100, -1, 2);
    set<<<1, 1>>>(data - 5, 6, 3);
    CHECK(fetch(data + 40) == 1 && fetch(data + 99) == 2 && fetch(data + 1) == 3);
    long *length = zeros<long>(1);
    distance<<<1, 1>>>(length, data + 3, data + 100);
    CHECK(fetch(length) == 97);
    through_struct<<<1, 4>>>(Span{data + 10, 4});
    CHECK(fetch(data + 13) == 4 && fetch(data + 14) == 0);
    int *rows[] = {other, data + 20}, **table = zeros<int *>(2);
    OK(cudaMemcpy(table, rows, sizeof rows, cudaMemcpyHostToDevice));
    through_table<<<2, 8>>>(table);
    CHECK(fetch(other + 7) == 1 && fetch(data + 27) == 2);
    OK(cudaMemcpyToSymbol(stored, &other, sizeof other));
    through_symbol<<<1, 1>>>();
    CHECK(fetch(other) == 2);
}

CASE(symbols) {
    int *sum = zeros<int>(1), changed[] = {30, 40}, seen, *address;
    size_t size;
    weigh<<<1, 4>>>(sum);
    OK(cudaMemcpyToSymbol(weights, changed, sizeof changed, 8));
    weigh<<<1, 4>>>(sum);
    CHECK(fetch(sum) == 10 + 73);
    OK(cudaMemcpyFromSymbol(&seen, counter, 4));
    CHECK(seen == 15);
    OK(cudaGetSymbolAddress((void **)&address, counter));
    OK(cudaGetSymbolSize(&size, weights));
    set<<<1, 1>>>(address, 0, -1);
    OK(cudaMemcpyFromSymbolAsync(sum, counter, 4, 0, cudaMemcpyDeviceToDevice));
    CHECK(fetch(sum) == -1 && size == 16);
    GIVES(cudaErrorInvalidValue, cudaMemcpyToSymbol(weights, changed, 8, 12));
    GIVES(cudaErrorInvalidSymbol, cudaMemcpyToSymbol(seen, changed, 4));
    GIVES(cudaErrorInvalidValue, cudaFree(address));
    OK(cudaDeviceReset());
    OK(cudaMemcpyFromSymbol(&seen, counter, 4));
    CHECK(seen == 7);
}

CASE(properties) {
    int count, value, blocks, threads;
    cudaDeviceProp p;
    cudaFuncAttributes f;
    OK(cudaGetDeviceCount(&count));
    OK(cudaGetDeviceProperties(&p, 0));
    CHECK(count == 1 && std::string(p.name).find("Arax") == 0 && p.major >= 7 && p.multiProcessorCount >= 1);
    std::map<cudaDeviceAttr, size_t> same = {
        {cudaDevAttrWarpSize, 32},
        {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
        {cudaDevAttrMaxBlockDimZ, p.maxThreadsDim[2]},
        {cudaDevAttrMaxGridDimY, 65535},
        {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
        {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
        {cudaDevAttrComputeCapabilityMinor, p.minor},
        {cudaDevAttrManagedMemory, 1},
        {cudaDevAttrCooperativeLaunch, 0},
    };
    for (auto [attribute, wanted] : same) {
        OK(cudaDeviceGetAttribute(&value, attribute, 0));
        CHECK(value == wanted);
    }
    OK(cudaFuncGetAttributes(&f, reverse));
    CHECK(f.sharedSizeBytes == 512 && f.maxThreadsPerBlock == 128 && f.ptxVersion == 75);
    OK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, reverse));
    CHECK(threads == 128 && blocks >= p.multiProcessorCount);
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, reverse, 256, 0));
    CHECK(blocks == 0);
    OK(cudaRuntimeGetVersion(&value));
    CHECK(value / 1000 == CUDART_VERSION / 1000);
    GIVES(cudaErrorInvalidDevice, cudaSetDevice(1));
    CHECK(cudaCreateChannelDesc<short2>().y == 16);
}

CASE(refused_launches) {
    int *data = zeros<int>(256);
    cudaDeviceProp p;
    OK(cudaGetDeviceProperties(&p, 0));
    number<<<0, 1>>>(data);
    GIVES(cudaErrorInvalidConfiguration, cudaPeekAtLastError());
    GIVES(cudaErrorInvalidConfiguration, cudaGetLastError());
    OK(cudaGetLastError());
    number<<<1, 2048>>>(data);
    GIVES(cudaErrorInvalidConfiguration, cudaGetLastError());
    reverse<<<1, 1, p.sharedMemPerBlock>>>(data);
    GIVES(cudaErrorInvalidValue, cudaGetLastError());
    int most = p.sharedMemPerBlockOptin - 512;
    GIVES(cudaErrorInvalidValue, cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, most + 1));
    OK(cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    cudaGetLastError();
    reverse<<<1, 1, most>>>(data);
    OK(cudaGetLastError());
    number<<<1, 1, 0, (cudaStream_t)12345>>>(data);
    GIVES(cudaErrorInvalidResourceHandle, cudaGetLastError());
    GIVES(cudaErrorInvalidDeviceFunction, cudaLaunchKernel((void *)puts, 1, 1, nullptr, 0, 0));
    OK(cudaDeviceSynchronize());
    CHECK(std::string(cudaGetErrorString(cudaErrorMemoryAllocation)) == "out of memory");
    CHECK(std::string(cudaGetErrorName(cudaErrorNotReady)) == "cudaErrorNotReady");
}

CASE(printing) {
    printf("before\n");
    say<<<1, 2>>>(5);
    OK(cudaDeviceSynchronize());
    printf("after\n");
}

CASE(stray_loads) {
    int *data = zeros<int>(10), *out = zeros<int>(1);
    for (int index = 10; index < 13; index++) {
        set<<<1, 1>>>(out, 0, 9);
        get<<<1, 1>>>(out, data, index);
        CHECK(fetch(out) == 0);
    }
}

CASE(stray_store) {
    int *data = zeros<int>(10), value;
    set<<<1, 1>>>(data, 10, 1);
    OK(cudaGetLastError());
    GIVES(cudaErrorIllegalAddress, cudaDeviceSynchronize());
    GIVES(cudaErrorIllegalAddress, cudaMemcpy(&value, data, 4, cudaMemcpyDeviceToHost));
    GIVES(cudaErrorIllegalAddress, cudaMalloc(&data, 4));
    GIVES(cudaErrorIllegalAddress, cudaGetLastError());
    OK(cudaDeviceReset());
    CHECK(fetch(zeros<int>(1)) == 0);
}

CASE(store_to_host) {
    int value = 0, *unrelated = zeros<int>(1);
    set<<<1, 1>>>(&value, 0, 1);
    GIVES(cudaErrorIllegalAddress, cudaMemcpy(&value, unrelated, 4, cudaMemcpyDeviceToHost));
}

CASE(store_after_free) {
    int *data = zeros<int>(10);
    set<<<1, 1>>>(data, 0, 1);
    OK(cudaFree(data));
    set<<<1, 1>>>(data, 0, 1);
    GIVES(cudaErrorIllegalAddress, cudaDeviceSynchronize());
}

CASE(assertion) {
    insist<<<1, 1>>>(2);
    GIVES(cudaErrorAssert, cudaDeviceSynchronize());
}

CASE(unsupported) {
    cudaGraph_t graph;
    for (int i = 0; i < 3; i++) GIVES(cudaErrorNotSupported, cudaGraphCreate(&graph, 0));
    GIVES(cudaErrorNotSupported, cudaGetLastError());
    GIVES(cudaErrorNotSupported, cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
    CHECK(fetch(zeros<int>(1)) == 0);
}
