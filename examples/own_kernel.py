"""A CUDA kernel of your own, with shared memory and atomics: a histogram of bytes. It needs no GPU."""

import numpy as np

import arax_client as arax

SOURCE = """
__global__ void histogram(const unsigned char *data, long n, unsigned *counts) {
    __shared__ unsigned mine[256];
    mine[threadIdx.x] = 0;
    __syncthreads();
    for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        atomicAdd(&mine[data[i]], 1);
    __syncthreads();
    atomicAdd(&counts[threadIdx.x], mine[threadIdx.x]);
}
"""

data = np.random.default_rng(0).integers(0, 256, 1_000_000, np.uint8)
counts = arax.zeros(256, np.uint32)
histogram = arax.RawKernel(SOURCE, "histogram")
task = histogram((64,), (256,), (arax.asarray(data), data.size, counts))

assert np.array_equal(counts.get(), np.bincount(data))
print(f"counted {data.size:,} bytes on {task.device}")
