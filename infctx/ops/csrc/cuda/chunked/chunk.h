// The part of a chunk that does not depend on the state. Rows are tokens here, ' is a transpose and * is elementwise.
//
//   g    the running sum of the log-decay, which restarts at each reset
//   A = a * exp(g - log-decay)     R = r * exp(g)     B = b * exp(-g)     K = k * exp(-g)
//   Lab = A B'     Lak = A K'     where a token meets the earlier ones of its document, and zero elsewhere
//   Lrb = R B'     Lrk = R K'     the same, but each token also meets itself
//   T = (I - Lab)^-1
//
// The decay is at least 0.545, so over 16 tokens no factor exceeds e^9.7.
#pragma once

#include "sequences.h"

// Sets of a chunk's tokens, as bits.
struct Masks {
    uint32_t resets;
    uint32_t incoming;    // those that see the incoming state
    uint32_t outgoing;    // those that reach the outgoing state
    uint32_t visible[2];  // those that each of this lane's two rows sees, itself included

    DEVICE explicit Masks(uint32_t bits)
        : resets(bits),
          incoming((bits & (0u - bits)) - 1),
          outgoing(seen_by(kChunk - 1)),
          visible{seen_by(row_of(0)), seen_by(row_of(2))} {}

    DEVICE uint32_t seen_by(int token) const {
        const uint32_t so_far = (2u << token) - 1;
        uint32_t forgotten = (resets & so_far) >> 1;
        UNROLL for (int shift = 1; shift < kChunk; shift *= 2) forgotten |= forgotten >> shift;
        return so_far & ~forgotten;
    }

    // Of a [token t, token s] tile, these keep what t sees.
    DEVICE Tile up_to_own(const Tile& x) const {
        return make_tile([&](int e) { return has_column(visible[half_of(e)], e) ? x.at[e] : 0.0f; });
    }
    DEVICE Tile before_own(const Tile& x) const {
        return make_tile([&](int e) { return has_column(visible[half_of(e)] ^ 1u << row_of(e), e) ? x.at[e] : 0.0f; });
    }

    // A matmul by this makes running sums within each document.
    DEVICE Packed ones() const { return pack(up_to_own(make_tile([](int) { return 1.0f; }))); }
};

// What a warp keeps in registers. The tiles are [channel, token], for its own 16 channels.
struct Chunk {
    Masks masks;
    Packed v, d_y;
    Tile a_factor, r_factor;  // the exponentials in A and R
    Tile slope;               // of the log-decay with respect to w
};

struct Operands {
    StoredSplit a[kTiles], r[kTiles], b[kTiles], k[kTiles];  // A', R', B' and K'
    StoredSplit ab, ak, rb, rk;                              // (T - I)', Lak, Lrb and Lrk
};

struct alignas(16) Scratch {
    static constexpr int kStride = kChunk + 8;
    float ab[kChunk * kStride];  // Lab
    float decay[kHead];          // exp(g) at the last token
};

// Turns the inbox into A, R, B and K. Each warp takes 16 keys. Afterwards the inbox is free for the next chunk.
template <int kReads>
DEVICE Chunk open_chunk(const Span& span, int index, Inbox& inbox, Operands& operands, Scratch& scratch) {
    constexpr float kLog2E = 1.44269504089f, kFastest = -0.60653065971f;  // -exp(-0.5)
    constexpr float kLargestExponent = 120;                               // keeps the odds finite
    const int warp = warp_index();
    Chunk chunk{Masks(warp_votes(span.fetched_reset != 0))};

    const Tile w = load_floats_transposed(inbox.w.own_tile(), FloatSheet::kStride);
    Tile log2_decay;
    UNROLL for (int e = 0; e < 8; ++e) {
        const float exponent = -kLog2E * w.at[e];
        const float odds = power_of_two(exponent > kLargestExponent ? kLargestExponent : exponent);
        const float sigmoid = reciprocal(1 + odds);
        log2_decay.at[e] = kFastest * kLog2E * sigmoid;
        chunk.slope.at[e] = kFastest * sigmoid * (odds * sigmoid);
    }
    log2_decay = keep((1u << span.tokens(index)) - 1, log2_decay);
    Tile g{};
    multiply(g, split(log2_decay), chunk.masks.ones());
    chunk.a_factor = make_tile([&](int e) { return power_of_two(g.at[e] - log2_decay.at[e]); });
    chunk.r_factor = make_tile([&](int e) { return power_of_two(g.at[e]); });
    const Tile key_factor = make_tile([&](int e) { return power_of_two(-g.at[e]); });
    UNROLL for (int e = 5; e < 8; e += 2)
        if (column_of(e) == kChunk - 1) scratch.decay[kTile * warp + row_of(e)] = chunk.r_factor.at[e];

    store(operands.a[warp], split(unpack(take(inbox.a)) * chunk.a_factor));
    store(operands.b[warp], split(unpack(take(inbox.b)) * key_factor));
    if constexpr (kReads & kReadsR) store(operands.r[warp], split(unpack(take(inbox.r)) * chunk.r_factor));
    if constexpr (kReads & kReadsKV) store(operands.k[warp], split(unpack(take(inbox.k)) * key_factor));
    if constexpr (kReads & kReadsKV) chunk.v = take(inbox.v);
    if constexpr (kReads & kReadsDy) chunk.d_y = take(inbox.d_y);
    block_barrier();
    return chunk;
}

// X Y' as [token, token], from X' and Y'. Two sums halve the chain of dependent instructions.
template <class X, class Y>
DEVICE Tile sum_over_channels(const X (&x)[kTiles], const Y (&y)[kTiles]) {
    Tile sums[2] = {};
    UNROLL for (int j = 0; j < kTiles; ++j) multiply(sums[j & 1], left_transposed(x[j]), right_transposed(y[j]));
    return sums[0] + sums[1];
}

// Stores N' = (T - I)', by forward substitution in N = Lab + Lab N, in fp32 and with one column to a lane.
// A series for the inverse would diverge on repeated keys.
DEVICE void invert(StoredSplit& to, const Tile& ab, Scratch& scratch) {
    store_floats(scratch.ab, Scratch::kStride, ab);
    warp_barrier();
    const int own = lane_index() % kChunk;
    float column[kChunk] = {};
    UNROLL for (int t = 1; t < kChunk; ++t) {
        const float* row = scratch.ab + t * Scratch::kStride;
        column[t] = row[own];
        UNROLL for (int first = 0; first < t; first += 4) {
            const auto weights = *reinterpret_cast<const Vector<float, 4>*>(row + first);
            UNROLL for (int s = first; s < first + 4; ++s)
                if (0 < s && s < t) column[t] += weights.at[s - first] * column[s];
        }
    }
    // Two lanes have each column: one stores its high part, and the other its low part.
    const bool high = lane_index() < kChunk;
    UNROLL for (int half = 0; half < 2; ++half) {
        const Split parts = split(make_tile([&](int e) { return column[8 * half + e]; }));
        Piece piece;
        UNROLL for (int q = 0; q < 4; ++q) piece.at[q] = high ? parts.high.at[q] : parts.low.at[q];
        (high ? to.high : to.low).at[half][own] = piece;
    }
}

// Makes T, Lak, Lrb and Lrk, one to a warp.
template <int kReads>
DEVICE void relate_tokens(const Masks& masks, Operands& x, Scratch& scratch) {
    constexpr bool kR = kReads & kReadsR, kK = kReads & kReadsKV;
    const int warp = warp_index();
    if (warp == 0) invert(x.ab, masks.before_own(sum_over_channels(x.a, x.b)), scratch);
    else if (warp == 1 && kK) store(x.ak, split(masks.before_own(sum_over_channels(x.a, x.k))));
    else if (warp == 2 && kR) store(x.rb, split(masks.up_to_own(sum_over_channels(x.r, x.b))));
    else if (warp == 3 && kR && kK) store(x.rk, split(masks.up_to_own(sum_over_channels(x.r, x.k))));
    block_barrier();
}
