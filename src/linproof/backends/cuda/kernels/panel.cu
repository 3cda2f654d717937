// LU with partial pivoting of a tall column-major strip, in one cooperative launch on each rank that has a part of it.
//
// A thread keeps ROWS rows of WIDTH columns in registers. If SPILLS is set, any further rows stay in memory. For each
// column, every block posts its best pivot row (its "bid"), and all take the best bid. So the grid synchronizes once
// for each column. A row does not move: only its `place` changes, which is where LAPACK would have it.

#include <column.cuh>

// `numbers` are the rows' numbers in the whole matrix, or null if they count up from `first_row`. `spilled_places` is
// scratch for each row. A tag numbers a column, and keeps counting from one launch to the next.
//
// On one rank, moves[j] gets the row that ends at place j. moves[STRIP + j] gets the place at which row j ends, or -1
// if that is among the first places.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    factor_strip(Index rows, Index columns, double* a, Index stride, Index* pivots, Index first_row, int* moves,
                 int* spilled_places, Mailbox* boxes, Index first_tag, const Index* numbers, Index rank, Index ranks,
                 Inbox* inbox, const Index* offsets, Relay* relay, const unsigned* mutex) {
    alignas(16) __shared__ double offer[WIDTH], pivot_row[WIDTH], l11[WIDTH][WIDTH], u12[STRIP][WIDTH + 2];
    __shared__ double reciprocal;
    __shared__ unsigned offered_row;
    __shared__ int pivot_place, sources[STRIP];
    __shared__ bool has_ended;

    const int me = threadIdx.x, first_mine = blockIdx.x * ROWS * THREADS + me;
    const int all_threads = gridDim.x * THREADS, first_spilled = ROWS * all_threads + blockIdx.x * THREADS + me;
    if (me == 0) has_ended = false;
    const Liveness liveness{mutex, &has_ended};
    auto column_comm = [&] { return Column{(int)rank, (int)ranks, inbox, offsets, relay, liveness}; };

    auto first_place = [&](int i) { return i >= rows ? -1 : DISTRIBUTED ? (int)(numbers[i] - first_row) : i; };
    auto for_spilled_rows = [&](auto body) {
        for (int i = first_spilled; SPILLS && i < rows; i += all_threads) body(i);
    };
    int place[ROWS];
    double row[ROWS][WIDTH];
#pragma unroll
    for (int r = 0; r < ROWS; r++) place[r] = first_place(first_mine + r * THREADS);
    for_spilled_rows([&](int i) { spilled_places[i] = first_place(i); });

    // A tile is ROWS rows of this thread, which lie `step` apart.
    auto for_tile = [&](int first, int step, const int (&places)[ROWS], int left, auto body) {
        double* column = a + first + left * stride;
#pragma unroll
        for (int c = 0; c < WIDTH; c++, column = opaque(column + stride))
#pragma unroll
            for (int r = 0; r < ROWS; r++) body(row[r][c], column[r * step], places[r], left + c);
    };
    auto load = [&](int first, int step, const int (&places)[ROWS], int left, int least_place) {
        for_tile(first, step, places, left, [&](double& held, double& stored, int place, int j) {
            held = place >= least_place && j < (int)columns ? stored : 0;
        });
    };
    auto bid_of = [](double entry, int place, int origin) {
        return Bid{size_of(__double_as_longlong(entry)), (unsigned)place, (unsigned)origin};
    };

    for (int left = 0; left < columns; left += WIDTH) {
        const int right = min(left + WIDTH, (int)columns), rest = columns - right;
        load(first_mine, THREADS, place, left, left);
        Bid spilled;
        for_spilled_rows([&](int i) {
            if (spilled_places[i] >= left) spilled.raise(bid_of(a[i + left * stride], spilled_places[i], i));
        });

        // Each step rotates the registers, so that the column at hand is the first and the loop need not be unrolled.
#pragma unroll 1
        for (int j = left; j < right; j++) {
            const unsigned tag = first_tag + j;
            Mailbox& box = boxes[tag % 2];
            Bid bid = spilled;
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                if (place[r] >= j) bid.raise(bid_of(row[r][0], place[r], 0));
            bid = best_of_block(bid);
            if (me == 0) post(&box.bids[blockIdx.x], Packet{bid.size, bid.place, tag});
            // This keeps the compiler from posting the bid only after the row is offered.
            __syncwarp();
            bool is_mine = false;
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                if (place[r] < 0 || place[r] != (int)bid.place) continue;
                is_mine = true, offered_row = first_mine + r * THREADS;
#pragma unroll
                for (int c = 0; c < WIDTH; c++) offer[c] = row[r][c];
            }
            if (SPILLS && spilled.place == bid.place && bid.place != NOWHERE) {
                is_mine = true, offered_row = spilled.origin;
#pragma unroll
                for (int c = 0; c < WIDTH; c++) {
                    const int from = left + (j - left + c) % WIDTH;
                    offer[c] = from < right ? a[spilled.origin + from * stride] : 0;
                }
            }
            __syncwarp();
            if (__any_sync(ALL, is_mine) && me % 32 < WIDTH)
                post(&box.rows[blockIdx.x][me % 32],
                     Packet{(Bits)__double_as_longlong(offer[me % 32]), offered_row, tag});

            if (me < 32) {
                __syncwarp();
                const Pivot pivot =
                    DISTRIBUTED ? column_comm().best_of_ranks(box, tag) : best_of_grid(box, tag, liveness);
                if (me < WIDTH) {
                    const double value = __longlong_as_double(pivot.entry);
                    const int in_u = WIDTH - (j - left);
                    pivot_row[me] = me < in_u ? value : 0;
                    if (me >= in_u) l11[me - in_u][j - left] = value;
                    if (me == 0) reciprocal = copysign(pivot.reciprocal, value);
                    if (me == 0) pivot_place = pivot.place, sources[j] = pivot.source;
                }
            }
            __syncthreads();
            if (DISTRIBUTED && has_ended) return;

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

            // The rows at the first places are in registers, so a spilled row changes its place only as a pivot.
            spilled = {};
            for_spilled_rows([&](int i) {
                double *entries = a + i + j * stride, held[WIDTH];
                const int own_place = spilled_places[i];
#pragma unroll
                for (int c = 0; c < WIDTH; c++) held[c] = j + c < right ? entries[c * stride] : 0;
                if (own_place == pivot_place) spilled_places[i] = j;
                if (own_place == pivot_place || own_place < j) return;
                entries[0] = held[0] *= reciprocal;
#pragma unroll
                for (int c = 1; c < WIDTH; c++)
                    if (j + c < right) entries[c * stride] = held[c] -= held[0] * pivot_row[c];
                spilled.raise(bid_of(held[1], own_place, i));
            });
        }

        for_tile(first_mine, THREADS, place, right - WIDTH, [&](double& held, double& stored, int place, int j) {
            if (place >= left && j >= left) stored = held;
        });

        // Only now have all blocks read what the last round's U12 replaces.
        if (left > 0 && me < columns - left && me % gridDim.x == blockIdx.x)
#pragma unroll 4
            for (int k = 0; k < WIDTH; k++)
                if (const int source = sources[left - WIDTH + k]; !DISTRIBUTED || source >= 0)
                    a[source + (left + me) * stride] = u12[me][k];
        if (rest == 0) break;

        // U12 = L11^-1 A12. Every block computes its own copy.
        double x[WIDTH];
#pragma unroll
        for (int k = 0; DISTRIBUTED && k < WIDTH; k++) x[k] = 0;
        if (me < rest && (!DISTRIBUTED || blockIdx.x == 0)) {
            __threadfence();
#pragma unroll
            for (int k = 0; k < WIDTH; k++) x[k] = __ldcg(&a[max(sources[left + k], 0) + (right + me) * stride]);
        }
        if (DISTRIBUTED) column_comm().share_rest(x, &sources[left], rest, first_tag + left);
        if (me < rest) {
#pragma unroll
            for (int k = 0; k < WIDTH; k++) {
                u12[me][k] = x[k];
#pragma unroll
                for (int below = k + 1; below < WIDTH; below++) x[below] -= l11[k][below] * x[k];
            }
        }
        __syncthreads();

        // A22 -= L21 U12, with as many columns in flight as there are registers for.
        auto update = [&](int first_of_tile, int step, const int (&places)[ROWS]) {
            constexpr int GROUP = SPILLS ? 4 : ROWS * WIDTH > 64 ? 2 : 8 / ROWS;
            load(first_of_tile, step, places, left, right);
#pragma unroll 1
            for (int first = 0; first < rest; first += GROUP) {
                double* entries = a + first_of_tile + (right + first) * stride;
                double old[GROUP][ROWS], sum[GROUP][ROWS] = {};
#pragma unroll
                for (int g = 0; g < GROUP; g++)
#pragma unroll
                    for (int r = 0; r < ROWS; r++)
                        old[g][r] = places[r] >= right && first + g < rest ? entries[r * step + g * stride] : 0;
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
                        if (places[r] >= right && first + g < rest)
                            entries[r * step + g * stride] = old[g][r] - sum[g][r];
            }
        };
        update(first_mine, THREADS, place);
        for (int first = first_spilled; SPILLS && first < rows; first += ROWS * all_threads) {
            int places[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; r++)
                places[r] = first + r * all_threads < rows ? spilled_places[first + r * all_threads] : -1;
            update(first, all_threads, places);
        }
        __threadfence();
    }

    if (!DISTRIBUTED && blockIdx.x == 0 && me < STRIP) {
        moves[me] = me < columns ? sources[me] : -1;
        moves[STRIP + me] = me < columns && place[0] >= columns ? place[0] : -1;
    }
}

// This must match panel.py.
constexpr int REORDERED_COLUMNS = 4;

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
