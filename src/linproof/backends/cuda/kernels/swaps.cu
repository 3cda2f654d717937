// Row swaps through peers' memory. The pivots stay on the GPU, so the host need not know them.

typedef long long Index;

// These must match peer_rows.py.
constexpr int THREADS = 512, IN_FLIGHT = 8;

// The block-cyclic distribution of rows. This rank's view has `rows` of them, from its local row `first`.
struct Layout {
    int nb, ranks, rank, first, rows;

    __device__ int owner(int row) const { return row / nb % ranks; }

    // Returns -1 for a row that is not in the view. A job that is ending may leave any number as a pivot.
    __device__ int local(int row) const {
        const int index = row / nb / ranks * nb + row % nb - first;
        return row >= 0 && owner(row) == rank && index >= 0 && index < rows ? index : -1;
    }
};

// A warp moves a segment of a row at a time. Segments are longer if there is enough work for all warps.
template <typename Body> __device__ void for_each_segment(int rows, int columns, Body body) {
    const int length = ((Index)rows * columns > 1 << 20 ? 4 : 1) * 32 * IN_FLIGHT;
    const int segments = (columns + length - 1) / length, warps = gridDim.x * THREADS / 32;
    for (int unit = (blockIdx.x * THREADS + threadIdx.x) / 32; unit < rows * segments; unit += warps)
        body(unit / segments, unit % segments * length, min((unit % segments + 1) * length, columns));
}

// Calls `store(column, load(column))` for the columns [left, right).
template <typename Load, typename Store> __device__ void move(int left, int right, Load load, Store store) {
    for (int first = left + threadIdx.x % 32; first < right; first += 32 * IN_FLIGHT) {
        double values[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            if (first + 32 * k < right) values[k] = load(first + 32 * k);
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            if (first + 32 * k < right) store(first + 32 * k, values[k]);
    }
}

template <typename Store> __device__ void move(const double* row, Index across, int left, int right, Store store) {
    move(left, right, [&](int c) { return row[c * across]; }, store);
}

// `offsets` are the distances in bytes from this rank's workspace to that of each rank.
__device__ double& at_peer(double& own, const Index* __restrict__ offsets, int peer) {
    return *(double*)((char*)&own + offsets[peer]);
}

// Row sources[j] goes to row j of `arrived`: the k-th `slice` of its columns to rank k or, if `slice` is 0, all of it
// to all ranks. Row top + j goes to row j of `displaced` on the rank that has row targets[j].
extern "C" __global__ void __launch_bounds__(THREADS)
    send_rows(Index count, Index columns, const Index* sources, const Index* targets, Index top, Index nb, Index ranks,
              Index rank, Index first, Index rows, const double* a, Index down, Index across, double* arrived,
              Index arrived_down, double* displaced, Index displaced_down, Index slice,
              const Index* __restrict__ offsets) {
    const Layout layout{(int)nb, (int)ranks, (int)rank, (int)first, (int)rows};
    for_each_segment(count, columns, [&](int j, int left, int right) {
        if (const int source = layout.local(sources[j]); source >= 0)
            move(a + source * down, across, left, right, [&](int c, double value) {
                if (slice) at_peer(arrived[j * arrived_down + c % (int)slice], offsets, c / (int)slice) = value;
                for (int peer = 0; !slice && peer < ranks; peer++)
                    at_peer(arrived[j * arrived_down + c], offsets, peer) = value;
            });
        if (const int source = layout.local(top + j), target = targets[j]; source >= 0 && target >= 0) {
            double* to = &at_peer(displaced[j * displaced_down], offsets, layout.owner(target));
            move(a + source * down, across, left, right, [&](int c, double value) { to[c] = value; });
        }
    });
}

// Row j of `displaced` goes to row targets[j], if that is here. If `pivot_rows` is given, `arrived` is copied to it.
extern "C" __global__ void __launch_bounds__(THREADS)
    place_rows(Index count, Index columns, const Index* targets, Index nb, Index ranks, Index rank, Index first,
               Index rows, double* a, Index down, Index across, const double* arrived, Index arrived_down,
               const double* displaced, Index displaced_down, double* pivot_rows, Index pivot_down,
               Index pivot_across) {
    const Layout layout{(int)nb, (int)ranks, (int)rank, (int)first, (int)rows};
    for_each_segment(count, columns, [&](int j, int left, int right) {
        if (const int target = layout.local(targets[j]); target >= 0)
            move(displaced + j * displaced_down, 1, left, right,
                 [&](int c, double value) { a[target * down + c * across] = value; });
        if (pivot_rows)
            move(arrived + j * arrived_down, 1, left, right,
                 [&](int c, double value) { pivot_rows[j * pivot_down + c * pivot_across] = value; });
    });
}

// The k-th `slice` of the columns of `to` comes from rank k's `from`. Both are row-major.
//
// The ranks read the slices. If they wrote them, each would touch the pages of all ranks' wide rows, and miss the TLB.
extern "C" __global__ void __launch_bounds__(THREADS)
    get_slices(Index rows, Index columns, double* to, Index to_down, double* from, Index slice,
               const Index* __restrict__ offsets) {
    for_each_segment(rows, columns, [&](int j, int left, int right) {
        auto load = [&](int c) { return at_peer(from[j * slice + c % (int)slice], offsets, c / (int)slice); };
        move(left, right, load, [&](int c, double value) { to[j * to_down + c] = value; });
    });
}
