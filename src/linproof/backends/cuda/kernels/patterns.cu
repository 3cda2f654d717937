// Patterns for testing memory and copies. A word's value follows from its place, so no second copy is needed.

using word = unsigned long long;

__device__ word pattern(word place, word seed, word mask) {
    if (seed == 0) return mask;
    // Each step can be undone, so no two places have the same value.
    word value = (place + (seed << 48)) * 6364136223846793005ULL;
    value = (value ^ value >> 32) * 6364136223846793005ULL;
    return value ^ value >> 29 ^ mask;
}

extern "C" __global__ void write_pattern(word* words, word count, word first, word seed, word mask) {
    for (word i = word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += word(gridDim.x) * blockDim.x)
        words[i] = pattern(first + i, seed, mask);
}

// tally[0] counts the wrong words, and tally[1] gathers their wrong bits.
extern "C" __global__ void verify_pattern(const word* words, word count, word first, word seed, word mask,
                                          word* tally) {
    word wrong = 0, bits = 0;
    for (word i = word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += word(gridDim.x) * blockDim.x) {
        word difference = words[i] ^ pattern(first + i, seed, mask);
        wrong += difference != 0;
        bits |= difference;
    }
    if (wrong) {
        atomicAdd(&tally[0], wrong);
        atomicOr(&tally[1], bits);
    }
}
