// Runs CUDA kernel source on a CPU: what csrc/cuda/portable.h provides, without CUDA.
//
// Blocks run one after another. Each of a block's threads is a fiber, which runs until it has to wait for others.
// Under ThreadSanitizer every fiber counts as a thread, and only block barriers order them, so a missing barrier is
// reported even where this schedule happens to give the right numbers.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#define KERNEL(threads) static void
#define DEVICE inline
#define SHARED static
#define UNROLL
#define ROLLED
// The scheduler's own memory is shared by all fibers, and is no part of what is being checked.
#define UNCHECKED __attribute__((no_sanitize("thread", "address"), noinline))

// The tests set these.
extern "C" {
int shim_reversed = 0;         // run blocks and threads from the last to the first
int shim_last_block_only = 0;  // for sizes that could not be run through
int shim_launches_left = -1;   // the launch that finds 0 here fails
int shim_device = -1;          // as last selected
void* shim_stream = nullptr;   // as last launched on
}

namespace shim {

constexpr int kMostThreads = 256, kWarp = 32, kStackBytes = 256 << 10, kLaunchFailure = 719;

struct Fiber {
    ucontext_t context;
    jmp_buf resume;
    bool started;
    void* sanitizer;
    int shuffles;
};

struct Meeting {
    int arrived;
    long round;
};

static Fiber fibers[kMostThreads], launcher;
static Meeting block_meeting, warp_meetings[kMostThreads / kWarp];
// Two sets, used in turn, so that a lane may post its next value while others still read the last.
static float posted[2][kMostThreads];
static int current, threads, finished, idle_switches;
static int64_t block, blocks_begun;
static void (*body)(void*);
static void* body_argument;
static char block_start, block_end, barrier_marks[2];

#ifdef __SANITIZE_THREAD__
UNCHECKED static void release(void* mark) { __tsan_release(mark); }
UNCHECKED static void acquire(void* mark) { __tsan_acquire(mark); }
#else
static void release(void*) {}
static void acquire(void*) {}
#endif

UNCHECKED static void switch_to(Fiber& from, Fiber& to) {
#ifdef __SANITIZE_THREAD__
    __tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync);
#endif
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    swapcontext(&from.context, &to.context);
#else
    // Many times quicker than swapcontext, which makes a system call, but the sanitizers cannot follow it.
    from.started = true;
    if (_setjmp(from.resume)) return;
    if (to.started) _longjmp(to.resume, 1);
    setcontext(&to.context);
#endif
}

UNCHECKED static void yield() {
    if (++idle_switches > 2 * threads) {
        std::fprintf(stderr, "host shim: the threads of block %lld do not all reach the same barrier\n",
                     (long long)block);
        std::abort();
    }
    Fiber& from = fibers[current];
    current = (current + (shim_reversed ? threads - 1 : 1)) % threads;
    switch_to(from, fibers[current]);
}

UNCHECKED static void meet(Meeting& meeting, int count) {
    const long round = meeting.round;
    idle_switches = 0;
    if (++meeting.arrived == count) meeting.arrived = 0, ++meeting.round;
    while (meeting.round == round) yield();
}

UNCHECKED static void run_fiber() {
    for (;;) {
        const long own_block = blocks_begun;
        acquire(&block_start);
        body(body_argument);
        release(&block_end);
        idle_switches = 0;
        if (++finished == threads) switch_to(fibers[current], launcher);
        while (blocks_begun == own_block) yield();
    }
}

UNCHECKED static void run_blocks(unsigned blocks, int count, void (*function)(void*), void* argument) {
    static int made = 0;
    for (; made < count; ++made) {
        Fiber& fiber = fibers[made];
        getcontext(&fiber.context);
        fiber.context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
        makecontext(&fiber.context, run_fiber, 0);
#ifdef __SANITIZE_THREAD__
        launcher.sanitizer = __tsan_get_current_fiber();
        fiber.sanitizer = __tsan_create_fiber(0);
#endif
    }
    threads = count, body = function, body_argument = argument;
    for (unsigned i = shim_last_block_only ? blocks - 1 : 0; i < blocks; ++i) {
        block = shim_reversed ? blocks - 1 - i : i;
        for (int thread = 0; thread < threads; ++thread) fibers[thread].shuffles = 0;
        finished = 0, ++blocks_begun;
        current = shim_reversed ? threads - 1 : 0;
        release(&block_start);
        switch_to(launcher, fibers[current]);
        acquire(&block_end);
    }
}

}  // namespace shim

UNCHECKED static int thread_index() { return shim::current; }
UNCHECKED static int64_t block_index() { return shim::block; }
static void forget_shared_reads() {}

UNCHECKED static void block_barrier() {
    // Two marks in turn, or a thread that is late to leave would be ordered after those already at the next barrier.
    void* mark = &shim::barrier_marks[shim::block_meeting.round % 2];
    shim::release(mark);
    shim::meet(shim::block_meeting, shim::threads);
    shim::acquire(mark);
}

// As on a GPU, a shuffle orders no memory.
UNCHECKED static float shuffle_xor(float x, int lanes) {
    const int thread = shim::current;
    float* values = shim::posted[shim::fibers[thread].shuffles++ % 2];
    values[thread] = x;
    shim::meet(shim::warp_meetings[thread / shim::kWarp], shim::kWarp);
    return values[thread ^ lanes];
}

template <class To, class From>
To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

#ifdef __aarch64__
using HostHalf = __fp16;
#else
using HostHalf = _Float16;
#endif

static uint32_t float_bits(float x) { return same_bits<uint32_t>(x); }
static float bits_float(uint32_t bits) { return same_bits<float>(bits); }
static float half_to_float(uint16_t bits) { return same_bits<HostHalf>(bits); }
static uint16_t float_to_half(float x) { return same_bits<uint16_t, HostHalf>(x); }

static int select_device(int device) {
    shim_device = device;
    return 0;
}

template <class... Arguments>
int launch_kernel(void (*kernel)(Arguments...), unsigned blocks, int threads, void* stream, Arguments... arguments) {
    if (shim_launches_left >= 0 && shim_launches_left-- == 0) return shim::kLaunchFailure;
    if (blocks == 0 || threads % shim::kWarp || threads > shim::kMostThreads) return shim::kLaunchFailure;
    shim_stream = stream;
    auto call = [&] { kernel(arguments...); };
    shim::run_blocks(blocks, threads, [](void* closure) { (*static_cast<decltype(call)*>(closure))(); }, &call);
    return 0;
}

static const char* error_text(int) { return "unspecified launch failure"; }
