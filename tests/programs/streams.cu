// Streams, events and threads. A host function that waits to be let go holds its stream for certain.
#include <atomic>
#include <thread>

#include "checks.h"

__global__ void add(int *data, int value) { data[blockIdx.x * blockDim.x + threadIdx.x] += value; }
__global__ void churn(unsigned *out, int rounds) {
    unsigned value = *out;
    for (int i = 0; i < rounds; i++) value = value * 1664525 + (value >> 7) + i;
    *out = value;
}

struct Gate {
    std::atomic<bool> is_open{false};
    explicit Gate(cudaStream_t stream) {
        OK(cudaLaunchHostFunc(stream, [](void *gate) { while (!((Gate *)gate)->is_open) usleep(100); }, this));
    }
    ~Gate() { is_open = true; OK(cudaDeviceSynchronize()); }
};

static cudaStream_t new_stream(unsigned flags = 0) {
    cudaStream_t stream;
    OK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

static cudaEvent_t recorded(cudaStream_t stream) {
    cudaEvent_t event;
    OK(cudaEventCreate(&event));
    OK(cudaEventRecord(event, stream));
    return event;
}

// Whether work in the second stream is held up by the first.
static bool waits_for(cudaStream_t first, cudaStream_t second, bool through_event, bool expected) {
    int *data = zeros<int>(1);
    add<<<1, 1>>>(data, 1);
    OK(cudaDeviceSynchronize());
    Gate gate(first);
    if (through_event) OK(cudaStreamWaitEvent(second, recorded(first)));
    add<<<1, 1, 0, second>>>(data, 1);
    if (expected) usleep(30000); else OK(cudaStreamSynchronize(second));
    return cudaStreamQuery(second) == cudaErrorNotReady;
}

CASE(default_stream_rules) {
    cudaStream_t one = new_stream(), other = new_stream(), apart = new_stream(cudaStreamNonBlocking);
    struct { cudaStream_t first, second; bool through_event, waits; } rules[] = {
        {one, one, false, true},
        {one, cudaStreamLegacy, false, true},
        {cudaStreamLegacy, one, false, true},
        {cudaStreamPerThread, cudaStreamLegacy, false, true},
        {one, other, false, false},
        {one, cudaStreamPerThread, false, false},
        {apart, cudaStreamLegacy, false, false},
        {cudaStreamLegacy, apart, false, false},
        {one, other, true, true},
        {apart, cudaStreamLegacy, true, true},
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
        {one, 0, false, false},
#else
        {one, 0, false, true},
#endif
    };
    for (auto rule : rules) CHECK(waits_for(rule.first, rule.second, rule.through_event, rule.waits) == rule.waits);
    OK(cudaGetLastError());
}

CASE(asynchronous_copies) {
    const int count = 1 << 16;
    int *in, *out, *data = zeros<int>(count);
    cudaStream_t stream = new_stream();
    OK(cudaMallocHost(&in, 4 * count));
    OK(cudaMallocHost(&out, 4 * count));
    in[count - 1] = out[count - 1] = 0;
    {
        Gate gate(stream);
        OK(cudaMemcpyAsync(data, in, 4 * count, cudaMemcpyHostToDevice, stream));
        OK(cudaMemcpyAsync(data, in + count - 1, 4, cudaMemcpyHostToDevice, stream));
        add<<<count / 64, 64, 0, stream>>>(data, 1);
        OK(cudaMemcpyAsync(out, data, 4 * count, cudaMemcpyDeviceToHost, stream));
        add<<<count / 64, 64, 0, stream>>>(data, 1);
        OK(cudaStreamDestroy(stream));
        in[count - 1] = 5;  // nothing has been copied yet
    }
    CHECK(out[0] == 6 && out[count - 1] == 6 && fetch(data) == 7);
    GIVES(cudaErrorInvalidResourceHandle, cudaStreamSynchronize(stream));
}

CASE(callbacks) {
    int *shared;
    cudaStream_t stream = new_stream();
    OK(cudaMallocManaged(&shared, 4));
    *shared = 0;
    auto times_ten = [](cudaStream_t, cudaError_t status, void *data) { *(int *)data *= status ? 0 : 10; };
    for (int digit = 1; digit <= 3; digit++) {
        OK(cudaStreamAddCallback(stream, times_ten, shared, 0));
        add<<<1, 1, 0, stream>>>(shared, digit);
    }
    OK(cudaEventSynchronize(recorded(stream)));
    CHECK(*shared == 123);
}

CASE(event_times) {
    unsigned *data = zeros<unsigned>(1);
    float held, idle, first, second;
    churn<<<1, 1>>>(data, 1);
    OK(cudaDeviceSynchronize());
    auto began = std::chrono::steady_clock::now();
    cudaEvent_t start = recorded(0), opened, never;
    {
        Gate gate(0);
        opened = recorded(0);
        GIVES(cudaErrorNotReady, cudaEventQuery(opened));
        GIVES(cudaErrorNotReady, cudaEventElapsedTime(&held, start, opened));
        usleep(20000);
    }
    usleep(20000);
    cudaEvent_t later = recorded(0);
    churn<<<1, 1>>>(data, 5000000);
    cudaEvent_t middle = recorded(0);
    churn<<<1, 1>>>(data, 5000000);
    cudaEvent_t end = recorded(0);
    OK(cudaEventSynchronize(end));
    OK(cudaEventElapsedTime(&held, start, opened));
    OK(cudaEventElapsedTime(&idle, start, later));
    OK(cudaEventElapsedTime(&first, later, middle));
    OK(cudaEventElapsedTime(&second, middle, end));
    std::chrono::duration<float, std::milli> wall = std::chrono::steady_clock::now() - began;
    CHECK(held >= 20 && idle >= 40 && first > 1 && second > 1 && idle + first + second <= wall.count());
    OK(cudaEventCreate(&never));
    GIVES(cudaErrorInvalidResourceHandle, cudaEventElapsedTime(&held, start, never));
    OK(cudaEventDestroy(start));
    GIVES(cudaErrorInvalidResourceHandle, cudaEventRecord(start));
}

CASE(threads) {
    int *common = zeros<int>(1);
    std::vector<std::thread> threads;
    GIVES(cudaErrorInvalidDevice, cudaSetDevice(3));
    for (int number = 0; number < 6; number++)
        threads.emplace_back([=] {
            cudaStream_t choices[] = {0, cudaStreamPerThread, new_stream()}, stream = choices[number % 3];
            int *own = zeros<int>(2048), *managed;
            std::vector<int> host(2048);
            OK(cudaMallocManaged(&managed, 4));
            *managed = 0;
            for (int turn = 1; turn <= 50; turn++) {
                add<<<32, 64, 0, stream>>>(own, number);
                add<<<1, 1, 0, stream>>>(managed, 1);
                add<<<1, 1>>>(common, 1);
                OK(cudaMemcpyAsync(host.data(), own, 8192, cudaMemcpyDeviceToHost, stream));
                OK(cudaStreamSynchronize(stream));
                CHECK(host[2047] == turn * number && (*managed)++ == 2 * turn - 1);
            }
            OK(cudaFree(own));
            OK(cudaGetLastError());
        });
    for (auto &thread : threads) thread.join();
    GIVES(cudaErrorInvalidDevice, cudaGetLastError());
    CHECK(fetch(common) == 300);
}
