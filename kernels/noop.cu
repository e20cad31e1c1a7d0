extern "C" __global__ void noop() {}
