// Carries a matrix through time: the state forward, or its gradient backward. Both obey one recurrence,
//
//     M <- M * decay + input write^T + feedback feedback_write^T,   output = M read,   feedback = M feedback_read,
//
// with the roles below. Vectors run along the value axis, so nothing is summed across lanes, and value rows are
// independent, so threads can share a head without changing a bit of the result.
#pragma once

#include <vector>

#include "problem.h"

struct SweepRoles {
    //                                           forward        backward
    const void *write, *read;                    // k, r        r, k
    const void *feedback_write, *feedback_read;  // b, a        a, b         (version 7)
    const void* input;                           // v           dy           (null for zeros)
    void* output;                                // y           dv           (null to skip)
    const void* first_matrix;                    // state       d final state
    void* last_matrix;                           // final state d state
    void *checkpoints, *feedback;                // recorded unless null
    void* reset_sums;                            //             [B, H, value, key]: each sample's d reset_state, or null
};

template <class P, bool Backward>
class Sweep {
    using Real = typename P::Real;
    using V = typename P::V;
    using Vec = typename P::Vec;
    static constexpr int kLanes = V::kLanes;
    static constexpr int kWidestGroup = kVectorRegisters / 8;

    // A step lies between two tokens: it ends the previous one's update and starts the next one's reads.
    // Version 7 reads y after the update, so that read, and its mirror image in backward, change sides.
    static constexpr bool kReadsForPrevious = P::kV7 && !Backward;
    static constexpr bool kWritesForNext = P::kV7 && Backward;

    struct Keys {
        Vec forget, write, read, feedback_write, feedback_read;
    };
    struct Values {
        Vec input, output, feedback;
    };

   public:
    // Each head is split into `parts` tasks.
    Sweep(const P& problem, const SweepRoles& roles, int64_t parts)
        : p_(problem),
          roles_(roles),
          parts_(parts),
          idle_(p_.chunk_length(0)),
          matrix_(p_.vectors * kLanes * ceil_div(p_.vectors, parts)),
          reset_sum_(roles.reset_sums ? matrix_.size() : 0),
          keys_((idle_ + 1) * p_.vectors),
          values_((idle_ + 1) * p_.vectors) {}

    void run(int64_t task) {
        const int64_t part = task % parts_;
        head_ = task / parts_ % p_.heads;
        sample_ = task / parts_ / p_.heads;
        first_ = part * p_.vectors / parts_;
        width_ = (part + 1) * p_.vectors / parts_ - first_;

        if (p_.constant_decay) pack_constant_decay();
        load_matrix(roles_.first_matrix, p_.state_row(sample_, head_));
        std::fill(reset_sum_.begin(), reset_sum_.end(), Vec{});
        for (int64_t i = 0; i < p_.chunks; ++i) {
            const int64_t chunk = Backward ? p_.chunks - 1 - i : i;
            const int64_t start = chunk * kChunk, count = p_.chunk_length(chunk);
            if (roles_.checkpoints) store_matrix(matrix_, roles_.checkpoints, p_.checkpoint_row(sample_, chunk, head_));
            pack(start, count);
            advance(start, count);
            if (roles_.output) unpack(start, count);
        }
        store_matrix(matrix_, roles_.last_matrix, p_.state_row(sample_, head_));
        if (roles_.reset_sums) store_matrix(reset_sum_, roles_.reset_sums, p_.state_row(sample_, head_));
    }

   private:
    const P p_;
    const SweepRoles roles_;
    const int64_t parts_;
    const int64_t idle_;          // a token of zeros, which changes nothing; it stands beyond each end of a run
    std::vector<Vec> matrix_;     // [key][this task's value vectors]
    std::vector<Vec> reset_sum_;  // likewise: the gradients that have reached a reset
    std::vector<Keys> keys_;      // [token][key vector]
    std::vector<Values> values_;  // [token][this task's value vectors]
    int64_t sample_, head_, first_, width_;

    Keys* keys(int64_t t) { return &keys_[t * p_.vectors]; }
    Values* values(int64_t t) { return &values_[t * p_.vectors]; }

    void load_matrix(const void* array, int64_t row) {
        for (int64_t j = 0; j < width_; ++j) {
            for (int64_t c = 0; c < p_.vectors; ++c) {
                Vec block[kLanes];
                for (int i = 0; i < kLanes; ++i) {
                    const int64_t value = (first_ + j) * kLanes + i;
                    block[i] = value < p_.head_size ? p_.load(array, row + value, c) : Vec{};
                }
                V::transpose(block);
                for (int i = 0; i < kLanes; ++i) matrix_[(c * kLanes + i) * width_ + j] = block[i];
            }
        }
    }

    void store_matrix(const std::vector<Vec>& matrix, void* array, int64_t row) const {
        for (int64_t j = 0; j < width_; ++j) {
            for (int64_t c = 0; c < p_.vectors; ++c) {
                Vec block[kLanes];
                for (int i = 0; i < kLanes; ++i) block[i] = matrix[(c * kLanes + i) * width_ + j];
                V::transpose(block);
                for (int i = 0; i < kLanes; ++i) {
                    const int64_t value = (first_ + j) * kLanes + i;
                    if (value < p_.head_size) p_.store(array, row + value, c, block[i]);
                }
            }
        }
    }

    void pack_constant_decay() {
        for (int64_t c = 0; c < p_.vectors; ++c) {
            const Vec forget = P::decay(p_.load(p_.inputs.w, head_, c)).forget;
            for (int64_t t = 0; t < idle_; ++t) keys(t)[c].forget = forget;
        }
    }

    void pack(int64_t start, int64_t count) {
        for (int64_t t = 0; t < count; ++t) {
            const int64_t row = p_.token_row(sample_, start + t, head_);
            for (int64_t c = 0; c < p_.vectors; ++c) {
                Keys& key = keys(t)[c];
                if (!p_.constant_decay) key.forget = p_.load(p_.inputs.w, row, c);
                key.write = p_.load_sequence(roles_.write, row, c);
                if (roles_.output) key.read = p_.load_sequence(roles_.read, row, c);
                if constexpr (P::kV7) {
                    key.feedback_write = p_.load_sequence(roles_.feedback_write, row, c);
                    key.feedback_read = p_.load_sequence(roles_.feedback_read, row, c);
                }
            }
            if (!roles_.input) continue;
            for (int64_t j = 0; j < width_; ++j) values(t)[j].input = p_.load_sequence(roles_.input, row, first_ + j);
        }
        if (p_.constant_decay) return;
        // In a loop of their own, these long chains of arithmetic overlap.
        for (Keys* key = keys(0); key != keys(count); ++key) key->forget = P::decay(key->forget).forget;
    }

    INLINE void prefetch(int64_t t) const {
        p_.prefetch_sequences(p_.token_row(sample_, t, head_), roles_.output);
        if (roles_.feedback) p_.prefetch(p_.token_row(sample_, t, head_), roles_.feedback);
        const int64_t ahead = Backward ? t - kChunk : t + kChunk;
        if (ahead < 0 || ahead >= p_.length) return;
        const int64_t row = p_.token_row(sample_, ahead, head_);
        if (!p_.constant_decay) p_.prefetch(row, p_.inputs.w);
        p_.prefetch_sequences(row, roles_.write, roles_.read, roles_.feedback_write, roles_.feedback_read,
                              roles_.input);
    }

    void unpack(int64_t start, int64_t count) {
        for (int64_t t = 0; t < count; ++t) {
            const int64_t row = p_.token_row(sample_, start + t, head_);
            const Real bonus = P::kV7 ? 0 : own_token_weight(t);
            for (int64_t j = 0; j < width_; ++j) {
                const Values& value = values(t)[j];
                const Vec output = P::kV7 ? value.output : value.output + value.input * bonus;
                p_.store_sequence(roles_.output, row, first_ + j, output);
                if (roles_.feedback) p_.store(roles_.feedback, row, first_ + j, value.feedback);
            }
        }
    }

    Real own_token_weight(int64_t t) {
        Vec total{};
        for (int64_t c = 0; c < p_.vectors; ++c) {
            total += keys(t)[c].read * keys(t)[c].write * p_.load(p_.inputs.u, head_, c);
        }
        return V::sum(total);
    }

    void advance(int64_t start, int64_t count) {
        int64_t previous = idle_;
        const auto reset = [&] {
            if (previous != idle_) step(previous, idle_);
            previous = idle_;
            reset_matrix();
        };
        for (int64_t i = 0; i < count; ++i) {
            const int64_t t = Backward ? count - 1 - i : i;
            const bool resets = p_.resets_at(sample_, start + t);
            if (resets && !Backward) reset();
            prefetch(start + t);
            step(previous, t);
            previous = t;
            if (resets && Backward) reset();
        }
        if (previous != idle_) step(previous, idle_);
    }

    void reset_matrix() {
        if (!Backward && p_.inputs.reset_state) return load_matrix(p_.inputs.reset_state, p_.state_row(0, head_));
        for (size_t i = 0; i < reset_sum_.size(); ++i) reset_sum_[i] += matrix_[i];
        std::fill(matrix_.begin(), matrix_.end(), Vec{});
    }

    // Covers this task's value vectors from `j` on, in the widest groups that the registers hold.
    template <int Group = kWidestGroup>
    void step(int64_t previous, int64_t next, int64_t j = 0) {
        for (; j + Group <= width_; j += Group) step_group<Group>(previous, next, j);
        if constexpr (Group > 1) {
            if (j < width_) step<Group / 2>(previous, next, j);
        }
    }

    template <int Group>
    INLINE void step_group(int64_t previous, int64_t next, int64_t j) {
        const int64_t writer = kWritesForNext ? next : previous, reader = kReadsForPrevious ? previous : next;
        Vec input[Group], feedback[Group], output[Group] = {}, next_feedback[Group] = {};
        UNROLL for (int g = 0; g < Group; ++g) {
            input[g] = values(writer)[j + g].input;
            feedback[g] = values(previous)[j + g].feedback;
        }
        Vec* row = &matrix_[j];
        const int64_t stride = width_, vectors = p_.vectors;
        const Keys *before = keys(previous), *after = keys(next);
        for (int64_t c = 0; c < vectors; ++c, ++before, ++after) {
            _Pragma("GCC unroll 4") for (int i = 0; i < kLanes; ++i, row += stride) {
                const Real forget = V::lanes(before->forget)[i];
                const Real write = V::lanes((kWritesForNext ? after : before)->write)[i];
                const Real read = V::lanes((kReadsForPrevious ? before : after)->read)[i];
                const Real feedback_write = V::lanes(before->feedback_write)[i];
                const Real feedback_read = V::lanes(after->feedback_read)[i];
                UNROLL for (int g = 0; g < Group; ++g) {
                    Vec m = row[g];
                    m -= m * forget;
                    if constexpr (P::kV7) m += feedback[g] * feedback_write;
                    m += input[g] * write;
                    row[g] = m;
                    output[g] += m * read;
                    if constexpr (P::kV7) next_feedback[g] += m * feedback_read;
                }
            }
        }
        UNROLL for (int g = 0; g < Group; ++g) {
            if (reader != idle_) values(reader)[j + g].output = output[g];
            if (P::kV7 && next != idle_) values(next)[j + g].feedback = next_feedback[g];
        }
    }
};
