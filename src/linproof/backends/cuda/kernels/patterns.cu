// Patterns for testing memory and copies. A word's value follows from its place, so no second copy is needed.

#include "hash.cuh"

__device__ Word pattern(Word place, Word seed, Word mask) { return seed ? hash(place + (seed << 48)) ^ mask : mask; }

extern "C" __global__ void write_pattern(Word* words, Word count, Word first, Word seed, Word mask) {
    for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Word(gridDim.x) * blockDim.x)
        words[i] = pattern(first + i, seed, mask);
}

// tally[0] counts the wrong words, and tally[1] gathers their wrong bits.
extern "C" __global__ void verify_pattern(const Word* words, Word count, Word first, Word seed, Word mask,
                                          Word* tally) {
    Word wrong = 0, bits = 0;
    for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Word(gridDim.x) * blockDim.x) {
        Word difference = words[i] ^ pattern(first + i, seed, mask);
        wrong += difference != 0;
        bits |= difference;
    }
    if (wrong) {
        atomicAdd(&tally[0], wrong);
        atomicOr(&tally[1], bits);
    }
}

// The floats of a collective. The parameters are the fields of `Values`, in comm/sweep.py.
__device__ float value_at(Word i, Word first, Word mask, Word scale, Word offset, Word piece, Word stride) {
    const Word place = stride ? i / piece * stride + i % piece : i;
    return unsigned(scale * (hash(first + place) & mask) + offset);
}

extern "C" __global__ void write_values(float* values, Word count, Word first, Word mask, Word scale, Word offset,
                                        Word piece, Word stride) {
    for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Word(gridDim.x) * blockDim.x)
        values[i] = value_at(i, first, mask, scale, offset, piece, stride);
}

extern "C" __global__ void verify_values(const float* values, Word count, Word first, Word mask, Word scale,
                                         Word offset, Word piece, Word stride, Word* tally) {
    Word wrong = 0;
    for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += Word(gridDim.x) * blockDim.x)
        wrong += __float_as_uint(values[i]) != __float_as_uint(value_at(i, first, mask, scale, offset, piece, stride));
    if (wrong) atomicAdd(tally, wrong);
}
