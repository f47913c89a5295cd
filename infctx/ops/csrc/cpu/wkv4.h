// WKV4 on the CPU. Channels are independent, so a task carries a few vectors of them through one whole sequence.
// There is little arithmetic for each element, so all of it is done in float64.
#pragma once

#include <cmath>

#include "../wkv4_step.h"
#include "problem.h"

struct VectorMath : Simd<double> {
    using T = Vec;

    static T log(T x) {
        for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::log(x[lane]);
        return x;
    }
};

template <class Real, bool Backward>
class Wkv4 {
    using Step = Wkv4Step<VectorMath>;
    using Vec = VectorMath::Vec;
    static constexpr int kLanes = VectorMath::kLanes;
    static constexpr int kChannels = 32;  // of a task: whole cache lines, and enough chains of arithmetic to overlap
    static constexpr int kVectors = kChannels / kLanes;
    typedef Real Stored __attribute__((vector_size(kLanes * sizeof(Real))));

   public:
    static int64_t tasks(const WkvCall& call) { return call.batch * ceil_div(call.heads, kChannels); }

    // Backward writes each sample's share of the gradients of w and u to `w_sums` and `u_sums`, both [B, H].
    Wkv4(const WkvCall& call, void* w_sums, void* u_sums) : p_(call), w_sums_(w_sums), u_sums_(u_sums) {}

    void run(int64_t task) {
        sample_ = task % p_.batch;
        first_channel_ = task / p_.batch * kChannels;
        vectors_ = ceil_div(std::min<int64_t>(kChannels, p_.heads - first_channel_), kLanes);
        for (int c = 0; c < vectors_; ++c) {
            decay_[c] = Step::decay(load(p_.inputs.w, 0, c));
            u_[c] = load(p_.inputs.u, 0, c);
        }
        Backward ? backward() : forward();
    }

   private:
    const Problem<Real, 4> p_;
    void *const w_sums_, *const u_sums_;
    int64_t sample_, first_channel_;
    int vectors_;
    Vec decay_[kVectors], u_[kVectors];
    Step::Mean means_[kVectors];
    Step::Trace traces_[Backward ? kChunk : 1][kVectors];

    void forward() {
        load_means(p_.inputs.state, sample_);
        for (int64_t chunk = 0; chunk < p_.chunks; ++chunk) {
            if (p_.checkpoints) store_means(p_.checkpoints, sample_ * p_.chunks + chunk);
            advance(chunk);
        }
        store_means(p_.final_state, sample_);
    }

    void advance(int64_t chunk) {
        for (int64_t t = 0; t < p_.chunk_length(chunk); ++t) {
            const int64_t row = sample_ * p_.length + chunk * kChunk + t;
            const bool resets = p_.resets_at(0, row);
            for (int c = 0; c < vectors_; ++c) {
                if (resets) means_[c] = Step::empty();
                Vec y;
                const auto trace =
                    Step::advance(means_[c], decay_[c], u_[c], load(p_.inputs.k, row, c), load(p_.inputs.v, row, c), y);
                if constexpr (Backward) traces_[t][c] = trace;
                else store(p_.y, row, c, y);
            }
        }
    }

    void backward() {
        Step::Gradient gradients[kVectors];
        Vec d_decay[kVectors] = {}, du[kVectors] = {};
        for (int c = 0; c < vectors_; ++c) {
            gradients[c] = {load(p_.final_state, 2 * sample_, c), load(p_.final_state, 2 * sample_ + 1, c)};
        }
        for (int64_t chunk = p_.chunks - 1; chunk >= 0; --chunk) {
            load_means(p_.checkpoints, sample_ * p_.chunks + chunk);
            advance(chunk);
            for (int64_t t = p_.chunk_length(chunk) - 1; t >= 0; --t) {
                const int64_t row = sample_ * p_.length + chunk * kChunk + t;
                const bool resets = p_.resets_at(0, row);
                for (int c = 0; c < vectors_; ++c) {
                    const auto token = Step::retreat(gradients[c], traces_[t][c], load(p_.y, row, c));
                    store(p_.gradients.k, row, c, token.k);
                    store(p_.gradients.v, row, c, token.v);
                    d_decay[c] += token.decay;
                    du[c] += token.u;
                    if (resets) gradients[c] = Step::Gradient{};
                }
            }
        }
        for (int c = 0; c < vectors_; ++c) {
            store(p_.gradients.state, 2 * sample_, c, gradients[c].mean);
            store(p_.gradients.state, 2 * sample_ + 1, c, gradients[c].log_weight);
            store(w_sums_, sample_, c, d_decay[c] * decay_[c]);
            store(u_sums_, sample_, c, du[c]);
        }
    }

    void load_means(const void* states, int64_t index) {
        for (int c = 0; c < vectors_; ++c) {
            means_[c] = Step::restore(load(states, 2 * index, c), load(states, 2 * index + 1, c));
        }
    }

    void store_means(void* states, int64_t index) const {
        for (int c = 0; c < vectors_; ++c) {
            store(states, 2 * index, c, means_[c].value);
            store(states, 2 * index + 1, c, Step::log_weight(means_[c]));
        }
    }

    // This task's vector `c` in a row of all channels. Lanes beyond the last channel are zero.
    INLINE Vec load(const void* array, int64_t row, int c) const {
        const int64_t first = first_channel_ + c * kLanes;
        Stored x{};
        copy(&x, static_cast<const Real*>(array) + row * p_.heads + first, p_.heads - first);
        return __builtin_convertvector(x, Vec);
    }

    INLINE void store(void* array, int64_t row, int c, Vec wide) const {
        const int64_t first = first_channel_ + c * kLanes;
        const Stored x = __builtin_convertvector(wide, Stored);
        copy(static_cast<Real*>(array) + row * p_.heads + first, &x, p_.heads - first);
    }

    static INLINE void copy(void* to, const void* from, int64_t channels_left) {
        if (channels_left >= kLanes) std::memcpy(to, from, sizeof(Stored));
        else std::memcpy(to, from, channels_left * sizeof(Real));
    }
};
