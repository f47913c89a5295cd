// What csrc/cuda/chunked/instructions.h provides, without CUDA. test_chunked_instructions.py checks the layouts.
#pragma once

#include "host_shim.h"

extern "C" {
__attribute__((visibility("default"))) int64_t shim_matrix_instructions = 0;
}

namespace shim {

inline int lane() { return thread_index() % kWarp; }
inline uint32_t half_bits(uint32_t pair, int half) { return pair >> 16 * half & 0xffff; }

__attribute__((no_sanitize("thread"), noinline)) inline void count_matrix_instruction() { ++shim_matrix_instructions; }

// Tensor cores do not round to the nearest.
inline float round_toward_zero(double x) {
    const float nearest = float(x);
    return __builtin_fabs(nearest) > __builtin_fabs(x) ? bits_float(float_bits(nearest) - 1) : nearest;
}

struct RowAddress {
    const uint16_t* row;
};

inline void gather_rows(const void* own, RowAddress (&all)[kWarp]) {
    if (reinterpret_cast<uintptr_t>(own) % 16) __builtin_trap();
    exchange(RowAddress{static_cast<const uint16_t*>(own)}, all);
}

struct alignas(16) SixteenBytes {
    uint32_t words[4];
};

struct PendingCopies {
    static constexpr int kMost = 16;
    int count;
    SixteenBytes* to[kMost];
    const SixteenBytes* from[kMost];
};
static PendingCopies pending_copies[1024];

}  // namespace shim

// Lane 4 g + c holds, in each register, elements 2 c and 2 c + 1 of line g of an 8 x 8 quadrant:
//   left    rows 0-7 and then rows 8-15 of columns 0-7, and the same of columns 8-15
//   right   rows 0-7 and then rows 8-15; here a line is a column
//   sums    rows 0-7 in sums[0] and sums[1], and rows 8-15 in the other two
inline void mma(float* sums, const uint32_t (&left)[4], uint32_t right_top, uint32_t right_bottom) {
    struct Registers {
        uint32_t left[4], right[2];
    } all[shim::kWarp];
    shim::exchange(Registers{{left[0], left[1], left[2], left[3]}, {right_top, right_bottom}}, all);
    if (shim::lane() == 0) shim::count_matrix_instruction();
    const int line = shim::lane() / 4, first_column = 2 * (shim::lane() % 4);
    double exact[4] = {sums[0], sums[1], sums[2], sums[3]};
    for (int k = 0; k < 16; k += 2) {
        const int half = k / 8, holder = k % 8 / 2;
        for (int i = 0; i < 4; ++i) {
            const uint32_t x = all[4 * line + holder].left[2 * half + i / 2];
            const uint32_t y = all[4 * (first_column + i % 2) + holder].right[half];
            exact[i] += double(bits_float(x << 16)) * bits_float(y << 16) +
                        double(bits_float(x & 0xffff0000)) * bits_float(y & 0xffff0000);
        }
    }
    for (int i = 0; i < 4; ++i) sums[i] = shim::round_toward_zero(exact[i]);
}

// Each lane reads its own elements, so that the sanitizers see who reads what.
inline void load_matrices(uint32_t (&to)[4], const void* row) {
    shim::RowAddress rows[shim::kWarp];
    shim::gather_rows(row, rows);
    for (int m = 0; m < 4; ++m) {
        const uint16_t* pair = rows[8 * m + shim::lane() / 4].row + 2 * (shim::lane() % 4);
        to[m] = pair[0] | uint32_t(pair[1]) << 16;
    }
}

inline void load_matrices_transposed(uint32_t (&to)[4], const void* row) {
    shim::RowAddress rows[shim::kWarp];
    shim::gather_rows(row, rows);
    for (int m = 0; m < 4; ++m) {
        const shim::RowAddress* two = rows + 8 * m + 2 * (shim::lane() % 4);
        to[m] = two[0].row[shim::lane() / 4] | uint32_t(two[1].row[shim::lane() / 4]) << 16;
    }
}

inline uint32_t transpose_matrix(uint32_t pair) {
    uint32_t all[shim::kWarp];
    shim::exchange(pair, all);
    const int column = shim::lane() / 4, first_row = 2 * (shim::lane() % 4);
    const auto element = [&](int row) { return shim::half_bits(all[4 * row + column / 2], column % 2); };
    return element(first_row) | element(first_row + 1) << 16;
}

// On a GPU the copy lands at any time before the wait. Here the target is NaN until then, so that both a read of the
// old contents and an early read of the new ones show.
inline void start_copy(void* to, const void* from, bool read) {
    shim::PendingCopies& pending = shim::pending_copies[thread_index()];
    const bool aligned = (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 == 0;
    if (!aligned || pending.count == pending.kMost) __builtin_trap();
    pending.to[pending.count] = static_cast<shim::SixteenBytes*>(to);
    pending.from[pending.count] = read ? static_cast<const shim::SixteenBytes*>(from) : nullptr;
    *pending.to[pending.count++] = {{~0u, ~0u, ~0u, ~0u}};
}

inline void wait_for_copies() {
    shim::PendingCopies& pending = shim::pending_copies[thread_index()];
    for (int i = 0; i < pending.count; ++i) *pending.to[i] = pending.from[i] ? *pending.from[i] : shim::SixteenBytes{};
    pending.count = 0;
}

inline uint32_t warp_votes(bool vote) {
    uint32_t votes[shim::kWarp], bits = 0;
    shim::exchange(uint32_t(vote), votes);
    for (int lane = 0; lane < shim::kWarp; ++lane) bits |= votes[lane] << lane;
    return bits;
}

inline uint32_t pack_pair(float first, float second) {
    const auto round = [](float x) {
        return x != x ? 0x7fff : (float_bits(x) + 0x7fff + (float_bits(x) >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
}

inline float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
