// How a block finds its span of one head, and moves a chunk of it between global and shared memory.
#pragma once

#include "tiles.h"

constexpr int kHead = 64, kChunk = kTile, kTiles = kHead / kTile, kThreads = kTiles * kLanes, kMatrix = kHead * kHead;

// The first fields of a kernel's arguments. Sequences are [B, T, H, 64], and those that it does not read are null.
struct Inputs {
    const uint16_t* r;
    const float* w;
    const uint16_t *k, *v, *a, *b, *d_y;
    const uint8_t* resets;     // [B, T], or null
    const float* reset_state;  // [H, 64, 64], with RESET_STATE
    int64_t length, heads, spans, chunks_per_span;
};

// The sequences that a step reads besides w, a and b.
enum Reads { kReadsR = 1, kReadsKV = 2, kReadsDy = 4 };

// A chunk of one sequence as [token, channel]. The padding lets both a token's row and a tile span all banks.
struct Sheet {
    Halves<kChunk + 1> tiles[kTiles];
    DEVICE Piece& piece(int token, int index) { return tiles[index >> 1].at[index & 1][token]; }
};

struct alignas(16) FloatSheet {
    static constexpr int kStride = kHead + 4;
    float at[kChunk * kStride];
    DEVICE Piece& piece(int token, int index) { return *reinterpret_cast<Piece*>(at + token * kStride + 4 * index); }
    DEVICE float* own_tile() { return at + kTile * warp_index(); }
};

// The buffer that the next chunk is loaded into while the block works on this one.
struct Inbox {
    Sheet r, k, v, a, b, d_y;
    FloatSheet w;
};

// This warp's 16 channels of a sheet, as [channel, token].
DEVICE Packed take(const Sheet& sheet) { return left_transposed(sheet.tiles[warp_index()]); }
DEVICE void put(Sheet& sheet, const Packed& x) { store(sheet.tiles[warp_index()], transpose(x)); }

// The chunks [first, end) of one head. Blocks are numbered as [B, spans, H].
struct Span {
    const Inputs& inputs;
    int row, index, head, first, end;
    uint32_t fetched_reset = 0;  // of the token that has this lane's number, in the chunk that was fetched last

    DEVICE explicit Span(const Inputs& all) : inputs(all) {
        const uint32_t block = uint32_t(block_index()), heads = uint32_t(all.heads), spans = uint32_t(all.spans);
        head = block % heads, index = block / heads % spans, row = block / heads / spans;
        first = index * int(all.chunks_per_span);
        end = is_last() ? chunks() : first + int(all.chunks_per_span);
    }

    DEVICE bool is_last() const { return index == inputs.spans - 1; }
    DEVICE int chunks() const { return int((inputs.length + kChunk - 1) / kChunk); }
    DEVICE int64_t row_and_head() const { return row * inputs.heads + head; }
    DEVICE int64_t first_token(int chunk) const { return row * inputs.length + int64_t(chunk) * kChunk; }
    DEVICE const float* reset_state() const {
        return RESET_STATE ? inputs.reset_state + int64_t(head) * kMatrix : nullptr;
    }

    DEVICE int tokens(int chunk) const {
        return chunk + 1 < chunks() ? kChunk : int((inputs.length - 1) & (kChunk - 1)) + 1;
    }

    // Calls move(piece of the sheet, its place in the sequence, whether that token exists) for this thread's part.
    template <class S, class E, class Move>
    DEVICE void for_own_pieces(S& sheet, E* sequence, int chunk, Move move) const {
        constexpr int kElements = sizeof(Piece) / sizeof(E), kPieces = kHead / kElements;
        const uint32_t piece = thread_index() % kPieces, token_stride = uint32_t(inputs.heads) * kHead;
        const int64_t start = first_token(chunk) * token_stride + head * kHead;
        UNROLL for (int top = 0; top < kChunk; top += kThreads / kPieces) {
            const int token = top + thread_index() / kPieces;
            const bool exists = token < tokens(chunk);
            const uint32_t own = exists ? token * token_stride + piece * kElements : 0;
            move(sheet.piece(token, piece), sequence + (start + own), exists);
        }
    }

    // Starts to fill the inbox, with zeros past the end of the sequence. A chunk outside the span is skipped.
    DEVICE void fetch(Inbox& inbox, int chunk, int reads) {
        if (chunk < first || chunk >= end) return;
        const auto copy = [](Piece& piece, const void* place, bool exists) { start_copy(&piece, place, exists); };
        for_own_pieces(inbox.w, inputs.w, chunk, copy);
        for_own_pieces(inbox.a, inputs.a, chunk, copy);
        for_own_pieces(inbox.b, inputs.b, chunk, copy);
        if (reads & kReadsKV) for_own_pieces(inbox.k, inputs.k, chunk, copy);
        if (reads & kReadsKV) for_own_pieces(inbox.v, inputs.v, chunk, copy);
        if (reads & kReadsR) for_own_pieces(inbox.r, inputs.r, chunk, copy);
        if (reads & kReadsDy) for_own_pieces(inbox.d_y, inputs.d_y, chunk, copy);
        const int token = lane_index();
        fetched_reset = inputs.resets && token < tokens(chunk) ? inputs.resets[first_token(chunk) + token] : 0;
    }

    template <class S, class E>
    DEVICE void write(E* sequence, int chunk, S& sheet) const {
        for_own_pieces(sheet, sequence, chunk, [](const Piece& piece, E* place, bool exists) {
            if (exists) *reinterpret_cast<Piece*>(place) = piece;
        });
    }
};

// After this the inbox is full, the step's outputs can be read, and its operands can be overwritten.
DEVICE void finish_step() {
    wait_for_copies();
    block_barrier();
}
