// Carries one head's matrix through time: the state forward, or its gradient backward. Both obey one recurrence,
//
//     M <- M * decay + input write^T + feedback feedback_write^T,   output = M read,   feedback = M feedback_read,
//
// with the roles below. A block holds the matrix in registers, as a tile of 4 values x 8 keys for each thread.
//
// To fill a GPU with few heads, time is cut into spans. The recurrence is linear, so a span turns M into M P + Q.
// `summarize_span` finds every P and Q at once, `link_rows` chains them, and `sweep_span` runs them side by side.
#pragma once

#include "chunk.h"

constexpr int kRowLanes = kHeadQuads / 2;  // the threads that share four value rows
constexpr int kSweepThreads = kRowLanes * kHeadQuads;
static_assert(kRowLanes == 8, "the sums over a row are written for eight lanes");

// The arguments for carrying a matrix through a span.
struct Walk : Problem {
    int64_t spans, summarized;  // The sweep needs summaries of all spans but the last.
    const float* w;
    //                                           forward        backward
    const void* write;                           // k           r
    const void *feedback_write, *feedback_read;  // b, a        a, b         (version 7)
    const void* input;                           // v           dy
    const float* reset_matrix;                   // reset state null         [H, value, key]; null stands for zero
    float* summaries;                            // [B, H, summarized, {Q, P}, value, key]
};

struct Sweep : Walk {
    const float* u;                 // version 6
    const void* read;               // r              k
    void* output;                   // y              dv
    const float* first_matrix;      // state          d final state
    float* last_matrix;             // final state    d state
    float *checkpoints, *feedback;  // recorded unless null
    float* reset_sums;  // backward, unless null: [B, spans, H, value, key], partial sums of the reset state's gradient
};

struct Links {
    int64_t spans;
    const float* first_matrix;
    float* summaries;
};

struct SweepStage {
    Staged forget, write, read, feedback_write, feedback_read, input;
};

// A thread's keys are two quads, half a row apart, so that a row's lanes read shared memory without a bank conflict.
struct Keys {
    float at[8];

    Keys() = default;
    DEVICE explicit Keys(const Quad* row) {
        const Quad low = row[thread_index() % kRowLanes], high = row[thread_index() % kRowLanes + kRowLanes];
        UNROLL for (int j = 0; j < 4; ++j) at[j] = low.at[j], at[j + 4] = high.at[j];
    }
};

struct Tile {
    float at[4][8];

    static DEVICE int value_quad() { return thread_index() / kRowLanes; }
    static DEVICE int key(int j) { return 4 * (thread_index() % kRowLanes + j / 4 * kRowLanes) + j % 4; }

    template <class Function>
    DEVICE void set(const Function& function) {
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int j = 0; j < 8; ++j) at[i][j] = function(i, j);
        }
    }
    DEVICE void clear() {
        set([](int, int) { return 0.0f; });
    }
    DEVICE void add_outer(const Quad& values, const Keys& keys) {
        set([&](int i, int j) { return at[i][j] + values.at[i] * keys.at[j]; });
    }

    // This thread's part of each row's dot product.
    DEVICE Quad dot(const Keys& keys) const {
        Quad parts{};
        UNROLL for (int j = 0; j < 8; ++j) {
            UNROLL for (int i = 0; i < 4; ++i) parts.at[i] += at[i][j] * keys.at[j];
        }
        return parts;
    }

    DEVICE void load(const void* matrices, int64_t index) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const Keys row(static_cast<const Quad*>(matrices) + (index * kHead + 4 * value_quad() + i) * kHeadQuads);
            UNROLL for (int j = 0; j < 8; ++j) at[i][j] = row.at[j];
        }
    }
    DEVICE void store(void* matrices, int64_t index) const {
        UNROLL for (int i = 0; i < 4; ++i) {
            Quad* row = static_cast<Quad*>(matrices) + (index * kHead + 4 * value_quad() + i) * kHeadQuads;
            UNROLL for (int j = 0; j < 8; j += 4) row[key(j) / 4] = {at[i][j], at[i][j + 1], at[i][j + 2], at[i][j + 3]};
        }
    }
    DEVICE void add_to(float* matrices, int64_t index) const {
        float* rows = matrices + (index * kHead + 4 * value_quad()) * kHead;
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int j = 0; j < 8; ++j) rows[i * kHead + key(j)] += at[i][j];
        }
    }
    DEVICE void reset(const float* matrices, int64_t head) {
        if (matrices) load(matrices, head);
        else clear();
    }
};

// All four sums, in every lane of the row.
DEVICE Quad sum_to_all(Quad parts) {
    UNROLL for (int lanes = 1; lanes < kRowLanes; lanes *= 2) {
        UNROLL for (int i = 0; i < 4; ++i) parts.at[i] += shuffle_xor(parts.at[i], lanes);
    }
    return parts;
}

// Sum number lane / 2 alone. Each round passes on half of what is left, so this takes 4 shuffles rather than 12.
DEVICE float sum_to_one(const Quad& parts) {
    const auto trade = [](float low, float high, int lanes) {
        const bool keeps_high = thread_index() & lanes;
        return (keeps_high ? high : low) + shuffle_xor(keeps_high ? low : high, lanes);
    };
    const float even = trade(parts.at[0], parts.at[2], 4), odd = trade(parts.at[1], parts.at[3], 4);
    const float half = trade(even, odd, 2);
    return half + shuffle_xor(half, 1);
}

struct TokenResult {
    Quad output_parts, feedback;
};

// A span's summary has no output, and its P no input either.
enum class Part { kAll, kWritten, kTransition };

template <int Version, bool Backward, Part Of = Part::kAll>
DEVICE TokenResult advance(Tile& m, const SweepStage& stage, int t) {
    // Version 7 reads y after the update, so that read, and its mirror image in backward, change sides.
    constexpr bool kWritesFirst = Version == 7 && Backward, kReadsLast = Version == 7 && !Backward;
    constexpr bool kHasInput = Of != Part::kTransition, kHasOutput = Of == Part::kAll;
    const Quad input = stage.input[t][Tile::value_quad()];
    TokenResult result{};
    if constexpr (kHasInput && kWritesFirst) m.add_outer(input, Keys(stage.write[t]));
    if constexpr (Version == 7) result.feedback = sum_to_all(m.dot(Keys(stage.feedback_read[t])));
    if constexpr (kHasOutput && !kReadsLast) result.output_parts = m.dot(Keys(stage.read[t]));
    const Keys forget(stage.forget[t]);
    m.set([&](int i, int j) { return m.at[i][j] - m.at[i][j] * forget.at[j]; });
    if constexpr (kHasInput && !kWritesFirst) m.add_outer(input, Keys(stage.write[t]));
    if constexpr (Version == 7) m.add_outer(result.feedback, Keys(stage.feedback_write[t]));
    if constexpr (kHasOutput && kReadsLast) result.output_parts = m.dot(Keys(stage.read[t]));
    return result;
}

// Calls `visit(chunk, resets)` for each chunk of a span, with the chunk staged. Backward, span 0 ends the sequence.
template <class E, int Version, bool Backward, bool Reads, class Visit>
DEVICE void walk_span(const Walk& p, const void* read, int64_t matrix, int64_t span, SweepStage& staged, const Visit& visit) {
    for (int64_t i = span * p.chunks / p.spans, end = (span + 1) * p.chunks / p.spans; i < end; ++i) {
        const Chunk chunk(p, matrix / p.heads, Backward ? p.chunks - 1 - i : i, matrix % p.heads);
        stage<kSweepThreads, E>(staged.write, chunk, p.write);
        if constexpr (Reads) stage<kSweepThreads, E>(staged.read, chunk, read);
        stage<kSweepThreads, E>(staged.input, chunk, p.input);
        if constexpr (Version == 7) {
            stage<kSweepThreads, E>(staged.feedback_write, chunk, p.feedback_write);
            stage<kSweepThreads, E>(staged.feedback_read, chunk, p.feedback_read);
        }
        stage_forget<kSweepThreads, Version>(staged.forget, chunk, p, p.w);
        const uint32_t resets = reset_bits(p.resets, chunk.first_token, chunk.count);
        block_barrier();
        visit(chunk, resets);
        block_barrier();
    }
}

// One block for each summary. Q is its result from a zero matrix; P is that from the identity, without input.
template <class E, int Version, bool Backward>
DEVICE void summarize_span(const Walk& p) {
    SHARED SweepStage staged;
    Tile written, transition;
    written.clear();
    transition.set([](int i, int j) { return 4 * Tile::value_quad() + i == Tile::key(j) ? 1.0f : 0.0f; });
    const int64_t matrix = block_index() / p.summarized, span = block_index() % p.summarized;
    walk_span<E, Version, Backward, false>(p, nullptr, matrix, span, staged, [&](const Chunk& chunk, uint32_t resets) {
        for (int i = 0; i < chunk.count; ++i) {
            const int t = Backward ? chunk.count - 1 - i : i;
            if (!Backward && resets >> t & 1) written.reset(p.reset_matrix, chunk.head), transition.clear();
            advance<Version, Backward, Part::kWritten>(written, staged, t);
            advance<Version, Backward, Part::kTransition>(transition, staged, t);
            if (Backward && resets >> t & 1) written.clear(), transition.clear();
        }
    });
    written.store(p.summaries, 2 * block_index());
    transition.store(p.summaries, 2 * block_index() + 1);
}

// Replaces each Q by the matrix that leaves its span. Value rows are independent: a block has four, a thread one key.
DEVICE void link_rows(const Links& p) {
    SHARED Quad columns[kHead];
    const int64_t matrix = block_index() / kHeadQuads;
    const int key = thread_index(), corner = block_index() % kHeadQuads * 4 * kHead + key;
    Quad column;
    UNROLL for (int i = 0; i < 4; ++i) column.at[i] = load<float>(p.first_matrix, matrix * kMatrix + corner + i * kHead);
    for (int64_t span = 0; span < p.spans - 1; ++span) {
        float* written = p.summaries + (matrix * (p.spans - 1) + span) * 2 * kMatrix;
        columns[key] = column;
        // All the loads come first, so that their latencies overlap.
        float transition[kHead];
        UNROLL for (int j = 0; j < kHead; ++j) transition[j] = written[kMatrix + j * kHead + key];
        UNROLL for (int i = 0; i < 4; ++i) column.at[i] = written[corner + i * kHead];
        block_barrier();
        UNROLL for (int j = 0; j < kHead; ++j) {
            const Quad other = columns[j];
            UNROLL for (int i = 0; i < 4; ++i) column.at[i] += other.at[i] * transition[j];
        }
        UNROLL for (int i = 0; i < 4; ++i) written[corner + i * kHead] = column.at[i];
        block_barrier();
    }
}

// One block for each span.
template <class E, int Version, bool Backward>
DEVICE void sweep_span(const Sweep& p) {
    SHARED SweepStage staged;
    const int64_t matrix = block_index() / p.spans, span = block_index() % p.spans;
    const int lane = thread_index() % kRowLanes;
    const int64_t share = (matrix / p.heads * p.spans + span) * p.heads + matrix % p.heads;
    Tile m;
    if (Backward && p.reset_sums) m.clear(), m.store(p.reset_sums, share);
    if (span == 0) m.load(p.first_matrix, matrix);
    else m.load(p.summaries, 2 * (matrix * (p.spans - 1) + span - 1));
    Keys u;
    if constexpr (Version == 6) u = Keys(reinterpret_cast<const Quad*>(p.u) + matrix % p.heads * kHeadQuads);

    walk_span<E, Version, Backward, true>(p, p.read, matrix, span, staged, [&](const Chunk& chunk, uint32_t resets) {
        if (p.checkpoints) m.store(p.checkpoints, chunk.index);
        for (int i = 0; i < chunk.count; ++i) {
            const int t = Backward ? chunk.count - 1 - i : i;
            if (!Backward && resets >> t & 1) m.reset(p.reset_matrix, chunk.head);
            TokenResult result = advance<Version, Backward>(m, staged, t);
            if (Backward && resets >> t & 1) {
                if (p.reset_sums) m.add_to(p.reset_sums, share);
                m.clear();
            }
            const int64_t quad = chunk.row(t) * kHeadQuads + Tile::value_quad();
            if constexpr (Version == 6) {
                const Keys read(staged.read[t]), write(staged.write[t]);
                const Quad input = staged.input[t][Tile::value_quad()];
                float own_weight = 0;
                UNROLL for (int j = 0; j < 8; ++j) own_weight += read.at[j] * u.at[j] * write.at[j];
                UNROLL for (int row = 0; row < 4; ++row) result.output_parts.at[row] += own_weight * input.at[row];
            } else if (p.feedback && lane == 0) {
                reinterpret_cast<Quad*>(p.feedback)[quad] = result.feedback;
            }
            const float output = sum_to_one(result.output_parts);
            if (lane % 2 == 0) store<E>(p.output, 4 * quad + lane / 2, output);
        }
    });
    if (span == p.spans - 1) m.store(p.last_matrix, matrix);
}
