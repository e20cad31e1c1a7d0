extern "C" __global__ void clear(int *flag) { *flag = 0; }

extern "C" __global__ void bfs(const int *offsets, const int *edges, int *depth, int level, int *grew,
                               int *fault, long long nodes, long long count) {
    long long node = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (node >= nodes || depth[node] != level) return;
    int start = offsets[node], end = offsets[node + 1];
    bool sound = start >= 0 && start <= end && end <= count;
    for (int edge = start; sound && edge < end; edge++) {
        int target = edges[edge];
        sound = target >= 0 && target < nodes;
        if (sound && depth[target] == -1) {
            depth[target] = level + 1;
            *grew = 1;
        }
    }
    if (!sound) *fault = 1;
}
