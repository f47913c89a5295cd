// The gradients that are sums over the value axis: those of r, k, w, u, a and b.
//
// Once both sweeps have recorded their checkpoints and feedback, every element of the state evolves alone, and every
// chunk too. So a task takes one chunk of one head, and replays it tile by tile in registers: the state forward,
// then its gradient backward. Vectors run along the key axis here, so again nothing is summed across lanes.
#pragma once

#include <vector>

#include "problem.h"

struct BackwardRecord {
    void *checkpoints, *feedback;  // from the backward sweep
    void *u_sums, *w_sums;         // [B, chunks, H, N]: each chunk's share of a gradient that is summed over time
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

   public:
    KeyGradients(const P& problem, const BackwardRecord& record)
        : p_(problem), record_(record), keys_(p_.vectors * kChunk), values_(p_.vectors * kChunk) {}

    void run(int64_t task) {
        head_ = task % p_.heads;
        chunk_ = task / p_.heads % p_.chunks;
        sample_ = task / p_.heads / p_.chunks;
        count_ = p_.chunk_length(chunk_);
        pack();
        for (int64_t c = 0; c < p_.vectors; ++c) {
            for (int64_t value = 0; value < p_.head_size; value += kTileRows) {
                replay_state(c, value);
                replay_gradient(c, value);
            }
        }
        if constexpr (!P::kV7) add_own_token_terms();
        if (p_.constant_decay) store_constant_decay_gradient();
        unpack();
    }

   private:
    const P p_;
    const BackwardRecord record_;
    std::vector<Keys> keys_;      // [key vector][token]
    std::vector<Values> values_;  // [value vector][token]
    Tile history_[kChunk];        // the state before each token
    bool resets_[kChunk];
    int64_t sample_, chunk_, head_, count_;

    Keys* keys(int64_t vector) { return &keys_[vector * kChunk]; }
    Values* values(int64_t vector) { return &values_[vector * kChunk]; }
    int64_t row(int64_t t) const { return p_.token_row(sample_, chunk_ * kChunk + t, head_); }

    void pack() {
        for (int64_t t = 0; t < count_; ++t) {
            resets_[t] = p_.resets_at(sample_, chunk_ * kChunk + t);
            const int64_t at = row(t);
            for (int64_t c = 0; c < p_.vectors; ++c) {
                Keys& key = keys(c)[t];
                Values& value = values(c)[t];
                if (p_.constant_decay && t > 0) {
                    key.forget = keys(c)[0].forget;
                } else {
                    const auto decay = p_.decay(p_.constant_decay ? head_ : at, c);
                    key.forget = decay.forget;
                    key.slope = decay.slope;
                }
                key.r = p_.load(p_.inputs.r, at, c);
                key.k = p_.load(p_.inputs.k, at, c);
                key.d_decay = key.dr = key.dk = Vec{};
                value.v = p_.load(p_.inputs.v, at, c);
                value.dy = p_.load(p_.y, at, c);
                if constexpr (P::kV7) {
                    key.a = p_.load(p_.inputs.a, at, c);
                    key.b = p_.load(p_.inputs.b, at, c);
                    key.da = key.db = Vec{};
                    value.feedback = p_.load(p_.feedback, at, c);
                    value.d_feedback = p_.load(record_.feedback, at, c);
                }
            }
        }
    }

    INLINE void load_tile(Tile& tile, const void* checkpoints, int64_t c, int64_t value) const {
        const int64_t first = p_.checkpoint_row(sample_, chunk_, head_) + value;
        UNROLL for (int i = 0; i < kTileRows; ++i) {
            tile[i] = value + i < p_.head_size ? p_.load(checkpoints, first + i, c) : Vec{};
        }
    }

    static INLINE void clear(Tile& tile) {
        UNROLL for (int i = 0; i < kTileRows; ++i) tile[i] = Vec{};
    }

    void replay_state(int64_t c, int64_t first_value) {
        Tile state;
        load_tile(state, p_.checkpoints, c, first_value);
        Keys* key = keys(c);
        const Values* value = values(first_value / kLanes);
        const int64_t lane = first_value % kLanes, count = count_;
        for (int64_t t = 0; t < count; ++t, ++key, ++value) {
            if (__builtin_expect(resets_[t], false)) clear(state);
            const Vec forget = key->forget, k = key->k, b = key->b;
            Vec dr = key->dr, da = key->da;
            UNROLL for (int i = 0; i < kTileRows; ++i) {
                const Real dy = V::lanes(value->dy)[lane + i];
                Vec s = history_[t][i] = state[i];
                if constexpr (P::kV7) da += s * V::lanes(value->d_feedback)[lane + i];
                else dr += s * dy;
                s -= s * forget;
                if constexpr (P::kV7) s += b * V::lanes(value->feedback)[lane + i];
                s += k * V::lanes(value->v)[lane + i];
                if constexpr (P::kV7) dr += s * dy;
                state[i] = s;
            }
            key->dr = dr;
            if constexpr (P::kV7) key->da = da;
        }
    }

    void replay_gradient(int64_t c, int64_t first_value) {
        Tile gradient;
        load_tile(gradient, record_.checkpoints, c, first_value);
        Keys* const first_key = keys(c);
        const Values* const first = values(first_value / kLanes);
        const int64_t lane = first_value % kLanes;
        for (int64_t t = count_ - 1; t >= 0; --t) {
            Keys* key = first_key + t;
            const Values* value = first + t;
            const Vec forget = key->forget, r = key->r, a = key->a;
            Vec d_decay = key->d_decay, dk = key->dk, db = key->db;
            UNROLL for (int i = 0; i < kTileRows; ++i) {
                const Real dy = V::lanes(value->dy)[lane + i];
                Vec g = gradient[i];
                if constexpr (P::kV7) g += r * dy;
                d_decay += g * history_[t][i];
                dk += g * V::lanes(value->v)[lane + i];
                if constexpr (P::kV7) db += g * V::lanes(value->feedback)[lane + i];
                g -= g * forget;
                if constexpr (P::kV7) g += a * V::lanes(value->d_feedback)[lane + i];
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
        for (int64_t t = 0; t < count_; ++t) {
            Vec total{};
            for (int64_t c = 0; c < p_.vectors; ++c) total += values(c)[t].v * values(c)[t].dy;
            d_weight[t] = V::sum(total);
        }
        for (int64_t c = 0; c < p_.vectors; ++c) {
            const Vec u = p_.load(p_.inputs.u, head_, c);
            Vec du{};
            for (int64_t t = 0; t < count_; ++t) {
                Keys& key = keys(c)[t];
                key.dr += u * key.k * d_weight[t];
                key.dk += u * key.r * d_weight[t];
                du += key.r * key.k * d_weight[t];
            }
            p_.store(record_.u_sums, p_.chunk_row(sample_, chunk_, head_), c, du);
        }
    }

    void store_constant_decay_gradient() {
        for (int64_t c = 0; c < p_.vectors; ++c) {
            Vec d_decay{};
            for (int64_t t = 0; t < count_; ++t) d_decay += keys(c)[t].d_decay;
            p_.store(record_.w_sums, p_.chunk_row(sample_, chunk_, head_), c, d_decay * keys(c)[0].slope);
        }
    }

    void unpack() {
        for (int64_t t = 0; t < count_; ++t) {
            const int64_t at = row(t);
            for (int64_t c = 0; c < p_.vectors; ++c) {
                const Keys& key = keys(c)[t];
                p_.store(p_.gradients.r, at, c, key.dr);
                p_.store(p_.gradients.k, at, c, key.dk);
                if (!p_.constant_decay) p_.store(p_.gradients.w, at, c, key.d_decay * key.slope);
                if constexpr (P::kV7) {
                    p_.store(p_.gradients.a, at, c, key.da);
                    p_.store(p_.gradients.b, at, c, key.db);
                }
            }
        }
    }
};
