// The types that sequences are stored in. All arithmetic is in float.
#pragma once

#include "portable.h"

struct BFloat16 {
    uint16_t bits;
};
struct Float16 {
    uint16_t bits;
};

DEVICE float widen(float x) { return x; }
DEVICE float widen(BFloat16 x) { return bits_float(uint32_t(x.bits) << 16); }
DEVICE float widen(Float16 x) { return half_to_float(x.bits); }

// These round to the nearest, and ties to even.
DEVICE void narrow(float x, float& to) {
    to = x;
}
DEVICE void narrow(float x, Float16& to) { to.bits = float_to_half(x); }
DEVICE void narrow(float x, BFloat16& to) {
    const uint32_t bits = float_bits(x);
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class E>
DEVICE float load(const void* array, int64_t index) {
    return widen(static_cast<const E*>(array)[index]);
}

template <class E>
DEVICE void store(void* array, int64_t index, float x) {
    narrow(x, static_cast<E*>(array)[index]);
}

// Four neighbors, which move in one instruction.
template <class E>
struct alignas(4 * sizeof(E)) Four {
    E at[4];
};
using Quad = Four<float>;

template <class E>
DEVICE Quad load_quad(const void* array, int64_t quad_index) {
    const Four<E> stored = static_cast<const Four<E>*>(array)[quad_index];
    return {widen(stored.at[0]), widen(stored.at[1]), widen(stored.at[2]), widen(stored.at[3])};
}
