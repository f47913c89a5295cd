// What csrc/cuda/portable.h provides, without CUDA, so that kernel source runs on a CPU. scheduler.cpp does the work.
// Every emulated program includes this, so it stays clear of the standard headers, which are slow to compile.
#pragma once

#include <stdint.h>

// emulation.py finds the kernels by this text.
#define KERNEL(threads) static_assert((threads) > 0, "kernel"); static void
#define DEVICE inline
#define SHARED static
#define UNROLL
#define ROLLED

#pragma GCC visibility push(default)

// Constant for the thread that asks.
__attribute__((const)) int thread_index();
__attribute__((const)) int64_t block_index();
__attribute__((const)) void* dynamic_shared();

// A test can leave out the barrier of one place in the source.
void block_barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void warp_barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE());

namespace shim {

constexpr int kWarp = 32, kMostExchangedBytes = 64;

// Each lane of the warp posts `bytes`, and gets those of `count` lanes from `first` on.
void exchange_bytes(const void* own, int bytes, int first, int count, void* received);

struct Kernel {
    void (*run)(const void* arguments);
    int most_threads;
    char fields[256];  // P for a pointer, q for int64_t, d for double
};

}  // namespace shim

extern "C" {
float expf(float) noexcept, exp2f(float) noexcept, expm1f(float) noexcept, logf(float) noexcept, log2f(float) noexcept,
    log1pf(float) noexcept, sqrtf(float) noexcept, tanhf(float) noexcept, fabsf(float) noexcept,
    fmaxf(float, float) noexcept, fminf(float, float) noexcept, fmaf(float, float, float) noexcept;
}

#pragma GCC visibility pop

#define rsqrtf(x) (1 / sqrtf(x))

namespace shim {

// The value of one lane of the warp. All lanes must call. As on a GPU, this orders no memory.
template <class T>
T exchange(const T& own, int lane) {
    static_assert(sizeof(T) <= kMostExchangedBytes && sizeof(T) % 4 == 0);
    T received;
    exchange_bytes(&own, sizeof(T), lane, 1, &received);
    return received;
}

// The values of all lanes.
template <class T>
void exchange(const T& own, T (&all)[kWarp]) {
    static_assert(sizeof(T) <= kMostExchangedBytes && sizeof(T) % 4 == 0);
    exchange_bytes(&own, sizeof(T), 0, kWarp, all);
}

template <class T>
constexpr char kind_of = 0;
template <class T>
constexpr char kind_of<T*> = 'P';
template <>
constexpr char kind_of<int64_t> = 'q';
template <>
constexpr char kind_of<double> = 'd';

// Initializes one field of a struct and notes its kind. A field of any other type than these three does not compile.
struct Field {
    char* kind;
    template <class T, int = 1 / (kind_of<T> != 0)>
    operator T() const {
        *kind = kind_of<T>;
        return {};
    }
};

template <class Arguments, class... Fields>
void note_fields(char* kinds, Fields... fields) {
    if constexpr (8 * sizeof...(Fields) < sizeof(Arguments)) note_fields<Arguments>(kinds + 1, fields..., Field{kinds});
    else Arguments{fields...};
}

template <auto Function, class Arguments>
Kernel describe(void (*)(Arguments), int most_threads) {
    Kernel kernel{[](const void* arguments) { Function(*static_cast<const Arguments*>(arguments)); }, most_threads, {}};
    note_fields<Arguments>(kernel.fields);
    return kernel;
}

}  // namespace shim

inline void forget_shared_reads() {}
inline float shuffle_xor(float x, int lanes) { return shim::exchange(x, thread_index() % shim::kWarp ^ lanes); }

template <class To, class From>
To same_bits(From from) {
    return __builtin_bit_cast(To, from);
}

#ifdef __aarch64__
using HostHalf = __fp16;
#else
using HostHalf = _Float16;
#endif

inline uint32_t float_bits(float x) { return same_bits<uint32_t>(x); }
inline float bits_float(uint32_t bits) { return same_bits<float>(bits); }
inline float half_to_float(uint16_t bits) { return same_bits<HostHalf>(bits); }
inline uint16_t float_to_half(float x) { return same_bits<uint16_t, HostHalf>(x); }
