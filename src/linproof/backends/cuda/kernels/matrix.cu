// Element-wise work on matrix views. Sizes and strides are in elements, and 64-bit.
// Blocks tile the columns along x and stride over the rows along y.

#include <generator.cuh>

typedef long long Index;

// Each thread has this many independent loads in flight. device.py sizes its grids by the same number.
constexpr int PER_THREAD = 4;
constexpr int TILE = 32;

__device__ Index first_column() { return (Index)blockIdx.x * blockDim.x * PER_THREAD + threadIdx.x; }

template <typename Body> __device__ void for_each_element(Index rows, Index columns, Body body) {
    for (Index i = blockIdx.y; i < rows; i += gridDim.y) {
#pragma unroll
        for (int k = 0; k < PER_THREAD; k++) {
            Index j = first_column() + k * blockDim.x;
            if (j < columns) body(i, j);
        }
    }
}

extern "C" __global__ void generate(Index rows, Index columns, double* a, Index stride, const State* states,
                                    const State* multipliers, const State* increments) {
    for_each_element(rows, columns, [=](Index i, Index j) {
        a[i * stride + j] = entry(states[i], multipliers[j], increments[j]);
    });
}

extern "C" __global__ void fill(Index rows, Index columns, double* vector, double value) {
    for_each_element(rows, columns, [=](Index, Index j) { vector[j] = value; });
}

extern "C" __global__ void absolute(Index rows, Index columns, double* a, Index stride) {
    for_each_element(rows, columns, [=](Index i, Index j) { a[i * stride + j] = fabs(a[i * stride + j]); });
}

// to[to_rows[i]] = from[from_rows[i]]. A null list means row i itself, and a negative target no move.
extern "C" __global__ void move_rows(Index rows, Index columns, double* to, Index to_down, Index to_across,
                                     const Index* to_rows, const double* from, Index from_down,
                                     Index from_across, const Index* from_rows) {
    for (Index i = blockIdx.y; i < rows; i += gridDim.y) {
        Index target = to_rows ? to_rows[i] : i;
        Index source = from_rows ? from_rows[i] : i;
        if (target < 0) continue;
        double values[PER_THREAD];
#pragma unroll
        for (int k = 0; k < PER_THREAD; k++) {
            Index j = first_column() + k * blockDim.x;
            if (j < columns) values[k] = from[source * from_down + j * from_across];
        }
#pragma unroll
        for (int k = 0; k < PER_THREAD; k++) {
            Index j = first_column() + k * blockDim.x;
            if (j < columns) to[target * to_down + j * to_across] = values[k];
        }
    }
}

// The same for the columns of row-major matrices, which are the rows of column-major ones.
extern "C" __global__ void move_columns(Index rows, Index columns, double* to, Index to_down, const Index* to_columns,
                                        const double* from, Index from_down, const Index* from_columns) {
    for_each_element(rows, columns, [=](Index i, Index j) {
        const Index target = to_columns ? to_columns[j] : j;
        if (target >= 0) to[i * to_down + target] = from[i * from_down + (from_columns ? from_columns[j] : j)];
    });
}

// to = from^T, both row-major; `rows` and `columns` are those of `from`. Blocks are TILE threads wide.
extern "C" __global__ void transpose(Index rows, Index columns, double* to, Index to_stride,
                                     const double* from, Index from_stride) {
    __shared__ double tile[TILE][TILE + 1];
    Index left = (Index)blockIdx.x * TILE;
    for (Index top = (Index)blockIdx.y * TILE; top < rows; top += (Index)gridDim.y * TILE) {
        for (int k = threadIdx.y; k < TILE; k += blockDim.y)
            if (top + k < rows && left + threadIdx.x < columns)
                tile[k][threadIdx.x] = from[(top + k) * from_stride + left + threadIdx.x];
        __syncthreads();
        for (int k = threadIdx.y; k < TILE; k += blockDim.y)
            if (left + k < columns && top + threadIdx.x < rows)
                to[(left + k) * to_stride + top + threadIdx.x] = tile[threadIdx.x][k];
        __syncthreads();
    }
}
