// A host version of the kernels' own primitives.cuh.

#include <mutex>

struct alignas(16) Packet {
    unsigned long long payload;
    unsigned place, tag;
};

static std::mutex packets;

template <typename T> T* opaque(T* pointer) { return pointer; }

inline double computed_here(double value) { return value; }

inline void meet_block() { __syncthreads(); }

inline void post(Packet* to, Packet packet) {
    std::lock_guard held(packets);
    *to = packet;
}

inline Packet peek(const Packet* from) {
    give_way();
    std::lock_guard held(packets);
    return *from;
}

inline Packet peek_if(bool condition, const Packet* from, Packet otherwise) {
    return condition ? peek(from) : otherwise;
}

struct alignas(16) Tagged {
    unsigned long long low, high;
};

// Other threads run between the two halves, since a link may deliver them apart.
inline void post(volatile Tagged* to, Tagged words) { to->high = words.high, give_way(), to->low = words.low; }

inline Tagged peek(const volatile Tagged* from) {
    give_way();
    return {from->low, from->high};
}

inline void multiply_add(double (&c)[2], double (&c8)[2], double a, double a8, double b) {
    struct Operands {
        double a, a8, b;
    };
    const auto lanes = of_lanes(Operands{a, a8, b});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int j = 0; j < 2; j++)
        for (int k = 0; k < 4; k++) {
            c[j] += lanes[4 * g + k].a * lanes[4 * (2 * t + j) + k].b;
            c8[j] += lanes[4 * g + k].a8 * lanes[4 * (2 * t + j) + k].b;
        }
}
