// LU with partial pivoting of a tall column-major strip, in one cooperative launch.
//
// A thread keeps ROWS rows of WIDTH columns in registers. For each column, every block posts its best pivot row (its
// "bid"), and all take the best bid. So the grid synchronizes once for each column. A row does not move: only its
// `place` changes, which is where LAPACK would have it. `reorder` then moves the rows there.

#include <primitives.cuh>

typedef long long Index;
typedef unsigned long long Bits;

// These must match panel.py, which also defines ROWS and WIDTH.
constexpr int THREADS = 256, STRIP = 128, MOST_BLOCKS = 160, REORDERED_COLUMNS = 4;
constexpr int WARPS = THREADS / 32;
constexpr unsigned ALL = ~0u, NOWHERE = ~0u;

// Even and odd columns have one mailbox each. Two are enough, since no block can get two columns ahead of another.
struct Mailbox {
    Packet bids[MOST_BLOCKS];
    Packet rows[MOST_BLOCKS][32];
};

// `size` holds the bits of |entry|, which sort as the values do, with NaN the greatest. `who` is the row's place, and
// then a byte for its block.
struct Bid {
    Bits size = 0;
    unsigned who = NOWHERE;

    __device__ void raise(Bits other_size, unsigned other) {
        if (other_size > size || (other_size == size && other < who)) size = other_size, who = other;
    }

    __device__ Bid best_of_warp() const {
        unsigned my_high = size >> 32, my_low = size;
        unsigned high = __reduce_max_sync(ALL, my_high);
        unsigned low = __reduce_max_sync(ALL, my_high == high ? my_low : 0);
        return {(Bits)high << 32 | low, __reduce_min_sync(ALL, my_high == high && my_low == low ? who : NOWHERE)};
    }
};

__device__ Bid best_of_block(Bid mine) {
    __shared__ Bits sizes[WARPS];
    __shared__ unsigned whos[WARPS];
    Bid best = mine.best_of_warp();
    if (threadIdx.x % 32 == 0) sizes[threadIdx.x / 32] = best.size, whos[threadIdx.x / 32] = best.who;
    __syncthreads();
    return Bid{sizes[threadIdx.x % WARPS], whos[threadIdx.x % WARPS]}.best_of_warp();
}

// One warp calls this.
__device__ Bid best_of_grid(const Mailbox& box, unsigned tag) {
    Packet bids[MOST_BLOCKS / 32];
    for (bool complete = false; !complete;) {
        complete = true;
#pragma unroll
        for (int k = 0; k < MOST_BLOCKS / 32; k++)
            bids[k] =
                32 * k + threadIdx.x < gridDim.x ? peek(&box.bids[32 * k + threadIdx.x]) : Packet{0, NOWHERE, tag};
#pragma unroll
        for (Packet bid : bids) complete &= bid.tag == tag;
    }
    Bid best;
#pragma unroll
    for (Packet bid : bids) best.raise(bid.payload, bid.place);
    return best.best_of_warp();
}

// moves[j] gets the row that ends at place j. moves[STRIP + j] gets the place at which row j ends, or -1 if that is
// among the first places. A tag numbers a column, and keeps counting from one launch to the next.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    factor_strip(Index rows, Index columns, double* a, Index stride, Index* pivots, Index first_row, int* moves,
                 Mailbox* boxes, Index first_tag) {
    alignas(16) __shared__ double offer[WIDTH], pivot_row[WIDTH], l11[WIDTH][WIDTH], u12[STRIP][WIDTH + 2];
    __shared__ double reciprocal;
    __shared__ unsigned offered_row;
    __shared__ int pivot_place, sources[STRIP];

    const int me = threadIdx.x, first_mine = blockIdx.x * ROWS * THREADS + me;
    int place[ROWS];
    double row[ROWS][WIDTH];
#pragma unroll
    for (int r = 0; r < ROWS; r++) place[r] = first_mine + r * THREADS < rows ? first_mine + r * THREADS : -1;

    auto for_my_entries = [&](int left, auto body) {
        double* column = a + first_mine + left * stride;
#pragma unroll
        for (int c = 0; c < WIDTH; c++, column = opaque(column + stride))
#pragma unroll
            for (int r = 0; r < ROWS; r++) body(row[r][c], column[r * THREADS], place[r], left + c);
    };
    auto load = [&](int left, int least_place) {
        for_my_entries(left, [&](double& held, double& stored, int place, int j) {
            held = place >= least_place && j < (int)columns ? stored : 0;
        });
    };

    for (int left = 0; left < columns; left += WIDTH) {
        const int right = min(left + WIDTH, (int)columns), rest = columns - right;
        load(left, left);

        // Each step rotates the registers, so that the column at hand is the first and the loop need not be unrolled.
#pragma unroll 1
        for (int j = left; j < right; j++) {
            const unsigned tag = first_tag + j;
            Mailbox& box = boxes[tag % 2];
            Bid bid;
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                if (place[r] >= j)
                    bid.raise(__double_as_longlong(row[r][0]) & ~(1ull << 63), place[r] << 8 | blockIdx.x);
            bid = best_of_block(bid);
            if (me == 0) post(&box.bids[blockIdx.x], {bid.size, bid.who, tag});
            bool is_mine = false;
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                if (place[r] != (int)(bid.who >> 8)) continue;
                is_mine = true, offered_row = first_mine + r * THREADS;
#pragma unroll
                for (int c = 0; c < WIDTH; c++) offer[c] = row[r][c];
            }
            __syncwarp();
            if (__any_sync(ALL, is_mine) && me % 32 < WIDTH)
                post(&box.rows[blockIdx.x][me % 32], {(Bits)__double_as_longlong(offer[me % 32]), offered_row, tag});

            if (me < 32) {
                __syncwarp();
                const unsigned who = best_of_grid(box, tag).who;
                if (me < WIDTH) {
                    Packet entry;
                    do entry = peek(&box.rows[who & 0xff][me]);
                    while (entry.tag != tag);
                    const double value = __longlong_as_double(entry.payload);
                    const int in_u = WIDTH - (j - left);
                    pivot_row[me] = me < in_u ? value : 0;
                    if (me >= in_u) l11[me - in_u][j - left] = value;
                    if (me == 0) reciprocal = 1 / value, pivot_place = who >> 8, sources[j] = entry.place;
                }
            }
            __syncthreads();

            double multiple[ROWS], finished[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                place[r] = place[r] == pivot_place ? j : place[r] == j ? pivot_place : place[r];
                multiple[r] = place[r] > j ? row[r][0] * reciprocal : 0;
                finished[r] = place[r] > j ? multiple[r] : row[r][0];
            }
#pragma unroll
            for (int c = 1; c < WIDTH; c++)
#pragma unroll
                for (int r = 0; r < ROWS; r++) row[r][c - 1] = row[r][c] - multiple[r] * pivot_row[c];
#pragma unroll
            for (int r = 0; r < ROWS; r++) row[r][WIDTH - 1] = finished[r];
            if (me == THREADS - 1 && blockIdx.x == 0) pivots[j] = first_row + pivot_place;
        }

        for_my_entries(right - WIDTH, [&](double& held, double& stored, int place, int j) {
            if (place >= left && j >= left) stored = held;
        });

        // Only now have all blocks read what the last round's U12 replaces.
        if (left > 0 && me < columns - left && me % gridDim.x == blockIdx.x)
#pragma unroll 4
            for (int k = 0; k < WIDTH; k++) a[sources[left - WIDTH + k] + (left + me) * stride] = u12[me][k];
        if (rest == 0) break;

        // U12 = L11^-1 A12. Every block computes its own copy.
        if (me < rest) {
            __threadfence();
            double x[WIDTH];
#pragma unroll
            for (int k = 0; k < WIDTH; k++) x[k] = __ldcg(&a[sources[left + k] + (right + me) * stride]);
#pragma unroll
            for (int k = 0; k < WIDTH; k++) {
                u12[me][k] = x[k];
#pragma unroll
                for (int below = k + 1; below < WIDTH; below++) x[below] -= l11[k][below] * x[k];
            }
        }
        __syncthreads();

        // A22 -= L21 U12, with as many columns in flight as there are registers for.
        constexpr int GROUP = ROWS * WIDTH > 64 ? 2 : 8 / ROWS;
        load(left, right);
#pragma unroll 1
        for (int first = 0; first < rest; first += GROUP) {
            double* entries = a + first_mine + (right + first) * stride;
            double old[GROUP][ROWS], sum[GROUP][ROWS] = {};
#pragma unroll
            for (int g = 0; g < GROUP; g++)
#pragma unroll
                for (int r = 0; r < ROWS; r++)
                    old[g][r] = place[r] >= right && first + g < rest ? entries[r * THREADS + g * stride] : 0;
#pragma unroll
            for (int k = 0; k < WIDTH; k++)
#pragma unroll
                for (int g = 0; g < GROUP; g++)
#pragma unroll
                    for (int r = 0; r < ROWS; r++) sum[g][r] += row[r][k] * u12[first + g][k];
#pragma unroll
            for (int g = 0; g < GROUP; g++)
#pragma unroll
                for (int r = 0; r < ROWS; r++)
                    if (place[r] >= right && first + g < rest)
                        entries[r * THREADS + g * stride] = old[g][r] - sum[g][r];
        }
        __threadfence();
    }

    if (blockIdx.x == 0 && me < STRIP) {
        moves[me] = me < columns ? sources[me] : -1;
        moves[STRIP + me] = me < columns && place[0] >= columns ? place[0] : -1;
    }
}

// Applies the moves of factor_strip to any columns. A block has a thread for each entry of `moves`.
extern "C" __global__ void reorder(Index columns, double* a, Index stride, const int* moves) {
    const int me = threadIdx.x, other = moves[me];
    const int from = me < STRIP ? other : me - STRIP, to = me < STRIP ? me : other;
    const Index left = (Index)blockIdx.x * REORDERED_COLUMNS;
    double values[REORDERED_COLUMNS];
#pragma unroll
    for (int c = 0; c < REORDERED_COLUMNS; c++)
        if (other >= 0 && left + c < columns) values[c] = a[from + (left + c) * stride];
    __syncthreads();
#pragma unroll
    for (int c = 0; c < REORDERED_COLUMNS; c++)
        if (other >= 0 && left + c < columns) a[to + (left + c) * stride] = values[c];
}
