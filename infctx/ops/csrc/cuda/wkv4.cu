// WKV4. Channels are independent but too few to fill a GPU, so chunks of time run side by side too. In each direction,
// one kernel sums up each chunk by itself, one passes the state or its gradient along the chunks, and one computes
// the results. Sequences are of ELEMENT.
#include "../wkv4_step.h"
#include "chunk.h"

struct FloatMath {
    using T = float;
    struct Exponential {
        float value, minus_one;
    };
    static DEVICE float splat(float x) { return x; }
    static DEVICE float log(float x) { return logf(x); }
    static DEVICE Exponential exp(float x) { return {expf(x), expm1f(x)}; }
};
using Step = Wkv4Step<FloatMath>;

using E = ELEMENT;
constexpr int kWkv4Threads = THREADS;

// Arguments of the kernels that have a thread for each channel of each chunk. Unused arrays are null.
struct Chunks : Problem {
    Quad* summaries;  // [B, chunks, H]
    const void *k, *v;
    const float *w, *u;
    float* checkpoints;  // [B, chunks, 2, H]
    void* y;             // backward: its gradient
    void *dk, *dv;
    float *w_sums, *u_sums;  // [B, chunks, H]
};

// Arguments of the kernels that have a thread for each channel of each row.
struct Links : Problem {
    Quad* summaries;
    const float* first;  // [B, 2, H]: the state, or the final state's gradient
    float* last;         // the final state, or the state's gradient
};

// A thread's channel, and its `index` in [B] or in [B, chunks], depending on the kernel.
struct Channel {
    int64_t flat, index, channel, channels;

    DEVICE explicit Channel(const Problem& p)
        : flat(block_index() * kWkv4Threads + thread_index()),
          index(flat / p.heads),
          channel(flat % p.heads),
          channels(p.heads) {}

    DEVICE int64_t at(int64_t row) const { return row * channels + channel; }
    DEVICE Step::Mean load_mean(const void* states, int64_t number) const {
        return Step::restore(load<float>(states, at(2 * number)), load<float>(states, at(2 * number + 1)));
    }
    DEVICE void store_pair(void* states, int64_t number, float first, float second) const {
        store<float>(states, at(2 * number), first);
        store<float>(states, at(2 * number + 1), second);
    }
};

// One channel of one chunk.
struct Wkv4Chunk {
    Chunk chunk;
    uint32_t resets;
    float decay, u;

    DEVICE Wkv4Chunk(const Chunks& p, const Channel& c)
        : chunk(p, c.index / p.chunks, c.index % p.chunks, c.channel),
          resets(reset_bits(p.resets, chunk.first_token, chunk.count)),
          decay(Step::decay(load<float>(p.w, c.channel))),
          u(load<float>(p.u, c.channel)) {}

    // Calls `visit(t, trace, y)` for each token.
    template <class Visit>
    DEVICE Step::Mean advance(const Chunks& p, Step::Mean mean, const Visit& visit) const {
        UNROLL for (int t = 0; t < kChunk; ++t) {
            if (t >= chunk.count) break;
            if (resets >> t & 1) mean = Step::empty();
            const float k = load<E>(p.k, chunk.row(t)), v = load<E>(p.v, chunk.row(t));
            float y;
            const Step::Trace trace = Step::advance(mean, decay, u, k, v, y);
            visit(t, trace, y);
        }
        return mean;
    }
};

// Replaces a channel's summaries, in order, by what `link` makes of them. Batching the loads overlaps their latency.
template <bool Backward, class Link>
DEVICE void link_chunks(const Problem& p, const Channel& c, Quad* summaries, const Link& link) {
    constexpr int kBatch = 8;
    const auto place = [&](int64_t i) { return summaries + c.at(c.index * p.chunks + (Backward ? p.chunks - 1 - i : i)); };
    for (int64_t first = 0; first < p.chunks; first += kBatch) {
        Quad batch[kBatch];
        UNROLL for (int i = 0; i < kBatch; ++i) batch[i] = first + i < p.chunks ? *place(first + i) : Quad{};
        UNROLL for (int i = 0; i < kBatch; ++i) {
            if (first + i >= p.chunks) break;
            const Quad entering = link(batch[i]);
            *place(first + i) = entering;
        }
    }
}

// To the state before it, a chunk looks like a single token: a decay, a key and a value.
KERNEL(kWkv4Threads) summarize_forward(const Chunks p) {
    const Channel c(p);
    if (c.index >= p.batch * p.chunks) return;
    const Wkv4Chunk own(p, c);
    const Step::Mean mean = own.advance(p, Step::empty(), [](int, const Step::Trace&, float) {});
    p.summaries[c.flat] = {own.chunk.count * own.decay, Step::log_weight(mean), mean.value, float(own.resets != 0)};
}

// Replaces each summary by the state that enters its chunk.
KERNEL(kWkv4Threads) link_forward(const Links p) {
    const Channel c(p);
    if (c.index >= p.batch) return;
    Step::Mean mean = c.load_mean(p.first, c.index);
    link_chunks<false>(p, c, p.summaries, [&](const Quad& summary) {
        const Quad entering{mean.value, mean.scale, mean.weight};
        if (summary.at[3] != 0) mean = Step::empty();
        Step::absorb(mean, summary.at[0], summary.at[1], summary.at[2]);
        return entering;
    });
    c.store_pair(p.last, c.index, mean.value, Step::log_weight(mean));
}

KERNEL(kWkv4Threads) sweep_forward(const Chunks p) {
    const Channel c(p);
    if (c.index >= p.batch * p.chunks) return;
    const Wkv4Chunk own(p, c);
    const Quad entering = p.summaries[c.flat];
    const Step::Mean mean{entering.at[0], entering.at[1], entering.at[2]};
    if (p.checkpoints) c.store_pair(p.checkpoints, c.index, mean.value, Step::log_weight(mean));
    own.advance(p, mean, [&](int t, const Step::Trace&, float y) { store<E>(p.y, own.chunk.row(t), y); });
}

// The gradient that leaves a chunk is affine in the one that enters it. The summary holds the constant term, and
// what a unit gradient of the mean turns into; one of the log-weight shrinks by the same factor as the mean's.
template <bool Summarize>
DEVICE void retreat_chunk(const Chunks& p) {
    const Channel c(p);
    if (c.index >= p.batch * p.chunks) return;
    const Wkv4Chunk own(p, c);
    Step::Trace traces[kChunk];
    own.advance(p, c.load_mean(p.checkpoints, c.index), [&](int t, const Step::Trace& trace, float) { traces[t] = trace; });

    Step::Gradient gradient{}, unit{1, 0};
    if constexpr (!Summarize) gradient = {p.summaries[c.flat].at[0], p.summaries[c.flat].at[1]};
    float d_decay = 0, du = 0;
    UNROLL for (int t = kChunk - 1; t >= 0; --t) {
        if (t >= own.chunk.count) continue;
        const Step::TokenGradient token = Step::retreat(gradient, traces[t], load<E>(p.y, own.chunk.row(t)));
        if constexpr (Summarize) {
            Step::retreat(unit, traces[t], 0);
        } else {
            store<E>(p.dk, own.chunk.row(t), token.k);
            store<E>(p.dv, own.chunk.row(t), token.v);
            d_decay += token.decay, du += token.u;
        }
        if (own.resets >> t & 1) gradient = unit = {};
    }
    if constexpr (Summarize) p.summaries[c.flat] = {gradient.mean, gradient.log_weight, unit.mean, unit.log_weight};
    else p.w_sums[c.flat] = d_decay * own.decay, p.u_sums[c.flat] = du;
}

KERNEL(kWkv4Threads) summarize_backward(const Chunks p) { retreat_chunk<true>(p); }
KERNEL(kWkv4Threads) sweep_backward(const Chunks p) { retreat_chunk<false>(p); }

// Replaces each summary by the gradient that enters its chunk.
KERNEL(kWkv4Threads) link_backward(const Links p) {
    const Channel c(p);
    if (c.index >= p.batch) return;
    Step::Gradient g{load<float>(p.first, c.at(2 * c.index)), load<float>(p.first, c.at(2 * c.index + 1))};
    link_chunks<true>(p, c, p.summaries, [&](const Quad& summary) {
        const Quad entering{g.mean, g.log_weight};
        const float kept = summary.at[2];
        g = {summary.at[0] + kept * g.mean, summary.at[1] + kept * g.log_weight + summary.at[3] * g.mean};
        return entering;
    });
    c.store_pair(p.last, c.index, g.mean, g.log_weight);
}
