// The gradients that are sums over the value axis: those of r, k, w, u, a and b.
//
// Once both sweeps have recorded their checkpoints and feedback, every element of the state evolves alone, and every
// chunk too. So each chunk of each head is replayed by itself, tile by tile in registers: the state forward,
// then its gradient backward. Vectors run along the key axis here, so again nothing is summed across lanes.
#pragma once

#include <vector>

#include "problem.h"

struct BackwardRecord {
    void *checkpoints, *feedback;  // from the backward sweep
    void *u_sums, *w_sums;         // [B, chunks, H, N]: each chunk's partial sum of a gradient
};

template <class P>
class KeyGradients {
    using Real = typename P::Real;
    using V = typename P::V;
    using Vec = typename P::Vec;
    static constexpr int kLanes = V::kLanes;
    static constexpr int kTileRows = std::min(kLanes, 8);
    using Tile = Vec[kTileRows];

    struct Keys {
        Vec forget, slope, r, k, a, b;
        Vec d_decay, dr, dk, da, db;
    };
    struct Values {
        Vec v, dy, feedback, d_feedback;
    };
    // The same fields as offsets from one lane of `v`, so that a tile reaches all its scalars through one register.
    enum { kV = 0, kDy = kLanes, kFeedback = 2 * kLanes, kDFeedback = 3 * kLanes, kValuesStride = 4 * kLanes };

    // One chunk of one head.
    struct Piece {
        int64_t index;  // in [B, chunks, H]
        int64_t sample, head, start, count;
    };

   public:
    // The chunks of all heads are split into `parts` tasks.
    KeyGradients(const P& problem, const BackwardRecord& record, int64_t parts)
        : p_(problem), record_(record), parts_(parts), keys_(p_.vectors * kChunk), values_(p_.vectors * kChunk) {}

    void run(int64_t task) {
        const int64_t all = p_.batch * p_.chunks * p_.heads;
        for (int64_t index = task * all / parts_; index < (task + 1) * all / parts_; ++index) {
            piece_ = piece(index);
            pack();
            replay(piece(std::min(index + 1, all - 1)));
            if constexpr (!P::kV7) add_own_token_terms();
            if (p_.constant_decay) store_constant_decay_gradient();
            unpack();
        }
    }

   private:
    const P p_;
    const BackwardRecord record_;
    const int64_t parts_;
    std::vector<Keys> keys_;      // [key vector][token]
    std::vector<Values> values_;  // [value vector][token]
    Tile history_[kChunk];        // the state before each token
    bool resets_[kChunk];
    Piece piece_;

    Keys* keys(int64_t vector) { return &keys_[vector * kChunk]; }
    Values* values(int64_t vector) { return &values_[vector * kChunk]; }
    const Real* first_lane(int64_t value) { return V::lanes(values(value / kLanes)->v) + value % kLanes; }
    int64_t row(const Piece& piece, int64_t t) const { return p_.token_row(piece.sample, piece.start + t, piece.head); }

    Piece piece(int64_t index) const {
        const int64_t chunk = index / p_.heads % p_.chunks;
        return {index, index / p_.heads / p_.chunks, index % p_.heads, chunk * kChunk, p_.chunk_length(chunk)};
    }

    void pack() {
        for (int64_t t = 0; t < piece_.count; ++t) {
            resets_[t] = p_.resets_at(piece_.sample, piece_.start + t);
            const int64_t at = row(piece_, t);
            for (int64_t c = 0; c < p_.vectors; ++c) {
                Keys& key = keys(c)[t];
                Values& value = values(c)[t];
                key.forget = p_.load(p_.inputs.w, p_.constant_decay ? piece_.head : at, c);
                key.r = p_.load_sequence(p_.inputs.r, at, c);
                key.k = p_.load_sequence(p_.inputs.k, at, c);
                key.d_decay = key.dr = key.dk = Vec{};
                value.v = p_.load_sequence(p_.inputs.v, at, c);
                value.dy = p_.load_sequence(p_.y, at, c);
                if constexpr (P::kV7) {
                    key.a = p_.load_sequence(p_.inputs.a, at, c);
                    key.b = p_.load_sequence(p_.inputs.b, at, c);
                    key.da = key.db = Vec{};
                    value.feedback = p_.load(p_.feedback, at, c);
                    value.d_feedback = p_.load(record_.feedback, at, c);
                }
            }
        }
        for (int64_t c = 0; c < p_.vectors; ++c) {
            typename P::Decay decay{};
            for (int64_t t = 0; t < piece_.count; ++t) {
                Keys& key = keys(c)[t];
                if (t == 0 || !p_.constant_decay) decay = P::decay(key.forget);
                key.forget = decay.forget;
                key.slope = decay.slope;
            }
        }
    }

    void replay(const Piece& next) {
        const int64_t tiles = p_.vectors * ceil_div(p_.head_size, kTileRows);
        const int64_t tokens_per_tile = ceil_div(kChunk, tiles), rows_per_tile = ceil_div(p_.head_size, tiles);
        int64_t token = 0, checkpoint_row = 0;
        for (int64_t c = 0; c < p_.vectors; ++c) {
            for (int64_t value = 0; value < p_.head_size; value += kTileRows) {
                // Prefetches a little after each tile, so that the arithmetic hides the latency.
                for (int i = 0; i < tokens_per_tile; ++i) prefetch_token(next, token++);
                replay_state(c, value);
                for (int i = 0; i < rows_per_tile && checkpoint_row < p_.head_size; ++i) {
                    p_.prefetch(next.index * p_.head_size + checkpoint_row++, p_.checkpoints, record_.checkpoints);
                }
                replay_gradient(c, value);
            }
        }
    }

    INLINE void prefetch_token(const Piece& next, int64_t t) const {
        const WkvTensors &in = p_.inputs, &out = p_.gradients;
        if (t < next.count) {
            p_.prefetch_sequences(row(next, t), in.r, in.k, in.v, in.a, in.b, p_.y);
            if (!p_.constant_decay) p_.prefetch(row(next, t), in.w, p_.feedback, record_.feedback);
        }
        if (t < piece_.count) {
            p_.prefetch_sequences(row(piece_, t), out.r, out.k, out.a, out.b);
            if (!p_.constant_decay) p_.prefetch(row(piece_, t), out.w);
        }
    }

    INLINE void load_tile(Tile& tile, const void* matrices, int64_t matrix, int64_t c, int64_t value) const {
        const int64_t first = matrix * p_.head_size + value;
        UNROLL for (int i = 0; i < kTileRows; ++i) {
            tile[i] = value + i < p_.head_size ? p_.load(matrices, first + i, c) : Vec{};
        }
    }

    static INLINE void clear(Tile& tile) {
        UNROLL for (int i = 0; i < kTileRows; ++i) tile[i] = Vec{};
    }

    void replay_state(int64_t c, int64_t first_value) {
        Tile state, after_reset = {};
        if (p_.inputs.reset_state) load_tile(after_reset, p_.inputs.reset_state, piece_.head, c, first_value);
        load_tile(state, p_.checkpoints, piece_.index, c, first_value);
        Keys* key = keys(c);
        const Real* value = first_lane(first_value);
        for (int64_t t = 0, count = piece_.count; t < count; ++t, ++key, value += kValuesStride) {
            if (__builtin_expect(resets_[t], false)) {
                UNROLL for (int i = 0; i < kTileRows; ++i) state[i] = after_reset[i];
            }
            const Vec forget = key->forget, k = key->k, b = key->b;
            Vec dr = key->dr, da = key->da;
            UNROLL for (int i = 0; i < kTileRows; ++i) {
                const Real dy = value[kDy + i];
                Vec s = history_[t][i] = state[i];
                if constexpr (P::kV7) da += s * value[kDFeedback + i];
                else dr += s * dy;
                s -= s * forget;
                if constexpr (P::kV7) s += b * value[kFeedback + i];
                s += k * value[kV + i];
                if constexpr (P::kV7) dr += s * dy;
                state[i] = s;
            }
            key->dr = dr;
            if constexpr (P::kV7) key->da = da;
        }
    }

    void replay_gradient(int64_t c, int64_t first_value) {
        Tile gradient;
        load_tile(gradient, record_.checkpoints, piece_.index, c, first_value);
        Keys* const first_key = keys(c);
        const Real* const first = first_lane(first_value);
        for (int64_t t = piece_.count - 1; t >= 0; --t) {
            Keys* key = first_key + t;
            const Real* value = first + t * kValuesStride;
            const Vec forget = key->forget, r = key->r, a = key->a;
            Vec d_decay = key->d_decay, dk = key->dk, db = key->db;
            UNROLL for (int i = 0; i < kTileRows; ++i) {
                const Real dy = value[kDy + i];
                Vec g = gradient[i];
                if constexpr (P::kV7) g += r * dy;
                d_decay += g * history_[t][i];
                dk += g * value[kV + i];
                if constexpr (P::kV7) db += g * value[kFeedback + i];
                g -= g * forget;
                if constexpr (P::kV7) g += a * value[kDFeedback + i];
                else g += r * dy;
                gradient[i] = g;
            }
            key->d_decay = d_decay;
            key->dk = dk;
            if constexpr (P::kV7) key->db = db;
            if (__builtin_expect(resets_[t], false)) clear(gradient);
        }
    }

    // The gradients of version 6's v (r . u . k).
    void add_own_token_terms() {
        Real d_weight[kChunk];
        for (int64_t t = 0; t < piece_.count; ++t) {
            Vec total{};
            for (int64_t c = 0; c < p_.vectors; ++c) total += values(c)[t].v * values(c)[t].dy;
            d_weight[t] = V::sum(total);
        }
        for (int64_t c = 0; c < p_.vectors; ++c) {
            const Vec u = p_.load(p_.inputs.u, piece_.head, c);
            Vec du{};
            for (int64_t t = 0; t < piece_.count; ++t) {
                Keys& key = keys(c)[t];
                key.dr += u * key.k * d_weight[t];
                key.dk += u * key.r * d_weight[t];
                du += key.r * key.k * d_weight[t];
            }
            p_.store(record_.u_sums, piece_.index, c, du);
        }
    }

    void store_constant_decay_gradient() {
        for (int64_t c = 0; c < p_.vectors; ++c) {
            Vec d_decay{};
            for (int64_t t = 0; t < piece_.count; ++t) d_decay += keys(c)[t].d_decay;
            p_.store(record_.w_sums, piece_.index, c, d_decay * keys(c)[0].slope);
        }
    }

    void unpack() {
        for (int64_t t = 0; t < piece_.count; ++t) {
            const int64_t at = row(piece_, t);
            for (int64_t c = 0; c < p_.vectors; ++c) {
                const Keys& key = keys(c)[t];
                p_.store_sequence(p_.gradients.r, at, c, key.dr);
                p_.store_sequence(p_.gradients.k, at, c, key.dk);
                if (!p_.constant_decay) p_.store(p_.gradients.w, at, c, key.d_decay * key.slope);
                if constexpr (P::kV7) {
                    p_.store_sequence(p_.gradients.a, at, c, key.da);
                    p_.store_sequence(p_.gradients.b, at, c, key.db);
                }
            }
        }
    }
};
