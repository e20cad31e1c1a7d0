#define TILE 16

// Strides are in elements: down a column, then along a row.
kernel void matmul(global const T *a, global const T *b, global T *out, long m, long k, long n,
                   long a_down, long a_along, long b_down, long b_along, long out_down, long out_along) {
    local T left[TILE][TILE], right[TILE][TILE];
    int x = get_local_id(0), y = get_local_id(1);
    long column = get_global_id(0), row = get_global_id(1);
    T total = 0;
    for (long start = 0; start < k; start += TILE) {
        left[y][x] = row < m && start + x < k ? a[row * a_down + (start + x) * a_along] : 0;
        right[y][x] = column < n && start + y < k ? b[(start + y) * b_down + column * b_along] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < TILE; i++) total += left[y][i] * right[i][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (row < m && column < n) out[row * out_down + column * out_along] = total;
}
