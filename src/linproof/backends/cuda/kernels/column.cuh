// The search for a pivot among the ranks of a process column. Block 0 speaks for its rank.
//
// With peer access it writes to every rank's inbox. Otherwise the hosts relay the messages, and block 0 puts the result
// in its own inbox. All blocks then read that. These layouts must match pivot_comm.py.

#include <bids.cuh>

struct Candidate {
    Tagged entries[32];
    // The row's place, and its source in the high half.
    Tagged origin;
};

// `candidates` has one for each rank for even columns, and again for odd ones.
struct Inbox {
    // After each WIDTH columns, the pivot rows' entries in the rest of the strip.
    Tagged rest[32 * STRIP];
    Candidate candidates[1];
};

// This is in host memory. The GPU numbers its requests, and the host answers with the same number.
struct Relay {
    alignas(128) volatile Bits request;
    alignas(128) volatile Bits answer;
    alignas(128) volatile Bits rest[32 * STRIP];
    Candidate own, candidates[1];
};

__device__ Tagged with_tag(Bits bits, Bits tag) { return {tag << 32 | (unsigned)bits, tag << 32 | bits >> 32}; }
__device__ bool has_tag(Tagged words, unsigned tag) { return words.low >> 32 == tag && words.high >> 32 == tag; }
__device__ Bits bits_of(Tagged words) { return words.high << 32 | (unsigned)words.low; }

struct Column {
    int rank, ranks;
    Inbox* inbox;
    // Either the distance in bytes from this inbox to that of each rank, or the relay.
    const Index* offsets;
    Relay* relay;
    Liveness liveness;

    __device__ Inbox* inbox_of(int peer) const { return (Inbox*)((char*)inbox + offsets[peer]); }

    __device__ void send(Candidate* to, Pivot pivot, unsigned tag) const {
        post(&to->entries[threadIdx.x], with_tag(pivot.entry, tag));
        if (threadIdx.x == 0) post(&to->origin, with_tag((Bits)pivot.source << 32 | pivot.place, tag));
    }

    // Only the candidate with the index `own` keeps its source.
    __device__ Pivot best_of(const Candidate* candidates, int count, unsigned own, unsigned tag) {
        Bid best;
        for (unsigned each = threadIdx.x; each < count; each += 32) {
            Tagged entry, origin;
            do entry = peek(candidates[each].entries), origin = peek(&candidates[each].origin);
            while (!(has_tag(entry, tag) && has_tag(origin, tag)) && liveness.keeps_waiting());
            best.raise({size_of(bits_of(entry)), (unsigned)bits_of(origin), each});
        }
        best = best.best_of_warp_with_origin();
        const Candidate* winner = &candidates[best.origin];
        Tagged entry = peek(&winner->entries[threadIdx.x]), origin = peek(&winner->origin);
        const double reciprocal = reciprocal_of(best);
        while (!(has_tag(entry, tag) && has_tag(origin, tag)) && liveness.keeps_waiting())
            entry = peek(&winner->entries[threadIdx.x]), origin = peek(&winner->origin);
        return {bits_of(entry), best.place, best.origin == own ? (int)(bits_of(origin) >> 32) : -1, reciprocal};
    }

    // One thread calls this, after a system fence in all that have written.
    __device__ void ask_host(Bits request) {
        relay->request = request;
        while (relay->answer != request && liveness.keeps_waiting()) {}
        __threadfence_system();
    }

    // The first warp of every block calls this.
    __device__ Pivot best_of_ranks(const Mailbox& box, unsigned tag) {
        const int half = tag % 2 * ranks;
        if (blockIdx.x == 0) {
            const Pivot own = best_of_grid(box, tag, liveness);
            if (relay) {
                send(&relay->own, own, tag);
                __threadfence_system(), __syncwarp();
                if (threadIdx.x == 0) ask_host(2ull * tag);
                __syncwarp();
                send(&inbox->candidates[0] + half, best_of(relay->candidates, ranks, rank, tag), tag);
            } else {
                for (int peer = 0; peer < ranks; peer++) send(&inbox_of(peer)->candidates[0] + half + rank, own, tag);
            }
        }
        return best_of(&inbox->candidates[0] + half, relay ? 1 : ranks, relay ? 0 : rank, tag);
    }

    // Gives all ranks the entries of WIDTH pivot rows in `count` columns, a column for each thread. On entry, block 0's
    // `x` holds those of the rows that are here. All threads of every block call this.
    __device__ void share_rest(double (&x)[WIDTH], const int* sources, int count, unsigned tag) {
        const int me = threadIdx.x;
        if (blockIdx.x == 0 && relay) {
#pragma unroll
            for (int k = 0; k < WIDTH; k++)
                if (me < count) relay->rest[k * count + me] = sources[k] < 0 ? 0 : __double_as_longlong(x[k]);
            __threadfence_system(), __syncthreads();
            if (me == 0) ask_host(2ull * tag + 1);
            __syncthreads();
            if (me >= count) return;
#pragma unroll
            for (int k = 0; k < WIDTH; k++) x[k] = __longlong_as_double(relay->rest[k * count + me]);
#pragma unroll
            for (int k = 0; k < WIDTH; k++)
                post(&inbox->rest[k * STRIP + me], with_tag(__double_as_longlong(x[k]), tag));
            return;
        }
        if (me >= count) return;
        for (int peer = 0; blockIdx.x == 0 && peer < ranks; peer++) {
            Tagged* to = &inbox_of(peer)->rest[me];
#pragma unroll
            for (int k = 0; k < WIDTH; k++)
                if (sources[k] >= 0) post(to + k * STRIP, with_tag(__double_as_longlong(x[k]), tag));
        }
        bool complete;
        do {
            complete = true;
#pragma unroll
            for (int k = 0; k < WIDTH; k++) {
                const Tagged words = peek(&inbox->rest[k * STRIP + me]);
                complete &= has_tag(words, tag), x[k] = __longlong_as_double(bits_of(words));
            }
        } while (!complete && liveness.keeps_waiting());
    }
};
