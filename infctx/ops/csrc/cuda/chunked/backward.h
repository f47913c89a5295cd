// The backward pass of one span, from its last chunk to its first. Besides Z and dS of state.h:
//
//   dV = e K G' + Lrk' dY + Lak' Z
//   Eab = Z U'     Eak = Z V'     Erb = dY U'     Erk = dY V',  each masked like its L
//   dA = h Z S  + Eab B + Eak K            dB = e U G + Eab' A + Erb' R
//   dR = h dY S + Erb B + Erk K            dK = e V G + Eak' A + Erk' R
//
// The last four sum over values, so the warps trade their values for 16 keys each, through shared memory.
#pragma once

#include "state.h"

struct BackwardArguments {
    Inputs inputs;
    const Record* records;
    const float* d_ends;  // [B, spans, H, 64, 64]: the gradient of the state after each span, or null for zero
    uint16_t* d_r;
    float* d_w;
    uint16_t *d_k, *d_v, *d_a, *d_b;
    float* d_state;
    float* d_reset_states;  // [B, spans, H, 64, 64]: each block's partial sum, with RESET_STATE
};

struct States {
    StoredSplit s[kTiles][kTiles], g[kTiles][kTiles];  // [value, key]
};
struct Values {
    StoredSplit u[kTiles], z[kTiles];  // all four are [value, token]
    Stored v[kTiles], d_y[kTiles];
};
struct Outbox {
    Sheet d_r, d_k, d_v, d_a, d_b;
    FloatSheet d_w;
};

// The unions make it small enough for two blocks on an A100's multiprocessor. Barriers separate the uses of each.
struct BackwardShared {
    Inbox inbox;
    Operands operands;
    union {
        Scratch scratch;
        Values values;
    };
    union {
        States states;
        Outbox outbox;
    };
};
static_assert(sizeof(BackwardShared) == BACKWARD_SHARED_BYTES, "the launch must ask for this much");

constexpr int kReadsAll = kReadsR | kReadsKV | kReadsDy;

// For this warp's keys, as [key, token].
struct KeyGradients {
    Tile a, r, b, k;
    Tile overlap;  // [key, key]: G' times the state that the chunk's decay applies to, of which the diagonal is used
};

DEVICE void store(StoredSplit (&to)[kTiles], const SplitStrip& x) {
    UNROLL for (int j = 0; j < kTiles; ++j) store(to[j], x.at[j]);
}

// What `retreat` drops at a reset belongs to the reset state. Each thread adds to its own part of the block's sum.
DEVICE void add_reset_gradient(float* share, const Chunk& chunk, const BackwardShared& shared) {
    const int warp = warp_index();
    const Split z = left(shared.values.z[warp]);
    ROLLED for (int j = 0; j < kTiles; ++j) {
        const Tile reads = read_gradient(j, ~chunk.masks.incoming, z, chunk, shared.operands);
        float* tile = share + strip_offset(j);
        store_floats(tile, kHead, load_floats(tile, kHead) + (unpack(left(shared.states.g[warp][j])) + reads));
    }
}

// Puts the four E in place of T and the L, one to a warp.
DEVICE void relate_gradients(const Masks& masks, const Values& values, Operands& x) {
    const int warp = warp_index();
    if (warp == 0) store(x.ab, split(masks.before_own(sum_over_channels(values.z, values.u))));
    else if (warp == 1) store(x.ak, split(masks.before_own(sum_over_channels(values.z, values.v))));
    else if (warp == 2) store(x.rb, split(masks.up_to_own(sum_over_channels(values.d_y, values.u))));
    else store(x.rk, split(masks.up_to_own(sum_over_channels(values.d_y, values.v))));
}

// The first term of dA, dR, dB and dK.
DEVICE KeyGradients through_states(const Masks& masks, const States& states, const Values& values,
                                   const float* reset_state) {
    const int warp = warp_index();
    const auto add_reads = [&](KeyGradients& d, int i, const Split& s, const Split& g) {
        multiply(d.a, s, right_transposed(values.z[i]));
        multiply(d.r, s, right_transposed(values.d_y[i]));
        multiply(d.overlap, g, s);
    };
    KeyGradients d{}, after_reset{};
    ROLLED for (int i = 0; i < kTiles; ++i) {
        const Split g = left_transposed(states.g[i][warp]);
        add_reads(d, i, left_transposed(states.s[i][warp]), g);
        multiply(d.b, g, right_transposed(values.u[i]));
        multiply(d.k, g, right_transposed(values.v[i]));
    }
    if (RESET_STATE && masks.resets) {
        ROLLED for (int i = 0; i < kTiles; ++i) {
            const Tile s = load_floats_transposed(reset_state + kTile * (i * kHead + warp), kHead);
            add_reads(after_reset, i, split(s), left_transposed(states.g[i][warp]));
        }
    }
    return {choose(masks.incoming, d.a, after_reset.a), choose(masks.incoming, d.r, after_reset.r),
            keep(masks.outgoing, d.b), keep(masks.outgoing, d.k),
            choose(masks.resets ? 0u : ~0u, d.overlap, after_reset.overlap)};
}

// Gives every element the sum of its row.
DEVICE Tile row_sums(const Tile& x) {
    float sums[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        const int e = 2 * half;
        sums[half] = (x.at[e] + x.at[e + 1]) + (x.at[e + 4] + x.at[e + 5]);
        sums[half] += shuffle_xor(sums[half], 1);
        sums[half] += shuffle_xor(sums[half], 2);
    }
    return make_tile([&](int e) { return sums[half_of(e)]; });
}

// Adds the terms with E, and takes the gradients back through the exponentials to r, w, k, a and b.
DEVICE void put_key_gradients(Outbox& outbox, KeyGradients d, const Chunk& chunk, const Operands& x) {
    const int warp = warp_index();
    const Split b = left(x.b[warp]), k = left(x.k[warp]);
    const Tile diagonal = make_tile([&](int e) { return row_of(e) == column_of(e) ? d.overlap.at[e] : 0.0f; });
    // The gradient of the log of the chunk's decay: the outgoing state times its gradient, summed over values.
    const Tile d_whole = row_sums(diagonal + unpack(b) * d.b + unpack(k) * d.k);

    multiply(d.a, b, right(x.ab));
    multiply(d.a, k, right(x.ak));
    multiply(d.r, b, right(x.rb));
    multiply(d.r, k, right(x.rk));
    put(outbox.d_a, pack(d.a * chunk.a_factor));
    put(outbox.d_r, pack(d.r * chunk.r_factor));

    forget_shared_reads();  // or the compiler loads all operands at once, and runs out of registers
    const Split a = left(x.a[warp]), r = left(x.r[warp]);
    multiply(d.b, a, right_transposed(x.ab));
    multiply(d.b, r, right_transposed(x.rb));
    multiply(d.k, a, right_transposed(x.ak));
    multiply(d.k, r, right_transposed(x.rk));
    const Tile key_factor = make_tile([&](int e) { return reciprocal(chunk.r_factor.at[e]); });  // saves registers
    put(outbox.d_b, pack(d.b * key_factor));
    put(outbox.d_k, pack(d.k * key_factor));

    // A token's log-decay is in the g of the rest of its document, and its own A takes it out again.
    const Tile through_a = unpack(a) * d.a, d_g = through_a + unpack(r) * d.r - unpack(b) * d.b - unpack(k) * d.k;
    Tile d_log_decay = keep(chunk.masks.outgoing, d_whole) - through_a;
    multiply(d_log_decay, split(d_g), transpose(chunk.masks.ones()));
    // A zero state does not decay. There the terms would cancel only up to their rounding.
    if (!RESET_STATE) d_log_decay = keep(~chunk.masks.resets, d_log_decay);
    store_floats_transposed(outbox.d_w.own_tile(), FloatSheet::kStride, d_log_decay * chunk.slope);
}

// The second chunk of a pair has no saved state. This recomputes it from the first one's, into shared memory.
DEVICE void recompute(Strip state, Span& span, int index, BackwardShared& shared) {
    Operands& x = shared.operands;
    const Chunk chunk = open_chunk<kReadsKV>(span, index, shared.inbox, x, shared.scratch);
    span.fetch(shared.inbox, index + 1, kReadsAll);
    relate_tokens<kReadsKV>(chunk.masks, x, shared.scratch);
    advance(state, span.reset_state(), feedback(split(state), span.reset_state(), chunk, x), chunk, x, shared.scratch);
    store(shared.states.s[warp_index()], split(state));
    finish_step();
}

// Writes the gradients of one chunk, and takes `d_state` back through it. It replaces `record` once that is used up.
DEVICE void differentiate(Strip& d_state, Strip& record, Span& span, int index, BackwardShared& shared,
                          const BackwardArguments& arguments) {
    const int warp = warp_index();
    Operands& x = shared.operands;
    auto& own_state = shared.states.s[warp];
    const Chunk chunk = open_chunk<kReadsAll>(span, index, shared.inbox, x, shared.scratch);
    if (index % 2) {
        span.fetch(shared.inbox, index - 1, kReadsAll);
    } else {
        span.fetch(shared.inbox, index - 2, kReadsKV);
        store(own_state, split(record));
        if (index > span.first) record = load_record(arguments.records[record_index(span, index - 2)]);
    }
    decay(d_state, shared.scratch);
    relate_tokens<kReadsAll>(chunk.masks, x, shared.scratch);

    const SplitStrip s{{left(own_state[0]), left(own_state[1]), left(own_state[2]), left(own_state[3])}};
    store(shared.values.u[warp], feedback(s, span.reset_state(), chunk, x));
    const SplitStrip g = split(d_state);
    store(shared.states.g[warp], g);
    const Split z = feedback_gradient(g, chunk, x);
    store(shared.values.z[warp], z);
    store(shared.values.v[warp], chunk.v);
    store(shared.values.d_y[warp], chunk.d_y);
    Tile d_v = keep(chunk.masks.outgoing, sum_over_keys(g, x.k));
    multiply(d_v, chunk.d_y, right_transposed(x.rk));
    multiply(d_v, z, right_transposed(x.ak));
    const Packed packed_d_v = pack(d_v);
    retreat(d_state, z, chunk, x);
    block_barrier();

    if (RESET_STATE && chunk.masks.resets)
        add_reset_gradient(arguments.d_reset_states + block_index() * kMatrix, chunk, shared);
    relate_gradients(chunk.masks, shared.values, x);
    const KeyGradients d = through_states(chunk.masks, shared.states, shared.values, span.reset_state());
    block_barrier();

    Outbox& outbox = shared.outbox;
    put(outbox.d_v, packed_d_v);
    put_key_gradients(outbox, d, chunk, x);
    finish_step();
    span.write(arguments.d_r, index, outbox.d_r);
    span.write(arguments.d_w, index, outbox.d_w);
    span.write(arguments.d_k, index, outbox.d_k);
    span.write(arguments.d_v, index, outbox.d_v);
    span.write(arguments.d_a, index, outbox.d_a);
    span.write(arguments.d_b, index, outbox.d_b);
}

// Chunks go in pairs, which share a saved state. A span starts at an even chunk.
KERNEL(kThreads) wkv7_chunked_backward(const BackwardArguments arguments) {
    BackwardShared& shared = *static_cast<BackwardShared*>(dynamic_shared());
    Span span(arguments.inputs);
    const int last = span.end - 1;
    if (last % 2) span.fetch(shared.inbox, last - 1, kReadsKV);
    else span.fetch(shared.inbox, last, kReadsAll);
    Strip record = load_record(arguments.records[record_index(span, last)]);
    Strip d_state = arguments.d_ends ? load_strip(arguments.d_ends + block_index() * kMatrix) : Strip{};
    if (RESET_STATE) store_strip(arguments.d_reset_states + block_index() * kMatrix, Strip{});
    finish_step();

    ROLLED for (int index = last; index >= span.first; --index) {
        if (index % 2) recompute(record, span, index - 1, shared);
        differentiate(d_state, record, span, index, shared, arguments);
    }
    if (span.index == 0) store_strip(arguments.d_state + span.row_and_head() * kMatrix, d_state);
}
