kernel void clear(global int *flag) { *flag = 0; }

// Indices are volatile so that each is read once: the client can change shared memory after the check.
kernel void bfs(volatile global const int *offsets, volatile global const int *edges, global int *depth,
                int level, global int *grew, global int *fault, long nodes, long count) {
    long node = get_global_id(0);
    if (node >= nodes || depth[node] != level) return;
    int start = offsets[node], end = offsets[node + 1];
    if (start < 0 || end < start || end > count) {
        *fault = 1;
        return;
    }
    for (int edge = start; edge < end; edge++) {
        int target = edges[edge];
        if (target < 0 || target >= nodes) {
            *fault = 1;
        } else if (depth[target] == -1) {
            depth[target] = level + 1;
            *grew = 1;
        }
    }
}
