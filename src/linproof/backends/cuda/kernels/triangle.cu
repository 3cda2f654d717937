// B = L^-1 B by substitution, for a column-major unit lower triangle of up to LEAF rows.
//
// A block takes SIDE columns of B, and each of its warps SIDE rows of those. The warps take turns: one solves with its
// diagonal block, and those below subtract the result on the tensor cores. Nothing is inverted.

#include <primitives.cuh>

typedef long long Index;

// These must match panel.py.
constexpr int SIDE = 32, LEAF = 256;

// Returns the index of L[row][column] in a triangle that is packed by columns.
__device__ constexpr int packed(int row, int column) { return column * (2 * SIDE - 1 - column) / 2 + row - column - 1; }

// Each row is rotated, so that the four that a warp reads at once lie in different banks.
struct Square {
    double entries[SIDE][SIDE];
    __device__ double& operator()(int row, int column) { return entries[row][(column + 4 * row) % SIDE]; }
};

extern "C" __global__ void __launch_bounds__(LEAF, 2)
    solve_lower(Index rows, Index columns, const double* l, Index stride, double* b, Index down, Index across) {
    alignas(16) __shared__ double diagonals[LEAF / SIDE][SIDE * (SIDE - 1) / 2];
    alignas(16) __shared__ Square solved[2];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int top = warp * SIDE, height = rows - top, width = min((Index)SIDE, columns - (Index)blockIdx.x * SIDE);
    b += top * down + (Index)blockIdx.x * SIDE * across;
    l += top;

    double c[4][4][2];
    auto for_my_entries = [&](auto body) {
#pragma unroll
        for (int k = 0; k < 32; k++) body(8 * (k / 8) + g, 8 * (k / 2 % 4) + 2 * t + k % 2, c[k / 8][k / 2 % 4][k % 2]);
    };
    for_my_entries(
        [&](int i, int j, double& entry) { entry = i < height && j < width ? b[i * down + j * across] : 0; });
    double* diagonal = diagonals[warp];
#pragma unroll
    for (int k = 0; k < SIDE - 1; k++)
        if (lane > k) diagonal[packed(lane, k)] = lane < height ? l[lane + (top + k) * stride] : 0;

    // Each pass does half a turn, since there are too few registers for a whole one.
    l += g + t * stride;
#pragma unroll 1
    for (int half = 0; half < 2 * warp; half++) {
        double minus_l[4][4];
#pragma unroll
        for (int k = 0; k < 4; k++, l = opaque(l + 4 * stride))
#pragma unroll
            for (int i = 0; i < 4; i++) minus_l[k][i] = 8 * i + g < height ? -l[8 * i] : 0;
        if (half % 2 == 0) meet_block();
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const double above = solved[half / 2 % 2](half % 2 * 16 + 4 * k + t, 8 * j + g);
                multiply_add(c[0][j], c[1][j], minus_l[k][0], minus_l[k][1], above);
                multiply_add(c[2][j], c[3][j], minus_l[k][2], minus_l[k][3], above);
            }
    }

    Square& x = solved[warp % 2];
    for_my_entries([&](int i, int j, double entry) { x(i, j) = entry; });
    __syncwarp();
    double column[SIDE];
#pragma unroll
    for (int i = 0; i < SIDE; i++) column[i] = x(i, lane);
#pragma unroll
    for (int k = 0; k < SIDE; k++) {
        x(k, lane) = column[k];
#pragma unroll
        for (int i = k + 1; i < SIDE; i++) column[i] -= diagonal[packed(i, k)] * column[k];
    }
    meet_block();
    b = opaque(b);
    for_my_entries([&](int i, int j, double) {
        if (i < height && j < width) b[i * down + j * across] = x(i, j);
    });
    for (int turn = warp + 1; turn < blockDim.x / 32; turn++) meet_block();
}
