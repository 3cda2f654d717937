// Enough of CUDA to run our kernels on the host. A block is a thread of the system, and its threads are fibers.

// A fortified longjmp refuses to go to another stack.
#undef _FORTIFY_SOURCE

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

using std::copysign, std::isfinite, std::isnan, std::max, std::min;
#define __global__
#define __device__
#define __shared__ static thread_local
#define __launch_bounds__(...)

struct Dim {
    unsigned x, y;
};
static thread_local Dim gridDim, blockDim, blockIdx, threadIdx;

struct Barrier {
    unsigned expected = 0, arrived = 0, round = 0;
    void open_if_complete() {
        if (arrived == expected) arrived = 0, round++;
    }
};

struct Fiber {
    static constexpr int STACK = 1 << 16;
    std::unique_ptr<char[]> stack{new char[STACK]};
    jmp_buf place;
    Barrier* awaited;
    unsigned round;
    bool has_started, is_done;
};

static thread_local std::vector<Fiber> fibers;
static thread_local jmp_buf scheduler;
static thread_local Barrier of_block, of_warps[32];
static thread_local std::function<void()> kernel;
static thread_local unsigned passes_without_barrier;

// swapcontext would make a system call at every switch.
inline void give_way() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

inline void wait_at(Barrier& barrier) {
    fibers[threadIdx.x].awaited = &barrier, fibers[threadIdx.x].round = barrier.round;
    barrier.arrived++, barrier.open_if_complete(), passes_without_barrier = 0;
    give_way();
}

inline void run_thread() {
    kernel();
    fibers[threadIdx.x].is_done = true;
    for (Barrier* barrier : {&of_block, &of_warps[threadIdx.x / 32]}) barrier->expected--, barrier->open_if_complete();
    _longjmp(scheduler, 1);
}

inline void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.has_started) _longjmp(fiber.place, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack.get(), 0, Fiber::STACK}, context.uc_link = nullptr, fiber.has_started = true;
    makecontext(&context, run_thread, 0);
    setcontext(&context);
}

// A block that polls leaves its core to the one that it waits for. On a busy machine, a yield would cost a time slice.
inline void rest_if_polling() {
    if (++passes_without_barrier % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

inline void run_block(Dim which) {
    blockIdx = which, of_block.expected = blockDim.x;
    fibers.resize(blockDim.x);
    for (unsigned i = 0; i < blockDim.x; i++)
        of_warps[i / 32].expected++, fibers[i].awaited = nullptr, fibers[i].has_started = fibers[i].is_done = false;
    // Run the threads forwards and backwards in turn, so that a missing barrier shows.
    for (unsigned pass = 0; of_block.expected; pass++, rest_if_polling())
        for (unsigned i = 0; i < blockDim.x; i++) {
            Fiber& fiber = fibers[threadIdx.x = pass % 2 ? i : blockDim.x - 1 - i];
            if (fiber.is_done || (fiber.awaited && fiber.awaited->round == fiber.round)) continue;
            fiber.awaited = nullptr;
            resume(fiber);
        }
}

inline void run_grid(Dim grid, unsigned threads, bool cooperative, std::function<void()> body) {
    auto run = [&](Dim which) { gridDim = grid, blockDim = {threads, 1}, kernel = body, run_block(which); };
    std::vector<std::thread> blocks;
    for (unsigned y = 0; y < grid.y; y++)
        for (unsigned x = 0; x < grid.x; x++)
            cooperative ? (void)blocks.emplace_back(run, Dim{x, y}) : run({x, y});
    for (std::thread& block : blocks) block.join();
}

inline void __syncthreads() { wait_at(of_block); }
inline void __syncwarp() { wait_at(of_warps[threadIdx.x / 32]); }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence_system() { __threadfence(); }

// Returns the value of every lane of the warp.
template <typename T> std::array<T, 32> of_lanes(T mine) {
    static thread_local T values[1024];
    values[threadIdx.x] = mine, __syncwarp();
    std::array<T, 32> all;
    std::copy_n(&values[threadIdx.x / 32 * 32], 32, all.begin());
    return __syncwarp(), all;
}

inline unsigned __reduce_max_sync(unsigned, unsigned mine) {
    auto all = of_lanes(mine);
    return *std::max_element(all.begin(), all.end());
}
inline unsigned __reduce_min_sync(unsigned lanes, unsigned mine) { return ~__reduce_max_sync(lanes, ~mine); }
inline bool __any_sync(unsigned lanes, bool mine) { return __reduce_max_sync(lanes, mine); }

inline double __ldcg(const double* from) { return *from; }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xff) * (b >> shift & 0xff);
    return sum;
}
