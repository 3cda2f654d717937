// An entry of netlib's random matrix, from its row's state and its column's jump. See hpl/solver/generator.py.

typedef unsigned long long State;

__device__ inline double entry(State state, State multiplier, State increment) {
    return 0.5 - (double)(multiplier * state + increment) * 0x1p-64;
}
