// Each has a twin in suite.cl.
#define KERNEL extern "C" __global__ void
#define TILE 16

KERNEL saxpy(int n, float a, const float *x, float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}

KERNEL strided_triad(int n, const float *x, const float *y, float *out) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x)
        out[i] = x[i] + 3 * y[i];
}

KERNEL softplus(int n, const float *x, float *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = logf(1 + expf(x[i])) / sqrtf(1 + x[i] * x[i]);
}

KERNEL jacobi(int side, const float *x, float *out) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < 1 || row >= side - 1 || column < 1 || column >= side - 1) return;
    int i = row * side + column;
    out[i] = 0.2f * (x[i] + x[i - 1] + x[i + 1] + x[i - side] + x[i + side]);
}

KERNEL blur(int side, const float *x, float *out) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    float total = 0;
    for (int down = -2; down <= 2; down++)
        for (int across = -2; across <= 2; across++)
            total += x[min(max(row + down, 0), side - 1) * side + min(max(column + across, 0), side - 1)];
    out[row * side + column] = total / 25;
}

KERNEL plain_matmul(int side, const float *a, const float *b, float *out) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row >= side || column >= side) return;
    float total = 0;
    for (int k = 0; k < side; k++) total += a[row * side + k] * b[k * side + column];
    out[row * side + column] = total;
}

KERNEL tiled_matmul(int side, const float *a, const float *b, float *out) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float total = 0;
    for (int start = 0; start < side; start += TILE) {
        left[y][x] = a[row * side + start + x];
        right[y][x] = b[(start + y) * side + column];
        __syncthreads();
        for (int k = 0; k < TILE; k++) total += left[y][k] * right[k][x];
        __syncthreads();
    }
    out[row * side + column] = total;
}

KERNEL transpose(int side, const float *a, float *out) {
    __shared__ float tile[TILE][TILE + 1];
    int x = threadIdx.x, y = threadIdx.y;
    tile[y][x] = a[(blockIdx.y * TILE + y) * side + blockIdx.x * TILE + x];
    __syncthreads();
    out[(blockIdx.x * TILE + y) * side + blockIdx.y * TILE + x] = tile[x][y];
}

KERNEL tree_sum(int n, const float *x, float *out) {
    __shared__ float partial[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    partial[t] = i < n ? x[i] : 0;
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half >>= 1) {
        if (t < half) partial[t] += partial[t + half];
        __syncthreads();
    }
    if (t == 0) out[blockIdx.x] = partial[0];
}

KERNEL histogram(int n, const int *x, int *out) {
    __shared__ int bins[256];
    int t = threadIdx.x;
    bins[t] = 0;
    __syncthreads();
    for (int i = blockIdx.x * 4096 + t; i < min(n, (int)(blockIdx.x + 1) * 4096); i += 256)
        atomicAdd(&bins[x[i] & 255], 1);
    __syncthreads();
    out[blockIdx.x * 256 + t] = bins[t];
}

KERNEL sparse_product(int rows, const int *starts, const int *columns, const float *values, const float *x,
                      float *out) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float total = 0;
    for (int j = starts[row]; j < starts[row + 1]; j++) total += values[j] * x[columns[j]];
    out[row] = total;
}

KERNEL gather(int n, const int *indices, const float *x, float *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[indices[i]];
}

KERNEL collatz(int n, int *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, steps = 0;
    if (i >= n) return;
    for (unsigned value = i + 1; value != 1; steps++) value = value & 1 ? 3 * value + 1 : value / 2;
    out[i] = steps;
}

__device__ int warp_total(int value) {
    for (int by = 16; by > 0; by /= 2) value += __shfl_xor_sync(0xFFFFFFFF, value, by);
    return value;
}

KERNEL warp_sum(int n, const int *x, int *out) {
    __shared__ int partial[8];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    int total = warp_total(i < n ? x[i] : 0);
    if (t % 32 == 0) partial[t / 32] = total;
    __syncthreads();
    if (t < 32) {
        total = warp_total(t < 8 ? partial[t] : 0);
        if (t == 0) out[blockIdx.x] = total;
    }
}

KERNEL warp_rank(int n, const int *x, int *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned odd = __ballot_sync(0xFFFFFFFF, i < n && x[i] & 1);
    if (i < n) out[i] = __popc(odd & ((1u << threadIdx.x % 32) - 1));
}
