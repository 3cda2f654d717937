// The operands of the gemm workload, and the checks of its products. NVRTC has no headers for the narrow formats, so
// a format is given by its bytes and the bits of its exponent. An integer has no exponent.

#include "hash.cuh"

using Index = long long;
constexpr int WARP = 32;

struct alignas(16) WordPair {
    Word low, high;
};

// Subnormal numbers of the narrow formats are never written.
__device__ double read(const void* matrix, Index place, int bytes, int exponent_bits) {
    if (bytes == 8) return static_cast<const double*>(matrix)[place];
    if (exponent_bits == 0)
        return bytes == 4 ? static_cast<const int*>(matrix)[place] : static_cast<const signed char*>(matrix)[place];
    if (bytes == 4) return static_cast<const float*>(matrix)[place];
    const unsigned bits = bytes == 2 ? static_cast<const unsigned short*>(matrix)[place]
                                     : static_cast<const unsigned char*>(matrix)[place];
    const int sign_bit = 8 * bytes - 1, fraction_bits = sign_bit - exponent_bits;
    const unsigned magnitude = bits & ((1u << sign_bit) - 1), rebias = (128 - (1 << (exponent_bits - 1))) << 23;
    return magnitude ? __uint_as_float(bits >> sign_bit << 31 | ((magnitude << (23 - fraction_bits)) + rebias)) : 0;
}

// Truncates the value to the significand. That is shorter than the format's own for TF32.
__device__ void write(void* matrix, Index place, float value, int bytes, int exponent_bits, int significand_bits) {
    if (exponent_bits == 0) {
        static_cast<signed char*>(matrix)[place] = max(int(value), -128);
        return;
    }
    const unsigned all = __float_as_uint(value), dropped = 24 - significand_bits;
    if (bytes == 4) {
        static_cast<unsigned*>(matrix)[place] = all >> dropped << dropped;
        return;
    }
    const int magnitude = int(all & 0x7fffffff) - ((128 - (1 << (exponent_bits - 1))) << 23);
    const unsigned bits = magnitude < 1 << 23 ? 0 : all >> 31 << (8 * bytes - 1) | magnitude >> dropped;
    if (bytes == 2)
        static_cast<unsigned short*>(matrix)[place] = bits;
    else
        static_cast<unsigned char*>(matrix)[place] = bits;
}

// Writes whole numbers from -most to most. If most is 0, it writes any numbers from -span to just under span.
extern "C" __global__ void generate(void* matrix, Index count, Index bytes, Index exponent_bits, Index significand_bits,
                                    Index seed, Index most, Index span) {
    for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Index(gridDim.x) * blockDim.x) {
        const Word random = hash(seed + i);
        const Index whole = Index(__umul64hi(random, 2 * most + 1)) - most;
        if (bytes == 8) {
            static_cast<double*>(matrix)[i] = most ? whole : Index(random) * 0x1p-63 * span;
        } else {
            const float value = most ? int(whole) : __int2float_rz(int(random >> 32)) * 0x1p-31f * int(span);
            write(matrix, i, value, bytes, exponent_bits, significand_bits);
        }
    }
}

template <typename T> __device__ T sum_of_warp(T value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// Adds a hash of each word and its place to a digest. The sum does not depend on the order of the threads.
extern "C" __global__ void add_digest(const WordPair* pairs, Index count, Word* digests, Index slot) {
    Word sum = 0;
#pragma unroll 4
    for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Index(gridDim.x) * blockDim.x) {
        const WordPair pair = pairs[i];
        sum += hash(pair.low + (2 * i << 32)) + hash(pair.high + ((2 * i + 1) << 32));
    }
    sum = sum_of_warp(sum);
    if (threadIdx.x % WARP == 0) atomicAdd(&digests[slot], sum);
}

// Adds M x to a vector, for a row-major M. Each warp has one row. With whole, a fraction in M gives NaN.
extern "C" __global__ void add_row_sums(double* to, const void* matrix, Index rows, Index columns, Index bytes,
                                        Index exponent_bits, const double* x, Index whole) {
    const Index row = (Index(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    if (row >= rows) return;
    double sum = 0;
#pragma unroll 8
    for (Index column = threadIdx.x % WARP; column < columns; column += WARP) {
        const double value = read(matrix, row * columns + column, bytes, exponent_bits);
        sum += whole && value != rint(value) ? __longlong_as_double(-1) : value * x[column];
    }
    sum = sum_of_warp(sum);
    if (threadIdx.x % WARP == 0) to[row] += sum;
}

// Adds M^T x to a vector. Each thread has one column, and the rows are divided along the grid's y.
extern "C" __global__ void add_column_sums(double* to, const void* matrix, Index rows, Index columns, Index bytes,
                                           Index exponent_bits, const double* x) {
    const Index column = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    double sum = 0;
#pragma unroll 8
    for (Index row = blockIdx.y; row < rows; row += gridDim.y)
        sum += read(matrix, row * columns + column, bytes, exponent_bits) * x[row];
    atomicAdd(&to[column], sum);
}
