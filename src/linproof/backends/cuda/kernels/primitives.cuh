// Instructions that C++ cannot express. They need Ampere or later.

// Returns the same pointer, but stops the compiler from computing it early and keeping it in a register.
template <typename T> __device__ T* opaque(T* pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// Returns the same value, but stops the compiler from computing it only where it is used.
__device__ inline double computed_here(double value) {
    asm volatile("" : "+d"(value));
    return value;
}

// Like __syncthreads, but warps may reach it from different places in the code.
__device__ inline void meet_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A packet is written and read in one access, so a reader that sees the tag has the rest too, without a fence.
struct alignas(16) Packet {
    unsigned long long payload;
    unsigned place, tag;
};

__device__ inline void post(Packet* to, Packet packet) {
    asm volatile("{ .reg .b64 h; .reg .b128 p; mov.b64 h, {%2, %3}; mov.b128 p, {%1, h};"
                 "  st.relaxed.gpu.global.b128 [%0], p; }"
                 :
                 : "l"(to), "l"(packet.payload), "r"(packet.place), "r"(packet.tag)
                 : "memory");
}

__device__ inline Packet peek(const Packet* from) {
    Packet packet;
    asm volatile("{ .reg .b64 h; .reg .b128 p; ld.relaxed.gpu.global.b128 p, [%3];"
                 "  mov.b128 {%0, h}, p; mov.b64 {%1, %2}, h; }"
                 : "=l"(packet.payload), "=r"(packet.place), "=r"(packet.tag)
                 : "l"(from)
                 : "memory");
    return packet;
}

// Returns `otherwise` if the condition is false. Without a branch, several such loads are in flight at once.
__device__ inline Packet peek_if(bool condition, const Packet* from, Packet otherwise) {
    asm volatile("{ .reg .pred c; .reg .b64 h; .reg .b128 p; setp.ne.u32 c, %4, 0;"
                 "  mov.b64 h, {%1, %2}; mov.b128 p, {%0, h}; @c ld.relaxed.gpu.global.b128 p, [%3];"
                 "  mov.b128 {%0, h}, p; mov.b64 {%1, %2}, h; }"
                 : "+l"(otherwise.payload), "+r"(otherwise.place), "+r"(otherwise.tag)
                 : "l"(from), "r"((unsigned)condition)
                 : "memory");
    return otherwise;
}

// Only eight bytes arrive whole on every link between GPUs. So each half of these 64 bits has a tag of its own.
struct alignas(16) Tagged {
    unsigned long long low, high;
};

__device__ inline void post(Tagged* to, Tagged words) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" : : "l"(to), "l"(words.low), "l"(words.high) : "memory");
}

__device__ inline Tagged peek(const Tagged* from) {
    Tagged words;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.low), "=l"(words.high)
                 : "l"(from)
                 : "memory");
    return words;
}

// C += A B on the tensor cores, for a warp's A of 16 x 4 and B of 4 x 8. Lane 4g + t holds A[g][t] and A[g + 8][t],
// B[t][g], and the columns 2t and 2t + 1 of C's rows g and g + 8.
__device__ inline void multiply_add(double (&c)[2], double (&c8)[2], double a, double a8, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c8[0]), "+d"(c8[1])
        : "d"(a), "d"(a8), "d"(b));
#else
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};"
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};"
        : "+d"(c[0]), "+d"(c[1]), "+d"(c8[0]), "+d"(c8[1])
        : "d"(a), "d"(a8), "d"(b));
#endif
}
