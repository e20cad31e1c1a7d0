// Carries out the copies and fills on its input, and then writes out every allocation.
#include <iostream>

#include "checks.h"

const size_t SIZE = 24000;

__global__ void increment(char *data, int count) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) data[index] += 1;
}

CASE(script) {
    std::vector<char> pageable(SIZE), registered(SIZE), result(SIZE);
    char *memory[6] = {pageable.data(), registered.data()};
    cudaStream_t streams[3] = {};
    OK(cudaHostRegister(memory[1], SIZE, 0));
    OK(cudaMallocHost(&memory[2], SIZE));
    OK(cudaMallocManaged(&memory[3], SIZE));
    for (int i = 4; i < 6; i++) OK(cudaMalloc(&memory[i], SIZE));
    for (int i = 1; i < 3; i++) OK(cudaStreamCreate(&streams[i]));
    for (int i = 0; i < 6; i++) {
        for (size_t at = 0; at < SIZE; at++) result[at] = at % 251 + 40 * i;
        OK(cudaMemcpy(memory[i], result.data(), SIZE, cudaMemcpyDefault));
    }
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    std::string what;
    size_t mode, to, to_at, to_pitch, from, from_at, from_pitch, width, rows, slices;
    while (std::cin >> what >> mode >> to >> to_at >> to_pitch >> from >> from_at >> from_pitch >> width >> rows >> slices) {
        bool waits = mode == 3;
        cudaStream_t stream = streams[mode % 3];
        char *target = memory[to] + to_at, *source = memory[from] + from_at;
        cudaMemcpy3DParms box = {};
        box.dstPtr = {target, to_pitch, width, rows + 1}, box.srcPtr = {source, from_pitch, width, rows + 1};
        box.extent = {width, rows, slices}, box.kind = cudaMemcpyDefault;
        OK(cudaStreamWaitEvent(stream, event));
        if (what == "increment")
            increment<<<width / 64 + 1, 64, 0, stream>>>(target, width);
        else if (what == "copy" && slices > 1)
            OK(waits ? cudaMemcpy3D(&box) : cudaMemcpy3DAsync(&box, stream));
        else if (what == "copy" && rows > 1)
            OK(waits ? cudaMemcpy2D(target, to_pitch, source, from_pitch, width, rows, box.kind)
                     : cudaMemcpy2DAsync(target, to_pitch, source, from_pitch, width, rows, box.kind, stream));
        else if (what == "copy")
            OK(waits ? cudaMemcpy(target, source, width, box.kind) : cudaMemcpyAsync(target, source, width, box.kind, stream));
        else if (slices > 1)
            OK(waits ? cudaMemset3D(box.dstPtr, from_at, box.extent) : cudaMemset3DAsync(box.dstPtr, from_at, box.extent, stream));
        else if (rows > 1)
            OK(waits ? cudaMemset2D(target, to_pitch, from_at, width, rows)
                     : cudaMemset2DAsync(target, to_pitch, from_at, width, rows, stream));
        else
            OK(waits ? cudaMemset(target, from_at, width) : cudaMemsetAsync(target, from_at, width, stream));
        OK(cudaEventRecord(event, stream));
    }
    OK(cudaEventSynchronize(event));
    for (int i = 0; i < 4; i++) fwrite(memory[i], 1, SIZE, stdout);
    for (int i = 4; i < 6; i++) {
        OK(cudaMemcpy(result.data(), memory[i], SIZE, cudaMemcpyDeviceToHost));
        fwrite(result.data(), 1, SIZE, stdout);
    }
}
