// The gradients that are sums over the value axis: those of r, k, w, u, a and b.
//
// Once both sweeps have recorded their checkpoints and feedback, every element of the state evolves alone, and every
// chunk too. So a block replays one chunk of one head, and a thread one key of it, four values at a time: the state
// forward, kept in registers, and then its gradient backward. Nothing is summed across threads and no decay is
// inverted.
#pragma once

#include "chunk.h"

struct Replay : Problem {
    const void *r, *k, *v, *a, *b, *dy;
    const float *w, *u;
    const float* reset_state;                 // [H, value, key]; null stands for zero
    const float *checkpoints, *feedback;      // from the forward sweep
    const float *d_checkpoints, *d_feedback;  // from the backward sweep
    void *dr, *dk, *da, *db;
    float* dw;      // like w; for a constant decay, like `u_sums`
    float* u_sums;  // [B, chunks, H, N]: each chunk's partial sum of a gradient
};

template <int Version>
struct ReplayStage {
    Staged forget, r, k, v, dy;
    // Shared memory limits how many blocks run at once, so version 6 gets next to none of these.
    using Version7Only = Quad[Version == 7 ? kChunk : 1][kHeadQuads];
    Version7Only a, b, feedback, d_feedback;
    // The sums of the forward replay, one column to a thread. They would not fit in registers.
    // The second is the gradient of a in version 7, and v . dy, for the u term, in version 6.
    float dr[kChunk][kHead], second[kChunk][kHead];
};

// The sums of the backward replay: one key's gradients at each token.
struct KeyGradients {
    float decay[kChunk], k[kChunk], b[kChunk];
};

DEVICE float own_key(const Staged& staged, int t) { return staged[t][thread_index() / 4].at[thread_index() % 4]; }

DEVICE Quad load_column(const void* matrices, int64_t index, int value_quad) {
    Quad column;
    UNROLL for (int i = 0; i < 4; ++i) {
        column.at[i] = load<float>(matrices, (index * kHead + 4 * value_quad + i) * kHead + thread_index());
    }
    return column;
}

template <int Version>
DEVICE void replay(ReplayStage<Version>& staged, int quad, uint32_t resets, const Quad& after_reset, Quad state,
                   Quad gradient, KeyGradients& d) {
    Quad before[kChunk];
    UNROLL for (int t = 0; t < kChunk; ++t) {
        if (resets >> t & 1) state = after_reset;
        before[t] = state;
        const float forget = own_key(staged.forget, t), k = own_key(staged.k, t);
        const Quad v = staged.v[t][quad], dy = staged.dy[t][quad];
        float dr = staged.dr[t][thread_index()], second = staged.second[t][thread_index()];
        if constexpr (Version == 7) {
            const float b = own_key(staged.b, t);
            const Quad feedback = staged.feedback[t][quad], d_feedback = staged.d_feedback[t][quad];
            UNROLL for (int i = 0; i < 4; ++i) {
                float& s = state.at[i];
                second += s * d_feedback.at[i];
                s = s - s * forget + v.at[i] * k + feedback.at[i] * b;
                dr += s * dy.at[i];
            }
        } else {
            UNROLL for (int i = 0; i < 4; ++i) {
                float& s = state.at[i];
                dr += s * dy.at[i];
                second += v.at[i] * dy.at[i];
                s = s - s * forget + v.at[i] * k;
            }
        }
        staged.dr[t][thread_index()] = dr, staged.second[t][thread_index()] = second;
    }
    // Otherwise the compiler would keep all that it read above for the backward replay, and run out of registers.
    forget_shared_reads();
    UNROLL for (int t = kChunk - 1; t >= 0; --t) {
        const float forget = own_key(staged.forget, t), r = own_key(staged.r, t);
        const Quad v = staged.v[t][quad], dy = staged.dy[t][quad];
        if constexpr (Version == 7) {
            const float a = own_key(staged.a, t);
            const Quad feedback = staged.feedback[t][quad], d_feedback = staged.d_feedback[t][quad];
            UNROLL for (int i = 0; i < 4; ++i) {
                float& g = gradient.at[i];
                g += dy.at[i] * r;
                d.decay[t] += g * before[t].at[i];
                d.k[t] += g * v.at[i];
                d.b[t] += g * feedback.at[i];
                g = g - g * forget + d_feedback.at[i] * a;
            }
        } else {
            UNROLL for (int i = 0; i < 4; ++i) {
                float& g = gradient.at[i];
                d.decay[t] += g * before[t].at[i];
                d.k[t] += g * v.at[i];
                g = g - g * forget + dy.at[i] * r;
            }
        }
        if (resets >> t & 1) gradient = {};
    }
}

// One block for each chunk of each head.
template <class E, int Version>
DEVICE void replay_chunk(const Replay& p) {
    SHARED ReplayStage<Version> staged;
    const int64_t head_chunk = block_index() / p.heads;
    const Chunk chunk(p, head_chunk / p.chunks, head_chunk % p.chunks, block_index() % p.heads);
    stage<kHead, E>(staged.r, chunk, p.r);
    stage<kHead, E>(staged.k, chunk, p.k);
    stage<kHead, E>(staged.v, chunk, p.v);
    stage<kHead, E>(staged.dy, chunk, p.dy);
    if constexpr (Version == 7) {
        stage<kHead, E>(staged.a, chunk, p.a);
        stage<kHead, E>(staged.b, chunk, p.b);
        stage<kHead, float>(staged.feedback, chunk, p.feedback);
        stage<kHead, float>(staged.d_feedback, chunk, p.d_feedback);
    }
    UNROLL for (int t = 0; t < kChunk; ++t) staged.dr[t][thread_index()] = staged.second[t][thread_index()] = 0;
    stage_forget<kHead, Version>(staged.forget, chunk, p, p.w);
    const uint32_t resets = reset_bits(p.resets, chunk.first_token, chunk.count);
    block_barrier();

    KeyGradients d{};
    Quad state = load_column(p.checkpoints, chunk.index, 0), gradient = load_column(p.d_checkpoints, chunk.index, 0);
    ROLLED for (int quad = 0; quad < kHeadQuads; ++quad) {
        // Loaded one round ahead, so that the arithmetic hides the latency.
        const int next = quad + 1 < kHeadQuads ? quad + 1 : quad;
        const Quad next_state = load_column(p.checkpoints, chunk.index, next);
        const Quad next_gradient = load_column(p.d_checkpoints, chunk.index, next);
        const Quad after_reset = resets && p.reset_state ? load_column(p.reset_state, chunk.head, quad) : Quad{};
        replay<Version>(staged, quad, resets, after_reset, state, gradient, d);
        state = next_state, gradient = next_gradient;
    }

    const int key = thread_index();
    float du = 0, dw_sum = 0;
    UNROLL for (int t = 0; t < kChunk; ++t) {
        if (t >= chunk.count) break;
        const int64_t at = chunk.row(t) * kHead + key;
        const float dw = d.decay[t] * decay_of<Version>(load<float>(p.w, chunk.decay_row(p, t) * kHead + key)).slope;
        const float second = staged.second[t][key];
        float dr = staged.dr[t][key];
        dw_sum += dw;
        if (!p.constant_decay) store<float>(p.dw, at, dw);
        if constexpr (Version == 7) {
            store<E>(p.da, at, second);
            store<E>(p.db, at, d.b[t]);
        } else {
            const float r = own_key(staged.r, t), k = own_key(staged.k, t);
            const float u = load<float>(p.u, chunk.head * kHead + key);
            dr += second * u * k;
            d.k[t] += second * u * r;
            du += second * r * k;
        }
        store<E>(p.dr, at, dr);
        store<E>(p.dk, at, d.k[t]);
    }
    if constexpr (Version == 6) p.u_sums[chunk.index * kHead + key] = du;
    if (p.constant_decay) p.dw[chunk.index * kHead + key] = dw_sum;
}
