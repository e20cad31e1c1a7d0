kernel void axpy(T a, global const T *x, global T *y, long n) {
    long i = get_global_id(0);
    if (i < n) y[i] += a * x[i];
}
