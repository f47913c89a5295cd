// Runs independent tasks on several threads, with denormal numbers flushed to zero.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

// A decaying state passes through the denormal range, where arithmetic is many times slower.
// The threads are PyTorch's, so their flags are restored afterwards.
class FlushDenormals {
   public:
    FlushDenormals() : saved_(read()) { write(saved_ | kFlushBits); }
    ~FlushDenormals() { write(saved_); }

   private:
#if defined(__SSE2__)
    static constexpr uint64_t kFlushBits = 0x8040;
    static uint64_t read() { return _mm_getcsr(); }
    static void write(uint64_t flags) { _mm_setcsr(flags); }
#elif defined(__aarch64__)
    static constexpr uint64_t kFlushBits = 1 << 24;
    static uint64_t read() {
        uint64_t flags;
        asm volatile("mrs %0, fpcr" : "=r"(flags));
        return flags;
    }
    static void write(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
#else
    static constexpr uint64_t kFlushBits = 0;
    static uint64_t read() { return 0; }
    static void write(uint64_t) {}
#endif
    uint64_t saved_;
};

template <class Body>
void on_each_thread(int threads, const Body& body) {
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads) if (threads > 1)
    body();
#else
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        for (int i = 1; i < threads; ++i) others.emplace_back(body);
    } catch (const std::system_error&) {
        // The threads that did start share all the tasks.
    }
    body();
    for (std::thread& other : others) other.join();
#endif
}

// Each thread makes one Worker(arguments...), which owns its scratch memory, and runs tasks on it until none is left.
template <class Worker, class... Arguments>
void run_tasks(int64_t tasks, int threads, const Arguments&... arguments) {
    std::atomic<int64_t> next{0};
    std::atomic<bool> out_of_memory{false};
    // The whole team starts even for a few tasks: OpenMP ends the threads that a smaller team leaves out.
    on_each_thread(tasks > 1 ? threads : 1, [&] {
        const FlushDenormals flush;
        try {
            Worker worker(arguments...);
            for (int64_t task = next++; task < tasks; task = next++) worker.run(task);
        } catch (const std::bad_alloc&) {
            out_of_memory = true;  // An exception may not leave a parallel region.
        }
    });
    if (out_of_memory) throw std::bad_alloc();
}
