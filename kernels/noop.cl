kernel void noop(void) {}
