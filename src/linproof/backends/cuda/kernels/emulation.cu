// The steps of an emulated product, as backends/device.py defines them. Sizes and strides are in elements.
// A line is a row of A or a column of B. Neighbouring threads take neighbouring lines, which are adjacent in memory.

#include <moduli.cuh>

typedef unsigned long long Bits;

// These must match integers.py. A block takes LINES lines, and splits their depth among its threads.
constexpr int THREADS = 256, LINES = 32, PARTS = THREADS / LINES;
// A thread writes this many residues at once, for each modulus. Padded depths are multiples of it.
constexpr int RUN = 16;

// Returns 2^(quarters/4) without its whole powers of two. These must match backends/device.py.
__device__ double root(int quarters) {
    if (quarters & 2) return quarters & 1 ? 1.681792830507429 : 1.4142135623730951;
    return quarters & 1 ? 1.189207115002721 : 1;
}

// Returns the largest e with 2^(e/4) <= x.
__device__ int quarters_below(double x) {
    const double factor = ldexp(x, -ilogb(x));
    return 4 * ilogb(x) + (factor >= root(1)) + (factor >= root(2)) + (factor >= root(3));
}

// Returns the exponent of a line whose squares overflow or underflow a double.
__device__ double careful_exponent(const double* line, Index depth, Index across, double most) {
    double largest = 0, squares = 0;
    for (Index k = 0; k < depth; k++) {
        if (!isfinite(line[k * across])) return nan("");
        largest = fmax(largest, fabs(line[k * across]));
    }
    if (largest == 0) return 0;
    int shift = ilogb(largest) + 1;
    for (Index k = 0; k < depth; k++) {
        double scaled = ldexp(line[k * across], -shift);
        squares += scaled * scaled;
    }
    return quarters_below(most / sqrt(squares)) - 4 * shift;
}

extern "C" __global__ void exponents(Index count, Index depth, double* to, const double* lines, Index down,
                                     Index across, double most) {
    __shared__ double sums[THREADS];
    Index i = (Index)blockIdx.x * LINES + threadIdx.x % LINES;
    double squares = 0;
    if (i < count) {
#pragma unroll 16
        for (Index k = threadIdx.x / LINES; k < depth; k += PARTS)
            squares += lines[i * down + k * across] * lines[i * down + k * across];
    }
    sums[threadIdx.x] = squares;
    __syncthreads();
    if (threadIdx.x >= LINES || i >= count) return;
    for (int part = 1; part < PARTS; part++) squares += sums[part * LINES + threadIdx.x];
    bool is_usual = squares > 0x1p-900 && squares < 0x1p900;
    to[i] =
        is_usual ? quarters_below(most / sqrt(squares)) : careful_exponent(lines + i * down, depth, across, most);
}

// Returns 256^k mod p in byte k - first.
__device__ constexpr unsigned byte_weights(unsigned p, int first) {
    unsigned packed = 0;
    for (int k = 0; k < 4; k++) packed |= (1ull << 8 * (first + k)) % p << 8 * k;
    return packed;
}

struct alignas(RUN) Run {
    unsigned fours[RUN / 4];
};

// `biased` are integers plus 2^63. Their bytes, each times its weight, add up to a small number of the same residue.
template <int M = 0>
__device__ void write_residues(const Bits (&biased)[RUN], Index moduli, unsigned shift, Run* to, Index between) {
    if constexpr (M < MOST_MODULI) {
        if (M >= moduli) return;
        constexpr unsigned P = modulus(M), LOW = byte_weights(P, 0), HIGH = byte_weights(P, 4);
        constexpr unsigned START = P - (1ull << 63) % P, RECIPROCAL = ((1ull << 32) + P - 1) / P;
        Run run = {};
#pragma unroll
        for (int r = 0; r < RUN; r++) {
            unsigned sum = __dp4a((unsigned)biased[r], LOW, __dp4a((unsigned)(biased[r] >> 32), HIGH, START + shift));
            run.fours[r / 4] += (sum - __umulhi(sum, RECIPROCAL) * P) << r % 4 * 8;
        }
#pragma unroll
        for (unsigned& four : run.fours) four ^= shift * 0x01010101;
        to[M * between] = run;
        write_residues<M + 1>(biased, moduli, shift, to, between);
    }
}

// `to` is [moduli][padded_count][padded_depth], and `least` 0 or -128. A warp reads and writes in pieces of 64 bytes.
extern "C" __global__ void residues(Index count, Index depth, Index moduli, Index padded_count, Index padded_depth,
                                    Run* to, const double* lines, Index down, Index across,
                                    const double* exponents, Index least) {
    Index i = (Index)blockIdx.x * LINES + threadIdx.x / (8 * PARTS) * 8 + threadIdx.x % 8;
    Index run = blockIdx.y * PARTS + threadIdx.x / 8 % PARTS, runs = padded_depth / RUN;
    if (i >= padded_count || run >= runs) return;
    bool counts = i < count && !isnan(exponents[i]);
    int quarters = counts ? (int)exponents[i] : 0, exponent = quarters >> 2;
    // Scale by two factors, since their product may be outside the range of a double.
    double first = ldexp(1.0, exponent / 2), second = ldexp(root(quarters), exponent - exponent / 2);
    Bits biased[RUN];
#pragma unroll
    for (int r = 0; r < RUN; r++) {
        Index k = run * RUN + r;
        double entry = counts && k < depth ? lines[i * down + k * across] : 0;
        biased[r] = llrint(entry * first * second) ^ 1ull << 63;
    }
    write_residues(biased, moduli, -least, to + i * runs + run, padded_count * runs);
}

struct alignas(16) FourSums {
    int each[4];
};

// to = sums mod the m-th modulus, in bytes.
extern "C" __global__ void reduce(Index fours, unsigned* to, const FourSums* sums, Index m) {
    Index i = (Index)blockIdx.x * THREADS + threadIdx.x;
    if (i >= fours) return;
    Reducer reduced(m);
    FourSums four = sums[i];
    to[i] =
        reduced(four.each[0]) | reduced(four.each[1]) << 8 | reduced(four.each[2]) << 16 | reduced(four.each[3]) << 24;
}

// Blocks tile the columns along x, four to a thread, and stride over the rows along y. The strides of `products` are
// in units of four bytes.
extern "C" __global__ void subtract_rebuilt(Index rows, Index columns, Index moduli, double* c, Index stride,
                                            const unsigned* products, Index modulus_stride, Index product_stride,
                                            const Index* weights, double unit, const double* of_rows,
                                            const double* of_columns) {
    // A thread rebuilds adjacent entries, but a warp must write adjacent ones, so they pass through shared memory.
    __shared__ double fractions[4 * THREADS];
    const Index left = (Index)blockIdx.x * 4 * THREADS, my_four = left / 4 + threadIdx.x;
    const int first_of_mine = threadIdx.x / 32 * 128 + threadIdx.x % 32;
    for (Index i = blockIdx.y; i < rows; i += gridDim.y) {
        unsigned fours[MOST_MODULI];
        double old[4];
#pragma unroll
        for (int m = 0; m < MOST_MODULI; m++)
            fours[m] =
                m < moduli && 4 * my_four < columns ? products[m * modulus_stride + i * product_stride + my_four] : 0;
#pragma unroll
        for (int k = 0; k < 4; k++)
            if (left + first_of_mine + 32 * k < columns) old[k] = c[i * stride + left + first_of_mine + 32 * k];

        Bits head[4] = {};
        unsigned tail[4] = {};
#pragma unroll
        for (int m = 0; m < MOST_MODULI; m++) {
            if (m >= moduli) break;
#pragma unroll
            for (int k = 0; k < 4; k++) {
                unsigned product = fours[m] >> 8 * k & 0xff;
                head[k] += product * (Bits)weights[2 * m];
                tail[k] += product * (unsigned)weights[2 * m + 1];
            }
        }
#pragma unroll
        for (int k = 0; k < 4; k++)
            fractions[4 * threadIdx.x + k] = (double)(Index)(head[k] + (tail[k] >> 20)) + (tail[k] & 0xfffff) * 0x1p-20;
        __syncwarp();
#pragma unroll
        for (int k = 0; k < 4; k++) {
            Index j = left + first_of_mine + 32 * k;
            if (j >= columns) break;
            double exponent = of_rows[i] + of_columns[j];
            int quarters = isnan(exponent) ? 0 : -(int)exponent;
            double product = ldexp(fractions[first_of_mine + 32 * k] * (unit * root(quarters)), quarters >> 2);
            c[i * stride + j] = old[k] - (isnan(exponent) ? exponent : product);
        }
        __syncwarp();
    }
}
