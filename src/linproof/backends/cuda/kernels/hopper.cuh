// Hopper's copy engine, and the barriers on which the blocks of a cluster wait for it and for each other.

struct alignas(64) TensorMap {
    char opaque[128];
};

__device__ inline unsigned at(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ inline void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Guards a ring of stages in shared memory. `step` counts the stages that have passed through it.
template <int STAGES, int BLOCKS, int READING_WARPS> struct Ring {
    unsigned long long full[STAGES], empty[STAGES];

    // All threads of the cluster call this.
    __device__ void open() {
        if (threadIdx.x < STAGES) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(at(&full[threadIdx.x])));
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at(&empty[threadIdx.x])),
                         "n"(BLOCKS * READING_WARPS));
            asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
        }
        meet_cluster();
    }

    // All threads call this too, since another block may still signal into the memory of this one.
    __device__ void close() {
        __syncwarp();
        meet_cluster();
    }

    // One thread calls this, and then fetches `bytes` bytes into the stage. Returns the barrier that counts them.
    __device__ unsigned claim(unsigned step, unsigned bytes) {
        await(&empty[step % STAGES], step / STAGES % 2 ^ 1);
        const unsigned barrier = at(&full[step % STAGES]);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
        return barrier;
    }

    __device__ void await_full(unsigned step) { await(&full[step % STAGES], step / STAGES % 2); }

    // A stage is free when every reading warp of every block has called this. The reads must have finished.
    __device__ void release(unsigned step) {
        if (threadIdx.x % 32 < BLOCKS)
            asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
                         "  mbarrier.arrive.shared::cluster.b64 _, [theirs]; }"
                         ::"r"(at(&empty[step % STAGES])), "r"(threadIdx.x % 32) : "memory");
    }

  private:
    __device__ void await(const void* barrier, unsigned parity) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "  @!done bra AGAIN; }" ::"r"(at(barrier)), "r"(parity) : "memory");
    }
};

// Fetches one box of a tensor, with zeros beyond its ends.
__device__ inline void fetch(void* to, const TensorMap& map, int x, int y, int z, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(at(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier) : "memory");
}

// Fetches the box into each block of the cluster whose bit is set.
__device__ inline void fetch(void* to, const TensorMap& map, int x, int y, int z, unsigned barrier,
                             unsigned short blocks) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(at(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(blocks) : "memory");
}
