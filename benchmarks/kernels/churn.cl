kernel void churn(global float *x, int rounds, long n) {
    long i = get_global_id(0);
    if (i >= n) return;
    float value = x[i];
    for (int round = 0; round < rounds; round++) value = value * value * 0.5f + 0.25f;
    x[i] = value;
}
