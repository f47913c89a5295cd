// Runs a grid on a CPU. Blocks run one after another. Each of a block's threads is a fiber, which runs until it has to
// wait for others, so a warp gets as far ahead of the rest as its barriers allow.
//
// Under ThreadSanitizer every fiber counts as a thread, and only barriers order them, so a missing barrier is reported
// even where this schedule happens to give the right numbers. This file is itself compiled without a sanitizer: its
// memory is shared by all fibers, and is no part of what is being checked.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "host_shim.h"

#ifdef UNDER_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#endif

// The tests set these.
extern "C" {
int shim_reversed = 0;         // run blocks and threads from the last to the first
int shim_last_block_only = 0;  // for sizes that could not be run through
int shim_launches_left = -1;   // the launch that finds 0 here fails
const char* shim_skipped_file = nullptr;  // the barrier at this place does nothing
int shim_skipped_line = 0;
}

namespace {

using shim::kWarp;
constexpr int kMostThreads = 1024, kStackBytes = 256 << 10, kInvalidValue = 1, kLaunchFailure = 719;

struct Fiber {
    ucontext_t context;
    void* resume[5];
    bool started;
    void* sanitizer;
    int exchanges;
};

struct Meeting {
    int arrived;
    long round;
    // Two in turn, or a thread that is late to leave would be ordered after those already at the next barrier.
    char marks[2];
};

Fiber fibers[kMostThreads], launcher;
Meeting block_meeting, warp_meetings[kMostThreads / kWarp], exchange_meetings[kMostThreads / kWarp];
// Two sets, used in turn, so that a lane may post its next value while others still read the last.
uint32_t posted[2][kMostThreads][shim::kMostExchangedBytes / 4];
int current, threads, finished, idle_switches;
int64_t block, blocks_begun;
const shim::Kernel* kernel;
const void* arguments;
void* shared;
char block_start, block_end;

#ifdef UNDER_THREAD_SANITIZER
void release(void* mark) { __tsan_release(mark); }
void acquire(void* mark) { __tsan_acquire(mark); }
#else
void release(void*) {}
void acquire(void*) {}
#endif

__attribute__((noinline)) void switch_to(Fiber& from, Fiber& to) {
#ifdef UNDER_THREAD_SANITIZER
    __tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync);
#endif
    // Many times quicker than swapcontext, which makes a system call.
    from.started = true;
    if (__builtin_setjmp(from.resume)) return;
    [](Fiber& to) __attribute__((noinline)) {
        if (to.started) __builtin_longjmp(to.resume, 1);
        setcontext(&to.context);
    }(to);
}

// To the next thread among the `group` that this one belongs to: its warp, or the block.
void yield(int group) {
    if (++idle_switches > 2 * threads) {
        fprintf(stderr, "host shim: the threads of block %lld do not all reach the same barrier\n", (long long)block);
        abort();
    }
    Fiber& from = fibers[current];
    const int first = group == kWarp ? current & -kWarp : 0, next = current + (shim_reversed ? -1 : 1);
    current = next < first ? next + group : next == first + group ? first : next;
    switch_to(from, fibers[current]);
}

void meet(Meeting& meeting, int group) {
    const long round = meeting.round;
    idle_switches = 0;
    if (++meeting.arrived == group) meeting.arrived = 0, ++meeting.round;
    while (meeting.round == round) yield(group);
}

void barrier(Meeting& meeting, int group, const char* file, int line) {
    if (line == shim_skipped_line && !strcmp(file, shim_skipped_file)) return;
    void* mark = &meeting.marks[meeting.round % 2];
    release(mark);
    meet(meeting, group);
    acquire(mark);
}

void run_fiber() {
    for (;;) {
        const long own_block = blocks_begun;
        acquire(&block_start);
        kernel->run(arguments);
        release(&block_end);
        idle_switches = 0;
        if (++finished == threads) switch_to(fibers[current], launcher);
        while (blocks_begun == own_block) yield(threads);
    }
}

void make_fibers(int count) {
    static int made = 0;
    for (; made < count; ++made) {
        Fiber& fiber = fibers[made];
        getcontext(&fiber.context);
        // The stacks' tops are staggered, or they would all compete for the same few lines of the cache.
        fiber.context.uc_stack = {malloc(kStackBytes), 0, size_t(kStackBytes - made % 64 * 320)};
        makecontext(&fiber.context, run_fiber, 0);
#ifdef UNDER_THREAD_SANITIZER
        launcher.sanitizer = __tsan_get_current_fiber();
        fiber.sanitizer = __tsan_create_fiber(0);
#endif
    }
}

}  // namespace

int thread_index() { return current; }
int64_t block_index() { return block; }
void* dynamic_shared() { return shared; }
void block_barrier(const char* file, int line) { barrier(block_meeting, threads, file, line); }
void warp_barrier(const char* file, int line) { barrier(warp_meetings[current / kWarp], kWarp, file, line); }

void shim::exchange_bytes(const void* own, int bytes, int first, int count, void* received) {
    const int thread = current, words = bytes / 4;
    // A warp's values lie side by side.
    uint32_t* values = posted[fibers[thread].exchanges++ % 2][thread & -kWarp];
    for (int i = 0; i < words; ++i) values[thread % kWarp * words + i] = static_cast<const uint32_t*>(own)[i];
    meet(exchange_meetings[thread / kWarp], kWarp);
    if (first < 0 || first + count > kWarp) fprintf(stderr, "host shim: there is no lane %d\n", first), abort();
#ifndef UNDER_THREAD_SANITIZER  // It would see this call.
    if (count > 1) return void(memcpy(received, values, count * bytes));
#endif
    for (int i = 0; i < count * words; ++i) static_cast<uint32_t*>(received)[i] = values[first * words + i];
}

// Returns CUDA's error code.
extern "C" int shim_launch(const shim::Kernel* function, int64_t blocks, int64_t count, int64_t shared_bytes,
                           const void* packed) {
    if (shim_launches_left >= 0 && shim_launches_left-- == 0) return kLaunchFailure;
    if (blocks <= 0 || count <= 0 || count % kWarp || count > function->most_threads || count > kMostThreads) {
        return kInvalidValue;
    }
    make_fibers(count);
    kernel = function, threads = count, arguments = packed, shared = shared_bytes ? malloc(shared_bytes) : nullptr;
    for (int64_t i = shim_last_block_only ? blocks - 1 : 0; i < blocks; ++i) {
        block = shim_reversed ? blocks - 1 - i : i;
        if (shared) memset(shared, 0xff, shared_bytes);  // NaN in every format.
        for (int thread = 0; thread < threads; ++thread) fibers[thread].exchanges = 0;
        finished = 0, ++blocks_begun;
        current = shim_reversed ? threads - 1 : 0;
        release(&block_start);
        switch_to(launcher, fibers[current]);
        acquire(&block_end);
    }
    free(shared);
    return 0;
}
