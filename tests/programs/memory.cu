// Allocation, and memory that both the host and kernels use.
#include "checks.h"

struct Span { int *data; };
struct Node { Node *next; int value; };

__managed__ int total = 5;
__managed__ int table[2000];

__global__ void add(int *data, int value) { data[blockIdx.x * blockDim.x + threadIdx.x] += value; }
__global__ void add_through(Span span) { span.data[threadIdx.x] += 1; }
__global__ void walk(Node *node) { for (; node; node = node->next) total += node->value++; }
__global__ void tally() { atomicAdd(&total, table[1999 - threadIdx.x]); }

static cudaMemoryType type_of(const void *pointer) {
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.type;
}

// The host and kernels take turns.
static void take_turns(int *host, int *device, int count) {
    for (int i = 0; i < count; i++) host[i] = i;
    for (int turn = 0; turn < 3; turn++) {
        add<<<count / 4, 4>>>(device, 10);
        add<<<1, 1>>>(device + 1, 1);
        OK(turn % 2 ? cudaDeviceSynchronize() : cudaStreamSynchronize(0));
        CHECK(host[0] == 110 * turn + 10 && host[1] == 11 * turn + 12 && host[count - 1] == count + 10 * turn + 9);
        host[0] += 100;
    }
}

CASE(managed) {
    for (int count : {4, 1 << 20}) {
        int *data;
        OK(cudaMallocManaged(&data, 4 * count));
        take_turns(data, data, count);
        CHECK(type_of(data + 1) == cudaMemoryTypeManaged);
        OK(cudaMemPrefetchAsync(data, 4 * count, {cudaMemLocationTypeDevice, 0}, 0));
        add<<<1, 1>>>(data, 1);
        OK(cudaMemset(data + 1, 0, 8));
        CHECK(data[0] == 331 && data[2] == 0);
        OK(cudaFree(data));
    }
}

CASE(managed_list) {
    Node *head = nullptr;
    for (int i = 1; i <= 10; i++) {
        Node *node;
        OK(cudaMallocManaged(&node, sizeof(Node)));
        *node = {head, i};
        head = node;
    }
    walk<<<1, 1>>>(head);
    OK(cudaDeviceSynchronize());
    CHECK(total == 60 && head->next->value == 10);
}

CASE(managed_variables) {
    CHECK(total == 5);
    table[1999] = 30, table[1998] = 7;
    tally<<<1, 2>>>();
    OK(cudaDeviceSynchronize());
    CHECK(total == 42);
    int seen;
    OK(cudaMemcpyFromSymbol(&seen, total, 4));
    CHECK(seen == 42);
    OK(cudaDeviceReset());
    CHECK(total == 5);
}

CASE(mapped) {
    int *host, *device;
    unsigned flags;
    OK(cudaHostAlloc(&host, 4000, cudaHostAllocMapped));
    OK(cudaHostGetDevicePointer(&device, host, 0));
    OK(cudaHostGetFlags(&flags, host));
    CHECK(flags == cudaHostAllocMapped && type_of(host) == cudaMemoryTypeHost);
    take_turns(host, device, 1000);
    OK(cudaFreeHost(host));
}

CASE(pinned) {
    int *direct, *in_struct;
    OK(cudaMallocHost(&direct, 4000));
    OK(cudaMallocHost(&in_struct, 16));
    take_turns(direct, direct, 1000);
    in_struct[3] = 8;
    add_through<<<1, 4>>>({in_struct});
    OK(cudaFree(zeros<int>(1)));  // which synchronises
    CHECK(in_struct[3] == 9);
}

CASE(registered) {
    std::vector<int> host(1001);
    int *device;
    GIVES(cudaErrorInvalidValue, cudaHostGetDevicePointer(&device, &host[1], 0));
    OK(cudaHostRegister(&host[0], 4004, cudaHostRegisterMapped));
    GIVES(cudaErrorHostMemoryAlreadyRegistered, cudaHostRegister(&host[9], 4, 0));
    OK(cudaHostGetDevicePointer(&device, &host[1], 0));
    take_turns(&host[1], device, 1000);
    int *copy = zeros<int>(1);
    add<<<1, 1>>>(device, 1);
    host[0] = 77;  // which the kernel leaves alone
    OK(cudaMemcpyAsync(copy, &host[1], 4, cudaMemcpyHostToDevice));
    CHECK(fetch(copy) == 331 && host[1] == 331 && host[0] == 77);
    OK(cudaHostUnregister(&host[0]));
    GIVES(cudaErrorHostMemoryNotRegistered, cudaHostUnregister(&host[0]));
    CHECK(type_of(&host[0]) == cudaMemoryTypeUnregistered);
}

CASE(pitched) {
    char *flat, row[5] = {1, 2, 3, 4, 5};
    size_t pitch;
    cudaPitchedPtr box;
    OK(cudaMallocPitch(&flat, &pitch, 5, 3));
    OK(cudaMalloc3D(&box, {600, 3, 2}));
    CHECK(pitch >= 5 && pitch % 256 == 0 && box.pitch >= 600 && box.ysize == 3);
    OK(cudaMemcpy(flat + 2 * pitch, row, 5, cudaMemcpyHostToDevice));
    OK(cudaMemset3D(box, 7, {600, 3, 2}));
    CHECK(fetch(flat + 2 * pitch + 4) == 5 && fetch((char *)box.ptr + 5 * box.pitch + 599) == 7);
    GIVES(cudaErrorInvalidPitchValue, cudaMemcpy2D(row, 2, flat, pitch, 3, 1, cudaMemcpyDeviceToHost));
}

CASE(refusals) {
    int *data = zeros<int>(4), host[8], *none;
    size_t before, after, all;
    GIVES(cudaErrorInvalidValue, cudaMemcpy(data, host, 20, cudaMemcpyHostToDevice));
    GIVES(cudaErrorInvalidValue, cudaMemcpy(host, data + 1, 16, cudaMemcpyDeviceToHost));
    GIVES(cudaErrorInvalidValue, cudaMemcpy(host, host + 4, 4, cudaMemcpyHostToDevice));
    GIVES(cudaErrorInvalidValue, cudaMemcpy(nullptr, data, 4, cudaMemcpyDeviceToHost));
    GIVES(cudaErrorInvalidMemcpyDirection, cudaMemcpy(data, host, 4, (cudaMemcpyKind)5));
    GIVES(cudaErrorInvalidValue, cudaMemset(host, 0, 4));
    GIVES(cudaErrorInvalidValue, cudaMalloc((void **)nullptr, 4));
    GIVES(cudaErrorInvalidValue, cudaFree(data + 1));
    GIVES(cudaErrorInvalidValue, cudaFreeHost(data));
    GIVES(cudaErrorMemoryAllocation, cudaMalloc(&none, -1));
    GIVES(cudaErrorMemoryAllocation, cudaMallocHost(&none, 1ul << 50));
    OK(cudaMalloc(&none, 0));
    OK(cudaMemcpy(none, host, 0, cudaMemcpyHostToDevice));
    OK(cudaFree(data));
    GIVES(cudaErrorInvalidValue, cudaFree(data));
    GIVES(cudaErrorInvalidValue, cudaMemcpy(host, data, 4, cudaMemcpyDefault));
    OK(cudaMemGetInfo(&before, &all));
    OK(cudaMalloc(&data, all / 2 + 1));
    OK(cudaMemGetInfo(&after, &all));
    CHECK(after < all / 2 + 1 && after < before);
    GIVES(cudaErrorMemoryAllocation, cudaMalloc(&none, all / 2 + 1));
}

CASE(many_allocations) {
    std::vector<int *> all(20000);
    for (auto &each : all) OK(cudaMalloc(&each, 4));
    for (int i = 0; i < all.size(); i += 999) add<<<1, 1>>>(all[i], i);
    for (int i = 0; i < all.size(); i += 999) CHECK(fetch(all[i]) == i);
}

CASE(host_follows_device_pointer) { printf("%d\n", *zeros<int>(1)); }
