extern "C" __global__ void churn(float *x, int rounds, long long n) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float value = x[i];
    for (int round = 0; round < rounds; round++) value = value * value * 0.5f + 0.25f;
    x[i] = value;
}
