// The search for a pivot among the blocks of one GPU.

#include <primitives.cuh>

typedef long long Index;
typedef unsigned long long Bits;

// These must match strip.py, which also defines ROWS, WIDTH, SPILLS and DISTRIBUTED.
constexpr int THREADS = 256, STRIP = 128, MOST_BLOCKS = 160;
constexpr int WARPS = THREADS / 32;
constexpr unsigned ALL = ~0u, NOWHERE = ~0u;

// Even and odd columns have one mailbox each. Two are enough, since no block can get two columns ahead of another.
struct Mailbox {
    Packet bids[MOST_BLOCKS];
    Packet rows[MOST_BLOCKS][32];
};

// The bits of |entry| sort as the values do, with NaN the greatest.
__device__ Bits size_of(Bits entry) { return entry & ~(1ull << 63); }

// A candidate for the pivot. Of two that are equal, the one with the lower place wins, as in LAPACK.
struct Bid {
    Bits size = 0;
    unsigned place = NOWHERE;
    // The row, block or rank that it comes from.
    unsigned origin = 0;

    __device__ void raise(Bid other) {
        if (other.size > size || (other.size == size && other.place < place)) *this = other;
    }

    // The result has no origin.
    __device__ Bid best_of_warp() const {
        unsigned my_high = size >> 32, my_low = size;
        unsigned high = __reduce_max_sync(ALL, my_high);
        unsigned low = __reduce_max_sync(ALL, my_high == high ? my_low : 0);
        return {(Bits)high << 32 | low, __reduce_min_sync(ALL, my_high == high && my_low == low ? place : NOWHERE)};
    }

    __device__ Bid best_of_warp_with_origin() const {
        Bid best = best_of_warp();
        best.origin = __reduce_max_sync(ALL, place == best.place ? origin : 0);
        return best;
    }
};

// Lets a kernel that waits for other ranks end with its process. Under MPS it would otherwise spin for ever.
struct Liveness {
    // A robust mutex in host memory, in which Linux sets FUTEX_OWNER_DIED.
    const volatile unsigned* mutex;
    bool* has_ended;
    unsigned polls = 0;

    __device__ bool keeps_waiting() {
        if (!DISTRIBUTED || ++polls % 1024 || !(*mutex & 0x40000000)) return true;
        *has_ended = true;
        return false;
    }
};

__device__ Bid best_of_block(Bid mine) {
    __shared__ Bits sizes[WARPS];
    __shared__ unsigned places[WARPS];
    Bid best = mine.best_of_warp();
    if (threadIdx.x % 32 == 0) sizes[threadIdx.x / 32] = best.size, places[threadIdx.x / 32] = best.place;
    __syncthreads();
    return Bid{sizes[threadIdx.x % WARPS], places[threadIdx.x % WARPS]}.best_of_warp();
}

// A pivot row: one entry in each lane of a warp. `source` is its row in this rank's strip, or -1.
struct Pivot {
    Bits entry;
    unsigned place;
    int source;
    // This is 1 / |pivot|. It is computed from the bid, while the row is still on its way.
    double reciprocal;
};

__device__ double reciprocal_of(Bid bid) { return computed_here(1 / __longlong_as_double(bid.size)); }

// The first warp calls this.
__device__ Pivot best_of_grid(const Mailbox& box, unsigned tag, Liveness liveness) {
    Packet bids[MOST_BLOCKS / 32];
    for (bool complete = false; !complete && liveness.keeps_waiting();) {
        complete = true;
#pragma unroll
        for (int k = 0; k < MOST_BLOCKS / 32; k++)
            bids[k] = peek_if(32 * k + threadIdx.x < gridDim.x, &box.bids[32 * k + threadIdx.x], {0, NOWHERE, tag});
#pragma unroll
        for (Packet bid : bids) complete &= bid.tag == tag;
    }
    // On one rank a place has room for its block in the same word, which saves a reduction.
    Bid best;
#pragma unroll
    for (unsigned k = 0; k < MOST_BLOCKS / 32; k++) {
        if (k > 0 && 32 * k >= gridDim.x) break;
        const unsigned block = 32 * k + threadIdx.x;
        best.raise({bids[k].payload, DISTRIBUTED ? bids[k].place : bids[k].place << 8 | block, block});
    }
    best = DISTRIBUTED ? best.best_of_warp_with_origin() : best.best_of_warp();
    if (!DISTRIBUTED) best = {best.size, best.place >> 8, best.place & 0xff};
    if (DISTRIBUTED && best.place == NOWHERE) return {0, NOWHERE, -1};
    const Packet* from = &box.rows[best.origin][threadIdx.x % WIDTH];
    Packet entry = peek(from);
    const double reciprocal = reciprocal_of(best);
    while (entry.tag != tag && liveness.keeps_waiting()) entry = peek(from);
    return {entry.payload, best.place, (int)entry.place, reciprocal};
}
