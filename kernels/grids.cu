struct Cell {
    long long row, column, i, rows, columns;

    __device__ Cell(long long rows, long long columns, int blocks_per_row) : rows(rows), columns(columns) {
        row = blockIdx.x / blocks_per_row;
        column = (long long)(blockIdx.x % blocks_per_row) * blockDim.x + threadIdx.x;
        i = row * columns + column;
    }
    __device__ bool outside() const { return column >= columns; }
    __device__ T sideways(const T *x) const { return x[i - (column > 0)] + x[i + (column < columns - 1)]; }
    __device__ T upright(const T *x) const {
        return x[row > 0 ? i - columns : i] + x[row < rows - 1 ? i + columns : i];
    }
};

extern "C" __global__ void stencil(const T *x, T *out, T centre, T neighbour,
                                   long long rows, long long columns, int blocks_per_row) {
    Cell cell(rows, columns, blocks_per_row);
    if (cell.outside()) return;
    out[cell.i] = centre * x[cell.i] + neighbour * (cell.sideways(x) + cell.upright(x));
}

extern "C" __global__ void hotspot(const T *temperature, const T *power, T *out, T time_step, T across, T down,
                                   T vertical, T ambient, long long rows, long long columns,
                                   int blocks_per_row) {
    Cell cell(rows, columns, blocks_per_row);
    if (cell.outside()) return;
    T here = temperature[cell.i];
    T flow = (cell.sideways(temperature) - 2 * here) * across + (cell.upright(temperature) - 2 * here) * down;
    out[cell.i] = here + time_step * (power[cell.i] + flow + (ambient - here) * vertical);
}

extern "C" __global__ void pathfinder(const T *wall, const T *above, T *out, long long row, long long columns) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= columns) return;
    T best = 0;
    if (row > 0) {
        T left = above[i - (i > 0)], right = above[i + (i < columns - 1)];
        best = left < above[i] ? left : above[i];
        best = right < best ? right : best;
    }
    out[i] = best + wall[row * columns + i];
}
