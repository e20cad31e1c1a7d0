// For CUDA 12's headers, which rename calls and have more device properties than 13's.
#include <cuda_runtime_api.h>
#include <stdio.h>

int main(void) {
    struct cudaDeviceProp p;
    int version;
    char *data, byte;
    if (cudaRuntimeGetVersion(&version) || cudaGetDeviceProperties(&p, 0) || cudaMalloc((void **)&data, 4) ||
        cudaMemset(data, 7, 4) || cudaMemcpy(&byte, data + 3, 1, cudaMemcpyDeviceToHost))
        return 1;
    printf("%d %d %d %d %d\n", version / 1000, p.warpSize, p.deviceOverlap, p.managedMemory, byte);
}
