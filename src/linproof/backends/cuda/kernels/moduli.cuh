// The moduli of an emulated product. They must match backends/device.py.

typedef long long Index;

constexpr int MOST_MODULI = 16;

__device__ constexpr unsigned modulus(int m) {
    // Each byte holds one modulus, minus one.
    return 1 + (unsigned char)((m < 8 ? 0xe8eef0f6fafcfeffull : 0xc0c4c6d2d8dee2e4ull) >> m % 8 * 8);
}

// Computes x mod p without a division. It is exact for x from -2^28 to 2^29.
struct Reducer {
    unsigned p, multiple, reciprocal;

    __device__ Reducer(int m)
        : p(modulus(m)), multiple(((1u << 28) / p + 1) * p), reciprocal(((1ull << 38) + p - 1) / p) {}

    __device__ unsigned operator()(int x) const {
        unsigned positive = x + multiple;
        return positive - (__umulhi(positive, reciprocal) >> 6) * p;
    }
};
