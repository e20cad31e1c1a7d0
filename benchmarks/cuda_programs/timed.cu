// timed CASE SIZE REPEATS: prints the seconds that one repetition takes.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

typedef float T;
#include "../kernels/axpy.cu"
#include "../kernels/churn.cu"

const int BLOCK = 256, ROUNDS = 500, BURST = 200;

__global__ void tiny(float *out, const float *in, float scale, int count) {
    if (threadIdx.x < count) out[threadIdx.x] = scale * in[threadIdx.x];
}

template <class Action> double median_seconds(int repeats, Action action) {
    std::vector<double> times;
    for (int i = 0; i < repeats; i++) {
        auto start = std::chrono::steady_clock::now();
        action();
        times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
        if (cudaError_t error = cudaDeviceSynchronize()) exit(error);
    }
    std::sort(times.begin(), times.end());
    return times[repeats / 2];
}

int main(int argc, char **argv) {
    if (argc < 4) return 0;
    std::string name = argv[1];
    long size = atol(argv[2]), repeats = atol(argv[3]), bytes = size * sizeof(float);
    std::vector<float> source(size, 1), result(size, 1);
    float *data, *other;
    cudaMalloc(&data, bytes);
    cudaMalloc(&other, bytes);
    auto upload = [&] { cudaMemcpy(data, source.data(), bytes, cudaMemcpyHostToDevice); };
    auto download = [&] { cudaMemcpy(result.data(), data, bytes, cudaMemcpyDeviceToHost); };
    upload();
    double seconds = median_seconds(repeats, [&] {
        if (name == "launch")
            for (int i = 0; i < BURST; i++) tiny<<<1, 32>>>(other, data, 2, size);
        if (name == "memcpy") memcpy(result.data(), source.data(), bytes);
        if (name == "upload") upload();
        if (name == "download") download();
        if (name == "compute") {
            churn<<<size / BLOCK, BLOCK>>>(data, ROUNDS, size);
            cudaDeviceSynchronize();
        }
        if (name == "transfer") {
            upload();
            axpy<<<size / BLOCK, BLOCK>>>(1, data, data, size);
            download();
        }
    });
    printf("%g\n", name == "launch" ? seconds / BURST : seconds);
    return cudaGetLastError() || result.back() != (name == "transfer" ? 2 : 1);
}
