// One call's sizes, offsets and decay.
#pragma once

#include <algorithm>

#include "../wkv.h"
#include "simd.h"

constexpr int64_t kChunk = CHECKPOINT_INTERVAL;

constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }

template <class RealType, int Version>
struct Problem : WkvCall {
    using Real = RealType;
    using V = Simd<Real>;
    using Vec = typename V::Vec;
    static constexpr bool kV7 = Version == 7;

    const int64_t vectors = ceil_div(head_size, V::kLanes);  // in one row of the state
    const int64_t chunks = ceil_div(length, kChunk);

    explicit Problem(const WkvCall& call) : WkvCall(call) {}

    bool is_bf16() const { return !V::kDouble && element == kBFloat16; }
    int64_t chunk_length(int64_t chunk) const { return std::min(kChunk, length - chunk * kChunk); }
    bool resets_at(int64_t sample, int64_t t) const { return resets && resets[sample * length + t]; }

    // Arrays are addressed by rows of head_size elements.
    int64_t token_row(int64_t sample, int64_t t, int64_t head) const { return (sample * length + t) * heads + head; }
    int64_t state_row(int64_t sample, int64_t head) const { return (sample * heads + head) * head_size; }
    int64_t checkpoint_row(int64_t sample, int64_t chunk, int64_t head) const {
        return ((sample * chunks + chunk) * heads + head) * head_size;
    }

    INLINE Vec load(const void* array, int64_t row, int64_t vector) const {
        return V::load(static_cast<const Real*>(array) + row * head_size, vector, head_size);
    }
    INLINE void store(void* array, int64_t row, int64_t vector, Vec x) const {
        V::store(static_cast<Real*>(array) + row * head_size, vector, head_size, x);
    }

    // The same for r, k, v, a, b, y and their gradients, which may be bf16. A branch here costs nothing beside a
    // token's arithmetic, where a template argument would compile every kernel once more.
    INLINE Vec load_sequence(const void* array, int64_t row, int64_t vector) const {
        if constexpr (!V::kDouble) {
            if (is_bf16()) return V::load(static_cast<const BFloat16*>(array) + row * head_size, vector, head_size);
        }
        return load(array, row, vector);
    }
    INLINE void store_sequence(void* array, int64_t row, int64_t vector, Vec x) const {
        if constexpr (!V::kDouble) {
            if (is_bf16()) return V::store(static_cast<BFloat16*>(array) + row * head_size, vector, head_size, x);
        }
        store(array, row, vector, x);
    }

    // One head's rows lie too far apart for the hardware to prefetch. Null arrays are skipped.
    template <class... Arrays>
    INLINE void prefetch(int64_t row, Arrays... arrays) const {
        prefetch_bytes(row, head_size * sizeof(Real), arrays...);
    }
    template <class... Arrays>
    INLINE void prefetch_sequences(int64_t row, Arrays... arrays) const {
        prefetch_bytes(row, head_size * (is_bf16() ? sizeof(BFloat16) : sizeof(Real)), arrays...);
    }
    template <class... Arrays>
    static INLINE void prefetch_bytes(int64_t row, int64_t bytes, Arrays... arrays) {
        constexpr int64_t kCacheLine = 64;
        for (int64_t at = row * bytes; at < (row + 1) * bytes; at += kCacheLine) {
            ((arrays ? __builtin_prefetch(static_cast<const char*>(arrays) + at, 0, 2) : void()), ...);
        }
    }

    struct Decay {
        // 1 - decay. A decay near 1 would round the same way at every token, and the error would grow with length.
        Vec forget;
        Vec slope;  // of the decay, by w
    };

    // The formulas of decay.py.
    static INLINE Decay decay(Vec w) {
        Vec log_decay, log_slope;
        if constexpr (kV7) {
            const Vec odds = V::exp(-w).value, sigmoid = 1 / (1 + odds);
            log_decay = sigmoid * Real(-0.6065306597126334);
            log_slope = log_decay * (odds * sigmoid);
        } else {
            log_slope = log_decay = -V::exp(w).value;
        }
        const auto exponential = V::exp(log_decay);
        return {-exponential.minus_one, exponential.value * log_slope};
    }
};
