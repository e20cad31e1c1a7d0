#define BLOCK 64
#define RUN 64

// Each block adds up BLOCK * RUN elements.
kernel void sum(global const T *x, global T *out, long n) {
    local T partial[BLOCK];
    int lane = get_local_id(0);
    long first = get_group_id(0) * (long)(BLOCK * RUN) + lane;
    T total = 0;
    for (int k = 0; k < RUN; k++)
        if (first + k * BLOCK < n) total += x[first + k * BLOCK];
    partial[lane] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane == 0) {
        for (int k = 1; k < BLOCK; k++) total += partial[k];
        out[get_group_id(0)] = total;
    }
}
