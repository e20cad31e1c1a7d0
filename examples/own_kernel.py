"""A kernel of your own in OpenCL C, with local memory: a histogram of bytes."""

import numpy as np

import arax_client as arax

SOURCE = """
kernel void histogram(global const uchar *data, long n, global uint *counts, local uint *mine) {
    int bin = get_local_id(0);
    mine[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (long i = get_global_id(0); i < n; i += get_global_size(0)) atomic_inc(&mine[data[i]]);
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_add(&counts[bin], mine[bin]);
}
"""

data = np.random.default_rng(0).integers(0, 256, 1_000_000, np.uint8)
counts = arax.zeros(256, np.uint32)
histogram = arax.OpenCLKernel(SOURCE, "histogram")
task = histogram((64,), (256,), (arax.asarray(data), data.size, counts, arax.LocalMemory(256 * 4)))

assert np.array_equal(counts.get(), np.bincount(data))
print(f"counted {data.size:,} bytes on {task.device}")
