// Pivot bookkeeping, one thread for each pivot, so that the host need not wait for a panel.

typedef long long Index;

constexpr int BATCH = 1024;

// Converts LAPACK's pivots to rows counted from `first`. A search among NaNs may give no valid row. That becomes
// "no swap", so that the run ends in FAILED and not in a memory fault.
extern "C" __global__ void renumber_pivots(Index count, Index* pivots, Index rows, Index first) {
    Index j = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (j >= count) return;
    Index pivot = pivots[j] - 1;
    pivots[j] = first + (pivot >= j && pivot < rows ? pivot : j);
}

// Returns where a row is after all the swaps or, if `backwards`, where it was before them.
__device__ int follow(int row, const Index* pivots, int count, Index first, bool backwards) {
    __shared__ int batch[BATCH];
    for (int done = 0; done < count; done += BATCH) {
        int size = min(BATCH, count - done);
        __syncthreads();
        for (int k = threadIdx.x; k < size; k += blockDim.x)
            batch[k] = pivots[backwards ? count - 1 - done - k : done + k] - first;
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < size; k++) {
            int top = backwards ? count - 1 - done - k : done + k;
            row = row == top ? batch[k] : row == batch[k] ? top : row;
        }
    }
    return row;
}

extern "C" __global__ void trace_swaps(Index count, const Index* pivots, Index first, Index* sources,
                                       Index* targets) {
    int j = blockIdx.x * blockDim.x + threadIdx.x;
    int source = follow(j, pivots, count, first, true);
    int target = follow(j, pivots, count, first, false);
    if (j >= count) return;
    sources[j] = first + source;
    targets[j] = target < count ? -1 : first + target;
}
