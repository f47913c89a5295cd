// The forward pass of one span: Y = h R S' + Lrb U + Lrk V.
#pragma once

#include "state.h"

struct ForwardArguments {
    Inputs inputs;
    const float* starts;  // [B, spans, H, 64, 64]: the state before each span
    uint16_t* y;
    float* final_state;
    Record* records;  // [B, H, pairs of chunks], or null
};

struct ForwardShared {
    Inbox inbox;
    Operands operands;
    Scratch scratch;
    Sheet y;
};

KERNEL(kThreads) wkv7_chunked_forward(const ForwardArguments arguments) {
    constexpr int kReads = kReadsR | kReadsKV;
    SHARED ForwardShared shared;
    Operands& x = shared.operands;
    Span span(arguments.inputs);
    span.fetch(shared.inbox, span.first, kReads);
    Strip state = load_strip(arguments.starts + block_index() * kMatrix);
    finish_step();

    ROLLED for (int index = span.first; index < span.end; ++index) {
        const Chunk chunk = open_chunk<kReads>(span, index, shared.inbox, x, shared.scratch);
        span.fetch(shared.inbox, index + 1, kReads);
        if (arguments.records && index % 2 == 0) store_record(arguments.records[record_index(span, index)], state);
        relate_tokens<kReads>(chunk.masks, x, shared.scratch);

        const SplitStrip incoming = split(state);
        const Split u = feedback(incoming, span.reset_state(), chunk, x);
        Tile y = read_state(incoming, span.reset_state(), x.r, chunk.masks);
        multiply(y, chunk.v, right(x.rk));
        multiply(y, u, right(x.rb));
        put(shared.y, pack(y));
        advance(state, span.reset_state(), u, chunk, x, shared.scratch);
        finish_step();
        span.write(arguments.y, index, shared.y);
    }
    if (span.is_last()) store_strip(arguments.final_state + span.row_and_head() * kMatrix, state);
}
