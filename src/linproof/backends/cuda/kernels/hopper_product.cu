// to[m] = a[m] b[m]^T mod the m-th modulus, on Hopper (sm_90a). The sums never leave the registers.
//
// A block makes tiles of 128 x 256: one thread fetches the operands through a ring of stages, and two warpgroups
// multiply 64 rows each. Two blocks, one above the other, form a cluster in which each fetches half of B for both.

#include <hopper.cuh>
#include <moduli.cuh>

// These must match integers.py.
constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, STEP = 128, STAGES = 4, MULTIPLYING_WARPS = 8;

struct Shared {
    struct {
        char a[TILE_ROWS][STEP], b[2][TILE_COLUMNS / 2][STEP];
    } stages[STAGES];
    // The padding puts eight rows in different banks.
    unsigned short pairs[MULTIPLYING_WARPS][16][TILE_COLUMNS / 2 + 8];
    Ring<STAGES, 2, MULTIPLYING_WARPS> ring;
};

// Returns wgmma's descriptor for swizzled rows of 128 bytes, in groups of eight.
__device__ unsigned long long operand(const void* shared) {
    return (at(shared) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)

__device__ __forceinline__ void multiply_32(int (&d)[128], unsigned long long a, unsigned long long b, int add) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned.m64n256k32.s32.u8.u8 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
        "}, %128, %129, add; }"
        : SUMS_64(0), SUMS_64(64)
        : "l"(a), "l"(b), "r"(add));
}

// Clusters come in waves of `abreast`, and each makes `turns` pairs of tiles. A wave's tiles are neighbours under one
// modulus, so that they find most of their operands in L2.
extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(32 * MULTIPLYING_WARPS + 32, 1)
    multiply(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, Index moduli, Index rows,
             Index columns, Index depth, unsigned char* to, Index abreast, Index turns) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *(Shared*)memory;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, cluster = blockIdx.x / 2, half = blockIdx.x % 2;
    const int across = (columns - 1) / TILE_COLUMNS + 1, down = (rows - 1) / (2 * TILE_ROWS) + 1;
    const int wave = abreast, first = cluster / wave * wave * turns + cluster % wave;
    const int stop = min(first + wave * turns, moduli * down * across), steps = (depth - 1) / STEP + 1;

    shared.ring.open();

    auto for_my_tiles = [&](auto body) {
        for (int tile = first; tile < stop; tile += wave)
            body(tile / across / down, (tile / across % down * 2 + half) * TILE_ROWS, tile % across * TILE_COLUMNS);
    };
    unsigned step = 0;
    if (warp < MULTIPLYING_WARPS) {
        int sums[128] = {};
        for_my_tiles([&](int m, int top, int left) {
            for (int k = 0; k < steps; k++, step++) {
                auto& stage = shared.stages[step % STAGES];
                shared.ring.await_full(step);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
                for (int part = 0; part < STEP / 32; part++)
                    multiply_32(sums, operand(stage.a[warp / 4 * 64]) + 2 * part, operand(stage.b) + 2 * part,
                                k + part);
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (k > 0) shared.ring.release(step - 1);
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            shared.ring.release(step - 1);
#pragma unroll
            for (int& sum : sums) asm volatile("" : "+r"(sum)::"memory");

            // A lane holds pairs of columns, and writes 16 at once.
            const Reducer reduced(m);
            auto& pairs = shared.pairs[warp];
#pragma unroll
            for (int k = 0; k < 64; k++)
                pairs[k % 2 * 8 + lane / 4][k / 2 * 4 + lane % 4] =
                    reduced(sums[2 * k]) + 256 * reduced(sums[2 * k + 1]);
            __syncwarp();
#pragma unroll
            for (int row = lane / 16; row < 16; row += 2) {
                const int i = top + 16 * warp + row, j = left + lane % 16 * 16;
                if (i < rows && j < columns)
                    __stcs((uint4*)&to[(m * rows + i) * columns + j], *(uint4*)&pairs[row][lane % 16 * 8]);
            }
            __syncwarp();
        });
    } else if (lane == 0) {
        for_my_tiles([&](int m, int top, int left) {
            for (int k = 0; k < steps; k++, step++) {
                auto& stage = shared.stages[step % STAGES];
                const unsigned barrier = shared.ring.claim(step, sizeof(stage));
                fetch(stage.a, a, k * STEP, top, m, barrier);
                fetch(stage.b[half], b, k * STEP, left + half * TILE_COLUMNS / 2, m, barrier, 0b11);
            }
        });
    }
    shared.ring.close();
}
