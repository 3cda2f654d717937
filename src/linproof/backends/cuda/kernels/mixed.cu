// The operations of a mixed-precision solve, as backends/mixed.py defines them. Sizes and strides are in elements.

#include <generator.cuh>
#include <half.cuh>

typedef long long Index;

// These must match mixed.py.
constexpr int THREADS = 256, TILE = 64, STORED_ROWS = 4, GENERATED_ROWS = 8, LEAF = 128, LEAF_THREADS = 512;
// A block covers this many rows of its tile at once.
constexpr int ABREAST = THREADS / TILE;

// The first row and column of this block's tile.
struct Corner {
    Index top, left;
};

__device__ Corner my_corner(Index columns) {
    const unsigned across = (columns - 1) / TILE + 1;
    return {(Index)(blockIdx.x / across) * TILE, (Index)(blockIdx.x % across) * TILE};
}

extern "C" __global__ void generate(Index rows, Index columns, float* a, Index stride, const State* states,
                                    const Index* diagonal_columns, const double* diagonal, const State* multipliers,
                                    const State* increments) {
    const auto [top, left] = my_corner(columns);
    const Index j = left + threadIdx.x % TILE;
    if (j >= columns) return;
    const State multiplier = multipliers[j], increment = increments[j];
    for (Index i = top + threadIdx.x / TILE; i < min(top + TILE, rows); i += ABREAST)
        a[i * stride + j] = j == diagonal_columns[i] ? diagonal[i] : entry(states[i], multiplier, increment);
}

// A tile passes through shared memory, so that neighbouring threads write neighbouring entries in either layout.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    round_to_half(Index rows, Index columns, Half* to, Index down, Index across, const float* a, Index stride,
                  double scale) {
    __shared__ float tile[TILE][TILE + 1];
    const auto [top, left] = my_corner(columns);
    const int height = min(rows - top, (Index)TILE), width = min(columns - left, (Index)TILE);
    const int along = threadIdx.x % TILE, line = threadIdx.x / TILE;
    const float factor = scale;
    a += (top + line) * stride + left + along;
#pragma unroll
    for (int k = 0; k < TILE; k += ABREAST, a += ABREAST * stride)
        tile[k + line][along] = k + line < height && along < width ? *a * factor : 0;
    __syncthreads();
    const bool by_rows = across == 1;
    const Index between = by_rows ? down : across;
    const int lines = along < (by_rows ? width : height) ? (by_rows ? height : width) : 0;
    to += top * down + left * across + line * between + along;
    for (int k = line; k < lines; k += ABREAST, to += ABREAST * between)
        *to = to_half(by_rows ? tile[k][along] : tile[along][k]);
}

// Returns to thread r the total of all threads' sums[r]. The order is fixed, so the bits repeat.
template <int COUNT> __device__ double total_of_block(const double (&sums)[COUNT]) {
    __shared__ double parts[COUNT][THREADS];
#pragma unroll
    for (int r = 0; r < COUNT; r++) parts[r][threadIdx.x] = sums[r];
    for (int half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        for (int k = threadIdx.x; k < COUNT * half; k += THREADS)
            parts[k / half][k % half] += parts[k / half][k % half + half];
    }
    __syncthreads();
    return parts[threadIdx.x % COUNT][0];
}

// In these two a block takes several rows, so that it reads x once for all. Past the end it repeats the last row.
extern "C" __global__ void multiply_stored(Index rows, Index columns, double* y, const float* a, Index stride,
                                           const double* x, Index add) {
    const Index top = (Index)blockIdx.x * STORED_ROWS, mine = top + threadIdx.x;
    double sums[STORED_ROWS] = {};
#pragma unroll 4
    for (Index j = threadIdx.x; j < columns; j += THREADS)
#pragma unroll
        for (int r = 0; r < STORED_ROWS; r++) sums[r] += a[min(top + r, rows - 1) * stride + j] * x[j];
    const double total = total_of_block(sums);
    if (threadIdx.x < STORED_ROWS && mine < rows) y[mine] = add ? y[mine] + total : total;
}

extern "C" __global__ void multiply_generated(Index rows, Index columns, double* y, double* magnitudes,
                                              const State* states, const Index* diagonal_columns,
                                              const double* diagonal, const State* multipliers,
                                              const State* increments, const double* x) {
    const Index top = (Index)blockIdx.x * GENERATED_ROWS, mine = top + threadIdx.x % GENERATED_ROWS;
    State state[GENERATED_ROWS];
    unsigned skipped[GENERATED_ROWS];
#pragma unroll
    for (int r = 0; r < GENERATED_ROWS; r++)
        state[r] = states[min(top + r, rows - 1)], skipped[r] = diagonal_columns[min(top + r, rows - 1)];
    double sums[2 * GENERATED_ROWS] = {};
    for (unsigned j = threadIdx.x; j < columns; j += THREADS) {
        const State multiplier = multipliers[j], increment = increments[j];
        const double factor = x[j];
#pragma unroll
        for (int r = 0; r < GENERATED_ROWS; r++) {
            const double value = j == skipped[r] ? 0 : entry(state[r], multiplier, increment);
            sums[r] += value * factor, sums[GENERATED_ROWS + r] += fabs(value);
        }
    }
    const double total = total_of_block(sums);
    if (threadIdx.x >= 2 * GENERATED_ROWS || mine >= rows) return;
    const Index j = diagonal_columns[mine];
    if (threadIdx.x < GENERATED_ROWS)
        y[mine] = j < 0 ? total : total + diagonal[mine] * x[j];
    else
        magnitudes[mine] = j < 0 ? total : total + fabs(diagonal[mine]);
}

// One block holds the matrix in registers, padded with the identity. A thread has every DOWN-th row and every
// ACROSS-th column, so that the unrolled loops name the pivot's register.
extern "C" __global__ void __launch_bounds__(LEAF_THREADS) invert(Index order, float* a, Index stride) {
    constexpr int ACROSS = 32, DOWN = LEAF_THREADS / ACROSS, MY_ROWS = LEAF / DOWN, MY_COLUMNS = LEAF / ACROSS;
    // Steps use the two copies in turn, so that each needs only one barrier.
    __shared__ float pivot_rows[2][LEAF], pivot_columns[2][LEAF];
    const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS;
    float mine[MY_ROWS][MY_COLUMNS];
    auto for_my_entries = [&](auto body) {
#pragma unroll
        for (int k = 0; k < MY_ROWS * MY_COLUMNS; k++)
            body(k / MY_COLUMNS * DOWN + row, k % MY_COLUMNS * ACROSS + column, mine[k / MY_COLUMNS][k % MY_COLUMNS]);
    };
    for_my_entries([&](int i, int j, float& value) { value = i < order && j < order ? a[i * stride + j] : i == j; });
#pragma unroll
    for (int r = 0; r < MY_ROWS; r++) {
        const int c = r * DOWN / ACROSS;
        for (int k = r * DOWN; k < (r + 1) * DOWN && k < order; k++) {
            float *pivot_row = pivot_rows[k % 2], *pivot_column = pivot_columns[k % 2];
            const bool has_row = row == k % DOWN, has_column = column == k % ACROSS;
            if (has_column)
#pragma unroll
                for (int i = 0; i < MY_ROWS; i++) {
                    pivot_column[i * DOWN + row] = mine[i][c];
                    mine[i][c] = has_row && i == r;
                }
            if (has_row)
#pragma unroll
                for (int j = 0; j < MY_COLUMNS; j++) pivot_row[j * ACROSS + column] = mine[r][j];
            __syncthreads();
            const float reciprocal = 1 / pivot_column[k];
#pragma unroll
            for (int j = 0; j < MY_COLUMNS; j++) {
                const float scaled = pivot_row[j * ACROSS + column] * reciprocal;
#pragma unroll
                for (int i = 0; i < MY_ROWS; i++) mine[i][j] -= pivot_column[i * DOWN + row] * scaled;
                if (has_row) mine[r][j] = scaled;
            }
        }
    }
    for_my_entries([&](int i, int j, float value) {
        if (i < order && j < order) a[i * stride + j] = value;
    });
}
