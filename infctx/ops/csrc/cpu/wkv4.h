// WKV4 on the CPU. Channels are independent, so a task carries a few vectors of them through one whole sequence.
// There is little arithmetic for each element, so all of it is done in float64. A result in bf16 is the fp32 one,
// rounded.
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
    using Floats = Simd<float>;
    using Staging = Real[kChannels];

   public:
    static int64_t tasks(const WkvCall& call) { return call.batch * ceil_div(call.heads, kChannels); }

    // Backward writes each sample's part of the gradients of w and u to `w_sums` and `u_sums`, both [B, H].
    Wkv4(const WkvCall& call, void* w_sums, void* u_sums) : p_(call), w_sums_(w_sums), u_sums_(u_sums) {}

    void run(int64_t task) {
        sample_ = task % p_.batch;
        first_channel_ = task / p_.batch * kChannels;
        channels_ = std::min<int64_t>(kChannels, p_.heads - first_channel_);
        vectors_ = ceil_div(channels_, kLanes);
        for (int c = 0; c < vectors_; ++c) {
            decay_[c] = Step::decay(load(p_.inputs.w, 0, c));
            u_[c] = load(p_.inputs.u, 0, c);
        }
        Backward ? backward() : forward();
    }

   private:
    const Problem<Real, 4> p_;
    void *const w_sums_, *const u_sums_;
    int64_t sample_, first_channel_, channels_;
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
            Staging staged_k, staged_v, staged_y;
            const Real *k = read_row(p_.inputs.k, row, staged_k), *v = read_row(p_.inputs.v, row, staged_v);
            Real* y = row_to_write(p_.y, row, staged_y);
            for (int c = 0; c < vectors_; ++c) {
                if (resets) means_[c] = Step::empty();
                Vec output;
                const auto trace = Step::advance(means_[c], decay_[c], u_[c], load(k, c), load(v, c), output);
                if constexpr (Backward) traces_[t][c] = trace;
                else store(y, c, output);
            }
            if constexpr (!Backward) finish_row(p_.y, row, staged_y);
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
                Staging staged_dy, staged_dk, staged_dv;
                const Real* dy = read_row(p_.y, row, staged_dy);
                Real* dk = row_to_write(p_.gradients.k, row, staged_dk);
                Real* dv = row_to_write(p_.gradients.v, row, staged_dv);
                for (int c = 0; c < vectors_; ++c) {
                    const auto token = Step::retreat(gradients[c], traces_[t][c], load(dy, c));
                    store(dk, c, token.k);
                    store(dv, c, token.v);
                    d_decay[c] += token.decay;
                    du[c] += token.u;
                    if (resets) gradients[c] = Step::Gradient{};
                }
                finish_row(p_.gradients.k, row, staged_dk);
                finish_row(p_.gradients.v, row, staged_dv);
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

    // Where this task's channels begin in a row of all channels.
    int64_t offset(int64_t row) const { return row * p_.heads + first_channel_; }

    // A row of a bf16 sequence passes through fp32 in `staging`. Any other is read in place.
    INLINE const Real* read_row(const void* sequence, int64_t row, Staging& staging) const {
        if (!p_.is_bf16()) return static_cast<const Real*>(sequence) + offset(row);
        for (int i = 0; i * Floats::kLanes < channels_; ++i) {
            const auto x = Floats::load(static_cast<const BFloat16*>(sequence) + offset(row), i, channels_);
            std::memcpy(staging + i * Floats::kLanes, &x, sizeof x);
        }
        return staging;
    }

    INLINE Real* row_to_write(void* sequence, int64_t row, Staging& staging) const {
        return p_.is_bf16() ? staging : static_cast<Real*>(sequence) + offset(row);
    }

    INLINE void finish_row(void* sequence, int64_t row, const Staging& staging) const {
        if constexpr (std::is_same_v<Real, float>) {
            for (int i = 0; p_.is_bf16() && i * Floats::kLanes < channels_; ++i) {
                const auto x = Floats::load(staging, i, channels_);
                Floats::store(static_cast<BFloat16*>(sequence) + offset(row), i, channels_, x);
            }
        }
    }

    // Vector `c` of this task's channels. Lanes beyond the last channel are zero.
    INLINE Vec load(const Real* channels, int c) const {
        Stored x{};
        copy(&x, channels + c * kLanes, channels_ - c * kLanes);
        return __builtin_convertvector(x, Vec);
    }

    INLINE void store(Real* channels, int c, Vec wide) const {
        const Stored x = __builtin_convertvector(wide, Stored);
        copy(channels + c * kLanes, &x, channels_ - c * kLanes);
    }

    INLINE Vec load(const void* array, int64_t row, int c) const {
        return load(static_cast<const Real*>(array) + offset(row), c);
    }
    INLINE void store(void* array, int64_t row, int c, Vec x) const {
        store(static_cast<Real*>(array) + offset(row), c, x);
    }

    static INLINE void copy(void* to, const void* from, int64_t channels_left) {
        if (channels_left >= kLanes) std::memcpy(to, from, sizeof(Stored));
        else std::memcpy(to, from, channels_left * sizeof(Real));
    }
};
