// The C interface of the WKV kernels. abi.py mirrors it, field for field.
#pragma once

#include <cstdint>

enum Status : int { kOk = 0, kBadArgument = 1, kOutOfMemory = 2 };

// Dense arrays of one float type. A gradient has the shape of its input.
struct WkvTensors {
    void *r, *k, *v;  // [B, T, H, N]
    void* w;          // [B, T, H, N], or [H, N] when the decay is constant
    void* u;          // [H, N]; version 6 only
    void *a, *b;      // [B, T, H, N]; version 7 only
    void* state;      // [B, H, value, key]
};

struct WkvCall {
    int64_t version;  // 6 or 7
    int64_t batch, length, heads, head_size;
    int64_t element_size;  // 4 or 8
    int64_t constant_decay;
    int64_t threads;
    WkvTensors inputs;
    WkvTensors gradients;   // written by backward
    const uint8_t* resets;  // [B, T], or null

    // Forward writes the output and the final state here. Backward reads their gradients here.
    void *y, *final_state;

    // Forward writes these for backward, unless they are null.
    void* checkpoints;  // [B, ceil(T / CHECKPOINT_INTERVAL), H, value, key]: the state that enters each chunk
    void* feedback;     // [B, T, H, N]: S a; version 7 only
};

extern "C" int wkv_forward(const WkvCall* call);
extern "C" int wkv_backward(const WkvCall* call);
