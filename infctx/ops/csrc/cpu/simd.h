// Vectors as wide as the target's registers, through the vector extensions of GCC and Clang.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

struct BFloat16 {
    uint16_t bits;
};

template <class Real>
struct Simd {
    static constexpr bool kDouble = sizeof(Real) == 8;
    static constexpr int kLanes = kVectorBytes / sizeof(Real);
    using Word = std::conditional_t<kDouble, uint64_t, uint32_t>;
    typedef Real Vec __attribute__((vector_size(kVectorBytes)));
    typedef Word Bits __attribute__((vector_size(kVectorBytes)));
    typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

    static INLINE Vec splat(Real x) { return x - Vec{}; }

    // Reading lanes from memory lets the compiler broadcast straight from there.
    static INLINE const Real* lanes(const Vec& x) { return reinterpret_cast<const Real*>(&x); }

    // Vector number `index` of a row of `size` elements, padded with zeros.
    static INLINE Vec load(const Real* row, int64_t index, int64_t size) {
        const int64_t first = index * kLanes;
        if (first + kLanes > size) return load_tail<Vec>(row + first, size - first);
        Vec x;
        std::memcpy(&x, row + first, sizeof x);
        return x;
    }

    static INLINE void store(Real* row, int64_t index, int64_t size, Vec x) {
        const int64_t first = index * kLanes;
        if (first + kLanes > size) return store_tail(row + first, size - first, x);
        std::memcpy(row + first, &x, sizeof x);
    }

    // The same for bf16 in memory and float in registers. Stores round to nearest even, and keep a NaN.
    static INLINE Vec load(const BFloat16* row, int64_t index, int64_t size) {
        const int64_t first = index * kLanes;
        Halves x;
        if (first + kLanes > size) x = load_tail<Halves>(row + first, size - first);
        else std::memcpy(&x, row + first, sizeof x);
        return (Vec)(widen(x) << 16);
    }

    static INLINE void store(BFloat16* row, int64_t index, int64_t size, Vec x) {
        static_assert(!kDouble);
        const int64_t first = index * kLanes;
        const Bits bits = (Bits)x;
        const Halves rounded = narrow(x != x ? Bits{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        if (first + kLanes > size) return store_tail(row + first, size - first, rounded);
        std::memcpy(row + first, &rounded, sizeof rounded);
    }

    static INLINE Real sum(Vec x) { return fold<kLanes / 2>(x, Lanes{})[0]; }

    static INLINE void transpose(Vec (&rows)[kLanes]) {
        UNROLL for (int round = 1; round < kLanes; round *= 2) {
            Vec mixed[kLanes];
            UNROLL for (int i = 0; i < kLanes / 2; ++i) {
                mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], Lanes{});
                mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], Lanes{});
            }
            UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
        }
    }

    // Comparisons with NaN are false, so these keep a NaN.
    static INLINE Vec at_most(Vec x, Real limit) { return x > limit ? splat(limit) : x; }
    static INLINE Vec at_least(Vec x, Real limit) { return x < limit ? splat(limit) : x; }

    static INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
        // The compiler would take half a register at a time, through memory.
        if constexpr (!kDouble) return _mm512_sqrt_ps(x);
#endif
        Real roots[kLanes];
        for (int i = 0; i < kLanes; ++i) roots[i] = std::sqrt(lanes(x)[i]);
        return load(roots, 0, kLanes);
    }

    struct Exponential {
        Vec value, minus_one;
    };

    // exp(x) and expm1(x). They saturate near the largest float, and at zero below the smallest normal one.
    static INLINE Exponential exp(Vec x) {
        constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
        constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
        constexpr double kLn2 = 0.6931471805599453;
        // The high part has so few bits that its product with the exponent is exact.
        constexpr Real kLn2High = 355.0 / 512, kLn2Low = -2.1219444005469058e-4;
        // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
        constexpr Real kRounder = Real(Word(1) << kMantissa) + kBias;

        x = at_most(at_least(x, -kBias * kLn2), kBias * kLn2);
        const Vec biased = x * Real(1 / kLn2) + kRounder;
        const Vec exponent = biased - kRounder;
        const Vec scale = (Vec)((Bits)biased << kMantissa);
        const Vec rest = x - exponent * kLn2High - exponent * kLn2Low;
        const Vec series = rest * taylor<1, kDouble ? 13 : 7>(rest, 1);
        return {scale * series + scale, scale * series + (scale - 1)};
    }

   private:
    using Lanes = std::make_index_sequence<kLanes>;

    template <class Vector, class Stored>
    static __attribute__((noinline)) Vector load_tail(const Stored* from, int64_t count) {
        Vector x{};
        std::memcpy(&x, from, count * sizeof(Stored));
        return x;
    }

    template <class Vector, class Stored>
    static __attribute__((noinline)) void store_tail(Stored* to, int64_t count, Vector x) {
        std::memcpy(to, &x, count * sizeof(Stored));
    }

    // GCC would convert half a register at a time.
    static INLINE Bits widen(Halves x) {
#if defined(__AVX512F__)
        return (Bits)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
        return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
        return __builtin_convertvector(x, Bits);
#endif
    }

    static INLINE Halves narrow(Bits x) {
#if defined(__AVX512F__)
        return (Halves)_mm512_cvtepi32_epi16((__m512i)x);
#elif defined(__AVX2__)
        return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
#else
        return __builtin_convertvector(x, Halves);
#endif
    }

    template <int Power, int Degree>
    static INLINE Vec taylor(Vec x, double factorial) {
        if constexpr (Power == Degree) return splat(1 / factorial);
        else return taylor<Power + 1, Degree>(x, factorial * (Power + 1)) * x + Real(1 / factorial);
    }

    template <size_t... Lane>
    static INLINE Vec shuffle(Vec x, Vec y) {
#if defined(__clang__)
        return __builtin_shufflevector(x, y, Lane...);
#else
        return __builtin_shuffle(x, y, Bits{Lane...});
#endif
    }

    template <size_t First, size_t... Lane>
    static INLINE Vec interleave(Vec x, Vec y, std::index_sequence<Lane...>) {
        return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(x, y);
    }

    template <size_t Distance, size_t... Lane>
    static INLINE Vec fold(Vec x, std::index_sequence<Lane...> all) {
        if constexpr (Distance == 0) return x;
        else return fold<Distance / 2>(x + shuffle<(Lane ^ Distance)...>(x, x), all);
    }
};
