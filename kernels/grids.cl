#define FIND_CELL                                                             \
    long row = (uint)get_group_id(0) / (uint)blocks_per_row;                  \
    long column = (get_group_id(0) - row * blocks_per_row) * get_local_size(0) + get_local_id(0); \
    if (column >= columns) return;                                            \
    long i = row * columns + column;
#define SIDEWAYS(x) ((column > 0 ? x[i - 1] : x[i]) + (column < columns - 1 ? x[i + 1] : x[i]))
#define UPRIGHT(x) (x[row > 0 ? i - columns : i] + x[row < rows - 1 ? i + columns : i])

kernel void stencil(global const T *x, global T *out, T centre, T neighbour,
                    long rows, long columns, int blocks_per_row) {
    FIND_CELL
    out[i] = centre * x[i] + neighbour * (SIDEWAYS(x) + UPRIGHT(x));
}

kernel void hotspot(global const T *temperature, global const T *power, global T *out, T time_step, T across,
                    T down, T vertical, T ambient, long rows, long columns, int blocks_per_row) {
    FIND_CELL
    T here = temperature[i];
    T flow = (SIDEWAYS(temperature) - 2 * here) * across + (UPRIGHT(temperature) - 2 * here) * down;
    out[i] = here + time_step * (power[i] + flow + (ambient - here) * vertical);
}

kernel void pathfinder(global const T *wall, global const T *above, global T *out, long row, long columns) {
    long i = get_global_id(0);
    if (i >= columns) return;
    T best = 0;
    if (row > 0) {
        best = above[i];
        if (i > 0) best = min(best, above[i - 1]);
        if (i < columns - 1) best = min(best, above[i + 1]);
    }
    out[i] = best + wall[row * columns + i];
}
