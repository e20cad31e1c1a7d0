// Merges `radix` transforms of length `done` into one. A thread makes one output.
// A row's elements lie `stride` apart: 1 in C order, the number of rows in Fortran order.
kernel void fft_pass(global const REAL *x, global REAL *out, long size, long length, long stride,
                     long done, long radix) {
    long i = get_global_id(0);
    if (i >= size) return;
    long position = i / stride % length, row = i - position * stride;
    long merged = done * radix, frequency = position % merged;
    long first = position / merged * done + frequency % done;
    REAL re = 0, im = 0;
    for (long part = 0; part < radix; part++) {
        long from = 2 * (row + (first + part * (length / radix)) * stride);
        REAL half_turns = (REAL)(-2 * (part * frequency % merged)) / merged;
        REAL c = cospi(half_turns), s = sinpi(half_turns);
        re += x[from] * c - x[from + 1] * s;
        im += x[from] * s + x[from + 1] * c;
    }
    out[2 * i] = re;
    out[2 * i + 1] = im;
}
