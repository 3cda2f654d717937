using Word = unsigned long long;

// Each step can be undone, so no two words have the same hash.
__device__ inline Word hash(Word value) {
    value = (value ^ value >> 31) * 6364136223846793005ULL;
    value = (value ^ value >> 32) * 6364136223846793005ULL;
    return value ^ value >> 29;
}
