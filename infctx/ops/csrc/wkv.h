// The C interface of the WKV kernels for the CPU. native.py mirrors it, field for field.
#pragma once

#include <cstdint>

enum Status : int { kOk = 0, kBadArgument = 1, kOutOfMemory = 2 };
enum Element : int64_t { kFloat32 = 0, kFloat64 = 1, kBFloat16 = 2 };

// Dense arrays. A gradient has the shape and the type of its input. Version 4 has one head for each channel, and N = 1.
struct WkvTensors {
    void *r, *k, *v;    // [B, T, H, N]; no r in version 4
    void* w;            // [B, T, H, N], or [H, N] when the decay is constant
    void* u;            // [H, N]; not in version 7
    void *a, *b;        // [B, T, H, N]; version 7 only
    void* state;        // [B, H, value, key]; version 4: [B, 2, H]
    void* reset_state;  // [H, value, key], or null for zeros; not in version 4
};

struct WkvCall {
    int64_t version;  // 4, 6 or 7
    int64_t batch, length, heads, head_size;
    int64_t element;  // of r, k, v, a, b and y. All else is float32, or float64 if these are.
    int64_t constant_decay;
    int64_t threads;
    WkvTensors inputs;
    WkvTensors gradients;   // written by backward
    const uint8_t* resets;  // [B, T], or null

    // Forward writes the output and the final state here. Backward reads their gradients here.
    void *y, *final_state;

    // Forward writes these for backward, unless they are null.
    void* checkpoints;  // [B, ceil(T / CHECKPOINT_INTERVAL), one state]: the state that enters each chunk
    void* feedback;     // [B, T, H, N]: S a; version 7 only
};

extern "C" int wkv_forward(const WkvCall* call);
extern "C" int wkv_backward(const WkvCall* call);
// Writes only the final state, in versions 6 and 7; v may be null for zeros. If `y` is given, it is the output's
// gradient, and both states are gradients too, carried from the last token to the first.
extern "C" int wkv_carry(const WkvCall* call);

inline bool is_complete(const WkvTensors& tensors, int64_t version) {
    const bool extras = version == 7 ? tensors.a && tensors.b : tensors.u != nullptr;
    return extras && (tensors.r || version == 4) && tensors.k && tensors.v && tensors.w && tensors.state;
}

inline bool has_size(const WkvCall& call) {
    return call.batch > 0 && call.length > 0 && call.heads > 0 && call.head_size > 0 && call.threads > 0;
}

inline bool can_carry(const WkvCall& call) {
    const WkvTensors& in = call.inputs;
    const bool is_matrix = call.version == 6 || (call.version == 7 && in.a && in.b);
    return is_matrix && has_size(call) && in.r && in.k && in.w && in.state && call.final_state;
}

inline bool can_go_forward(const WkvCall& call) {
    return (call.version == 4 || call.version == 6 || call.version == 7) && has_size(call) &&
           is_complete(call.inputs, call.version) && call.y && call.final_state;
}

inline bool can_go_backward(const WkvCall& call) {
    const bool recorded = call.checkpoints && (call.version != 7 || call.feedback);
    if (call.inputs.reset_state && !call.gradients.reset_state) return false;
    return can_go_forward(call) && recorded && is_complete(call.gradients, call.version);
}
