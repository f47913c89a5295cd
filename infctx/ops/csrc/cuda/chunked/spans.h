// Lets the spans of one row run side by side. A span takes the state S to S P + Q, and its gradient dS to dS P' + D.
// One kernel finds these matrices for all spans at once, and another links them to give each span its start.
#pragma once

#include "state.h"

// Both are [B, spans, H, 64, 64].
struct SummaryArguments {
    Inputs inputs;
    float* offsets;      // Q or D
    float* transitions;  // P, in the forward pass only
};

struct SummaryShared {
    Inbox inbox;
    Operands operands;
    Scratch scratch;
};

// Q is what becomes of a zero state, and P what becomes of the identity where V and the reset state are zero.
KERNEL(kThreads) wkv7_chunked_summarize_forward(const SummaryArguments arguments) {
    SHARED SummaryShared shared;
    Operands& x = shared.operands;
    Span span(arguments.inputs);
    span.fetch(shared.inbox, span.first, kReadsKV);
    Strip q{}, p;
    UNROLL for (int j = 0; j < kTiles; ++j)
        p.at[j] = make_tile([&](int e) { return j == warp_index() && row_of(e) == column_of(e) ? 1.0f : 0.0f; });
    finish_step();

    ROLLED for (int index = span.first; index < span.end; ++index) {
        const Chunk chunk = open_chunk<kReadsKV>(span, index, shared.inbox, x, shared.scratch);
        span.fetch(shared.inbox, index + 1, kReadsKV);
        relate_tokens<kReadsKV>(chunk.masks, x, shared.scratch);
        advance(q, span.reset_state(), feedback(split(q), span.reset_state(), chunk, x), chunk, x, shared.scratch);
        advance<false>(p, nullptr, feedback<false>(split(p), nullptr, chunk, x), chunk, x, shared.scratch);
        finish_step();
    }
    store_strip(arguments.offsets + block_index() * kMatrix, q);
    store_strip(arguments.transitions + block_index() * kMatrix, p);
}

// D is what becomes of a zero gradient.
KERNEL(kThreads) wkv7_chunked_summarize_backward(const SummaryArguments arguments) {
    constexpr int kReads = kReadsR | kReadsDy;
    SHARED SummaryShared shared;
    Operands& x = shared.operands;
    Span span(arguments.inputs);
    span.fetch(shared.inbox, span.end - 1, kReads);
    Strip d{};
    finish_step();

    ROLLED for (int index = span.end - 1; index >= span.first; --index) {
        const Chunk chunk = open_chunk<kReads>(span, index, shared.inbox, x, shared.scratch);
        span.fetch(shared.inbox, index - 1, kReads);
        decay(d, shared.scratch);
        relate_tokens<kReads>(chunk.masks, x, shared.scratch);
        retreat(d, feedback_gradient(split(d), chunk, x), chunk, x);
        finish_step();
    }
    store_strip(arguments.offsets + block_index() * kMatrix, d);
}

struct LinkArguments {
    const float* first;                  // [B, H, 64, 64]: the state, or the final state's gradient; null for zero
    const float *offsets, *transitions;  // these two and `starts` are [B, spans, H, 64, 64]
    float* starts;
    int64_t heads, spans, backward;
};

constexpr int kLinkRows = kTile / kTiles, kLinkColumns = kHead / kLanes;  // of one thread

// One link's matrices on their way from global memory.
struct Link {
    Vector<float, 4> transition[kMatrix / 4 / kThreads];
    float offset[kLinkRows][kLinkColumns];
};

// The links are in plain fp32. Values do not mix, so a block takes 16 of them; blocks are numbered as [B, H, 4].
KERNEL(kThreads) wkv7_chunked_link(const LinkArguments arguments) {
    SHARED float transition[kHead][kHead + 1];
    SHARED Vector<float, 4> rows[kTile][kHead / 4];
    const int spans = int(arguments.spans), top = kLinkRows * warp_index(), lane = lane_index();
    const uint32_t row_and_head = uint32_t(block_index() / kTiles), heads = uint32_t(arguments.heads);
    const int own = (int(block_index() % kTiles) * kTile + top) * kHead + lane;

    const auto for_own_elements = [](auto visit) {
        UNROLL for (int i = 0; i < kLinkRows; ++i) {
            UNROLL for (int j = 0; j < kLinkColumns; ++j) visit(i, j, i * kHead + j * kLanes);
        }
    };
    const auto matrix_at = [&](int step) {
        const int span = arguments.backward ? spans - 1 - step : step;
        return ((int64_t(row_and_head / heads) * spans + span) * heads + row_and_head % heads) * kMatrix;
    };
    Link link;
    const auto fetch = [&](int step) {
        const auto* fours = reinterpret_cast<const Vector<float, 4>*>(arguments.transitions + matrix_at(step));
        const float* offsets = arguments.offsets + matrix_at(step) + own;
        UNROLL for (int i = 0; i < kMatrix / 4 / kThreads; ++i)
            link.transition[i] = fours[i * kThreads + thread_index()];
        for_own_elements([&](int i, int j, int place) { link.offset[i][j] = offsets[place]; });
    };

    fetch(0);
    float x[kLinkRows][kLinkColumns];
    for_own_elements([&](int i, int j, int place) {
        x[i][j] = arguments.first ? arguments.first[int64_t(row_and_head) * kMatrix + own + place] : 0.0f;
    });
    ROLLED for (int step = 0;; ++step) {
        float* start = arguments.starts + matrix_at(step) + own;
        for_own_elements([&](int i, int j, int place) { start[place] = x[i][j]; });
        if (step == spans - 1) break;

        UNROLL for (int i = 0; i < kMatrix / kThreads; ++i) {
            const int place = 4 * (i / 4 * kThreads + thread_index()) + i % 4, from = place / kHead, to = place % kHead;
            (arguments.backward ? transition[to][from] : transition[from][to]) = link.transition[i / 4].at[i % 4];
        }
        for_own_elements([&](int i, int j, int) {
            rows[top + i][(j * kLanes + lane) / 4].at[lane % 4] = x[i][j];
            x[i][j] = link.offset[i][j];
        });
        block_barrier();
        if (step + 2 < spans) fetch(step + 1);
        UNROLL for (int four = 0; four < kHead / 4; ++four) {
            for_own_elements([&](int i, int j, int) {
                const Vector<float, 4> row = rows[top + i][four];
                UNROLL for (int e = 0; e < 4; ++e) x[i][j] += row.at[e] * transition[4 * four + e][j * kLanes + lane];
            });
        }
        block_barrier();
    }
}
