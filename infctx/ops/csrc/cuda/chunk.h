// One chunk of one head of WKV6 or WKV7: where it lies, its decay, and how a block brings it into shared memory.
#pragma once

#include "elements.h"

constexpr int kChunk = CHECKPOINT_INTERVAL;
constexpr int kHead = HEAD_SIZE, kHeadQuads = kHead / 4, kMatrix = kHead * kHead;

// The first fields of a kernel's arguments. Sequences are [B, T, H, N]. WKV4 has a head for each channel, and N = 1.
struct Problem {
    int64_t batch, length, heads;
    int64_t chunks;          // in one sequence
    int64_t constant_decay;  // whether w is [H, N]
    const uint8_t* resets;   // [B, T], or null
};

using Staged = Quad[kChunk][kHeadQuads];

struct Decay {
    // 1 - decay. A decay near 1 would round the same way at every token, and the error would grow with length.
    float forget;
    float slope;  // of the decay, by w
};

// The formulas of decay.py.
template <int Version>
DEVICE Decay decay_of(float w) {
    float log_decay, log_slope;
    if constexpr (Version == 7) {
        const float odds = expf(w < -80 ? 80 : -w), sigmoid = 1 / (1 + odds);
        log_decay = -0.6065306597126334f * sigmoid;
        log_slope = log_decay * (odds * sigmoid);
    } else {
        log_slope = log_decay = -expf(w > 7 ? 7 : w);
    }
    return {-expm1f(log_decay), expf(log_decay) * log_slope};
}

struct Chunk {
    int64_t index;        // in [B, chunks, H]
    int64_t first_token;  // in [B, T]
    int64_t heads, head;
    int count;

    DEVICE Chunk(const Problem& p, int64_t sample, int64_t number, int64_t head)
        : index((sample * p.chunks + number) * p.heads + head),
          first_token(sample * p.length + number * kChunk),
          heads(p.heads),
          head(head),
          count(p.length - number * kChunk < kChunk ? p.length - number * kChunk : kChunk) {}

    // Sequences are addressed by rows of kHead elements.
    DEVICE int64_t row(int t) const {
        return (first_token + t) * heads + head;
    }
    DEVICE int64_t decay_row(const Problem& p, int t) const { return p.constant_decay ? head : row(t); }
};

// Bit t is set if the state is reset before token t.
DEVICE uint32_t reset_bits(const uint8_t* resets, int64_t first_token, int count) {
    uint32_t bits = 0;
    if (resets) {
        UNROLL for (int t = 0; t < kChunk; ++t) bits |= uint32_t(t < count && resets[first_token + t]) << t;
    }
    return bits;
}

// The block's threads share the work. Past the end of the sequence they load zeros, which leave a state as it is.
template <int Threads, class Source>
DEVICE void fill(Staged& to, const Chunk& chunk, const Source& source) {
    UNROLL for (int first = 0; first < kChunk * kHeadQuads; first += Threads) {
        const int t = (first + thread_index()) / kHeadQuads, quad = thread_index() % kHeadQuads;
        // In two steps, because GCC's ThreadSanitizer does not see a call's result being stored in place.
        const Quad x = t < chunk.count ? source(t, quad) : Quad{};
        to[t][quad] = x;
    }
}

template <int Threads, class E>
DEVICE void stage(Staged& to, const Chunk& chunk, const void* sequence) {
    fill<Threads>(to, chunk, [&](int t, int quad) { return load_quad<E>(sequence, chunk.row(t) * kHeadQuads + quad); });
}

template <int Threads, int Version>
DEVICE void stage_forget(Staged& to, const Chunk& chunk, const Problem& p, const float* w) {
    fill<Threads>(to, chunk, [&](int t, int quad) {
        Quad x = load_quad<float>(w, chunk.decay_row(p, t) * kHeadQuads + quad);
        UNROLL for (int i = 0; i < 4; ++i) x.at[i] = decay_of<Version>(x.at[i]).forget;
        return x;
    });
}
