kernel void fill(global T *out, T value, long n) {
    long i = get_global_id(0);
    if (i < n) out[i] = value;
}

kernel void copy(global const T *x, global T *out, long n) {
    long i = get_global_id(0);
    if (i < n) out[i] = x[i];
}

kernel void tile(global T *out, global const T *row, long width, long n) {
    long i = get_global_id(0);
    if (i < n) out[i] = row[i % width];
}

kernel void axpy(T a, global const T *x, global T *y, long n) {
    long i = get_global_id(0);
    if (i < n) y[i] += a * x[i];
}
