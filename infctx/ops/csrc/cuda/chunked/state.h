// The state S [value, key] and its gradient dS through one chunk. Each warp keeps 16 values of them in registers.
//
// h selects the tokens that see the incoming state, e those that reach the outgoing one, and W is the chunk's decay.
//
//   U = T (h A S' + Lak V)                 S <- (S + U' e B + V' e K) W
//   Z = T' (Lrb' dY + e B G')              dS <- G + dY' h R + Z' h A,  where G = dS W
//
// In a chunk with a reset, the lone S and G on the right drop out. With RESET_STATE, that matrix takes the place of S
// there, and for the tokens outside h.
#pragma once

#include "chunk.h"

struct Strip {
    Tile at[kTiles];
};
struct SplitStrip {
    Split at[kTiles];
};

DEVICE SplitStrip split(const Strip& x) { return {{split(x.at[0]), split(x.at[1]), split(x.at[2]), split(x.at[3])}}; }

// Where tile j of this warp's strip starts in a row-major matrix.
DEVICE int strip_offset(int j) { return kTile * (warp_index() * kHead + j); }

DEVICE Strip load_strip(const float* matrix) {
    Strip x;
    UNROLL for (int j = 0; j < kTiles; ++j) x.at[j] = load_floats(matrix + strip_offset(j), kHead);
    return x;
}

DEVICE void store_strip(float* matrix, const Strip& x) {
    UNROLL for (int j = 0; j < kTiles; ++j) store_floats(matrix + strip_offset(j), kHead, x.at[j]);
}

// The state before every second chunk is kept for backward, in the order in which the threads hold it.
struct Record {
    Vector<float, 4> at[2 * kTiles][kThreads];
};

DEVICE int64_t record_index(const Span& span, int chunk) {
    return span.row_and_head() * ((span.chunks() + 1) / 2) + chunk / 2;
}

DEVICE void store_record(Record& to, const Strip& x) {
    UNROLL for (int i = 0; i < 2 * kTiles; ++i) {
        const float* four = x.at[i / 2].at + 4 * (i % 2);
        to.at[i][thread_index()] = {{four[0], four[1], four[2], four[3]}};
    }
}

DEVICE Strip load_record(const Record& from) {
    Strip x;
    UNROLL for (int i = 0; i < 2 * kTiles; ++i) {
        const Vector<float, 4> four = from.at[i][thread_index()];
        UNROLL for (int e = 0; e < 4; ++e) x.at[i / 2].at[4 * (i % 2) + e] = four.at[e];
    }
    return x;
}

DEVICE void decay(Strip& x, const Scratch& scratch) {
    UNROLL for (int j = 0; j < kTiles; ++j) x.at[j] = x.at[j] * load_floats(scratch.decay + kTile * j, 0);
}

// S X' as [value, token], from X'.
DEVICE Tile sum_over_keys(const SplitStrip& state, const StoredSplit (&x)[kTiles]) {
    Tile sums{};
    UNROLL for (int j = 0; j < kTiles; ++j) multiply(sums, state.at[j], right_transposed(x[j]));
    return sums;
}

// The same, with the state that each token sees. `reset_state` may be null, for zero.
DEVICE Tile read_state(const SplitStrip& state, const float* reset_state, const StoredSplit (&x)[kTiles],
                       const Masks& masks) {
    Tile after_reset{};
    if (RESET_STATE && reset_state && masks.resets) {
        ROLLED for (int j = 0; j < kTiles; ++j)
            multiply(after_reset, split(load_floats(reset_state + strip_offset(j), kHead)), right_transposed(x[j]));
    }
    return choose(masks.incoming, sum_over_keys(state, x), after_reset);
}

// U', which is what each token reads from the state along its a. Without kValues, V counts as zero.
template <bool kValues = true>
DEVICE Split feedback(const SplitStrip& state, const float* reset_state, const Chunk& chunk, const Operands& x) {
    Tile u = read_state(state, reset_state, x.a, chunk.masks);
    if constexpr (kValues) multiply(u, chunk.v, right(x.ak));
    multiply(u, split(u), right_transposed(x.ab));
    return split(u);
}

// Tensor cores round their sums toward zero. To keep that from shrinking a state, its change is summed separately.
template <bool kValues = true>
DEVICE void advance(Strip& state, const float* reset_state, const Split& u, const Chunk& chunk, const Operands& x,
                    const Scratch& scratch) {
    if (chunk.masks.resets) state = RESET_STATE && reset_state ? load_strip(reset_state) : Strip{};
    const Split u_kept = keep(chunk.masks.outgoing, u);
    const Packed v_kept = keep(chunk.masks.outgoing, chunk.v);
    UNROLL for (int j = 0; j < kTiles; ++j) {
        Tile change{};
        multiply(change, u_kept, right(x.b[j]));
        if constexpr (kValues) multiply(change, v_kept, right(x.k[j]));
        state.at[j] = state.at[j] + change;
    }
    decay(state, scratch);
}

// Z', the gradient of the sum that T multiplies.
DEVICE Split feedback_gradient(const SplitStrip& g, const Chunk& chunk, const Operands& x) {
    Tile z = keep(chunk.masks.outgoing, sum_over_keys(g, x.b));
    multiply(z, chunk.d_y, right_transposed(x.rb));
    multiply(z, split(z), right(x.ab));
    return split(z);
}

// Tile j of dY' R + Z' A, over `tokens`: the gradient of the state that they see.
DEVICE Tile read_gradient(int j, uint32_t tokens, const Split& z, const Chunk& chunk, const Operands& x) {
    Tile sums{};
    multiply(sums, keep(tokens, chunk.d_y), right(x.r[j]));
    multiply(sums, keep(tokens, z), right(x.a[j]));
    return sums;
}

// Turns G into the gradient of the incoming state.
DEVICE void retreat(Strip& g, const Split& z, const Chunk& chunk, const Operands& x) {
    if (chunk.masks.resets) g = Strip{};
    UNROLL for (int j = 0; j < kTiles; ++j) g.at[j] = g.at[j] + read_gradient(j, chunk.masks.incoming, z, chunk, x);
}
