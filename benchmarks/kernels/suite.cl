// The algorithms of suite.cu in OpenCL C 1.2, which has no sub-groups. Indices are long: with int, Intel's
// runtime does not see that accesses are consecutive, and is up to five times slower.
#define TILE 16

kernel void saxpy(int n, float a, global const float *x, global float *y) {
    long i = get_global_id(0);
    if (i < n) y[i] = a * x[i] + y[i];
}

kernel void strided_triad(int n, global const float *x, global const float *y, global float *out) {
    for (long i = get_global_id(0); i < n; i += get_global_size(0)) out[i] = x[i] + 3 * y[i];
}

kernel void softplus(int n, global const float *x, global float *out) {
    long i = get_global_id(0);
    if (i < n) out[i] = log(1 + exp(x[i])) / sqrt(1 + x[i] * x[i]);
}

kernel void jacobi(int side, global const float *x, global float *out) {
    long column = get_global_id(0), row = get_global_id(1);
    if (row < 1 || row >= side - 1 || column < 1 || column >= side - 1) return;
    long i = row * side + column;
    out[i] = 0.2f * (x[i] + x[i - 1] + x[i + 1] + x[i - side] + x[i + side]);
}

kernel void blur(int side, global const float *x, global float *out) {
    long column = get_global_id(0), row = get_global_id(1);
    float total = 0;
    for (int down = -2; down <= 2; down++)
        for (int across = -2; across <= 2; across++)
            total += x[clamp(row + down, 0l, side - 1l) * side + clamp(column + across, 0l, side - 1l)];
    out[row * side + column] = total / 25;
}

kernel void plain_matmul(int side, global const float *a, global const float *b, global float *out) {
    long column = get_global_id(0), row = get_global_id(1);
    if (row >= side || column >= side) return;
    float total = 0;
    for (int k = 0; k < side; k++) total += a[row * side + k] * b[k * side + column];
    out[row * side + column] = total;
}

kernel void tiled_matmul(int side, global const float *a, global const float *b, global float *out) {
    local float left[TILE][TILE], right[TILE][TILE];
    long x = get_local_id(0), y = get_local_id(1), column = get_global_id(0), row = get_global_id(1);
    float total = 0;
    for (int start = 0; start < side; start += TILE) {
        left[y][x] = a[row * side + start + x];
        right[y][x] = b[(start + y) * side + column];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; k++) total += left[y][k] * right[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    out[row * side + column] = total;
}

kernel void transpose(int side, global const float *a, global float *out) {
    local float tile[TILE][TILE + 1];
    long x = get_local_id(0), y = get_local_id(1);
    tile[y][x] = a[get_global_id(1) * side + get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    out[(get_group_id(0) * TILE + y) * side + get_group_id(1) * TILE + x] = tile[x][y];
}

kernel void tree_sum(int n, global const float *x, global float *out) {
    local float partial[256];
    long t = get_local_id(0), i = get_global_id(0);
    partial[t] = i < n ? x[i] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int reach = get_local_size(0) / 2; reach > 0; reach >>= 1) {
        if (t < reach) partial[t] += partial[t + reach];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (t == 0) out[get_group_id(0)] = partial[0];
}

kernel void histogram(int n, global const int *x, global int *out) {
    local int bins[256];
    long t = get_local_id(0), group = get_group_id(0);
    bins[t] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (long i = group * 4096 + t; i < min((long)n, (group + 1) * 4096); i += 256) atomic_inc(&bins[x[i] & 255]);
    barrier(CLK_LOCAL_MEM_FENCE);
    out[group * 256 + t] = bins[t];
}

kernel void sparse_product(int rows, global const int *starts, global const int *columns,
                           global const float *values, global const float *x, global float *out) {
    long row = get_global_id(0);
    if (row >= rows) return;
    float total = 0;
    for (int j = starts[row]; j < starts[row + 1]; j++) total += values[j] * x[columns[j]];
    out[row] = total;
}

kernel void gather(int n, global const int *indices, global const float *x, global float *out) {
    long i = get_global_id(0);
    if (i < n) out[i] = x[indices[i]];
}

kernel void collatz(int n, global int *out) {
    long i = get_global_id(0);
    int steps = 0;
    if (i >= n) return;
    for (uint value = i + 1; value != 1; steps++) value = value & 1 ? 3 * value + 1 : value / 2;
    out[i] = steps;
}

// Lanes exchange through two arrays in turn, so a step needs one barrier.
#define WARP_TOTAL(value, takes_part)                                \
    for (int by = 16, turn = 0; by > 0; by /= 2, turn ^= 1) {        \
        if (takes_part) lanes[turn][t] = value;                      \
        barrier(CLK_LOCAL_MEM_FENCE);                                \
        if (takes_part) value += lanes[turn][t ^ by];                \
    }

kernel void warp_sum(int n, global const int *x, global int *out) {
    local int partial[8], lanes[2][256];
    long t = get_local_id(0), i = get_global_id(0);
    int total = i < n ? x[i] : 0;
    WARP_TOTAL(total, true)
    if (t % 32 == 0) partial[t / 32] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = t < 8 ? partial[t] : 0;
    WARP_TOTAL(total, t < 32)
    if (t == 0) out[get_group_id(0)] = total;
}

kernel void warp_rank(int n, global const int *x, global int *out) {
    local uint odd[8];
    long t = get_local_id(0), i = get_global_id(0);
    if (t < 8) odd[t] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (i < n && x[i] & 1) atomic_or(&odd[t / 32], 1u << t % 32);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (i < n) out[i] = popcount(odd[t / 32] & ((1u << t % 32) - 1));
}
