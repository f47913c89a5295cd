// A thread's neighboring channels: float in registers, and moved to and from memory 16 bytes at a time.
#pragma once

#include "elements.h"

template <int Lanes>
struct Vector {
    float at[Lanes];

    template <class Function>
    static DEVICE Vector of(const Function& lane) {
        Vector x;
        UNROLL for (int i = 0; i < Lanes; ++i) x.at[i] = lane(i);
        return x;
    }
    DEVICE Vector operator-() const {
        return of([&](int i) { return -at[i]; });
    }

#define OPERATOR(op)                                                      \
    friend DEVICE Vector operator op(const Vector& x, const Vector& y) {  \
        return of([&](int i) { return x.at[i] op y.at[i]; });             \
    }                                                                     \
    friend DEVICE Vector operator op(const Vector& x, float y) {          \
        return of([&](int i) { return x.at[i] op y; });                   \
    }                                                                     \
    friend DEVICE Vector operator op(float x, const Vector& y) {          \
        return of([&](int i) { return x op y.at[i]; });                   \
    }
    OPERATOR(+) OPERATOR(-) OPERATOR(*) OPERATOR(/)
#undef OPERATOR
};

struct alignas(16) Packet {
    uint32_t word[4];
};

// With `Constant`, the kernel never writes this memory. The compiler may then issue the load ahead of any store, so
// that a row's loads overlap, and merge it with a repeat.
template <bool Constant>
DEVICE Packet load_packet(const void* address) {
#ifdef __CUDACC__
    if constexpr (Constant) {
        Packet x;
        asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
            : "l"(__cvta_generic_to_global(address)));
        return x;
    }
#endif
    return *static_cast<const Packet*>(address);
}

DEVICE void store_packet(void* address, const Packet& x) {
#ifdef __CUDACC__
    // Written out, since within a loop the compiler splits the assignment below into four stores.
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(address)), "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
                 : "memory");
#else
    *static_cast<Packet*>(address) = x;
#endif
}

// Asks for a line to be brought into the L2 cache, which takes no register.
DEVICE void prefetch(const void* address) {
#ifdef __CUDACC__
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
#else
    (void)*static_cast<const volatile char*>(address);  // So that the sanitizers check the address.
#endif
}

template <class E>
DEVICE uint32_t narrow_pair(float first, float second, E) {
    E low, high;
    narrow(first, low), narrow(second, high);
    return low.bits | uint32_t(high.bits) << 16;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
DEVICE uint32_t narrow_pair(float first, float second, BFloat16) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));  // The high half comes first.
    return pair;
}
#endif

// `index` counts elements. Eight lanes need it to be a multiple of eight; one lane takes any.
template <class E, int Lanes, bool Constant>
DEVICE Vector<Lanes> load_vector(const void* array, int64_t index) {
    const E* from = static_cast<const E*>(array) + index;
    if constexpr (Lanes == 1) {
        return {widen(*from)};
    } else if constexpr (sizeof(E) == 4) {
        const Packet halves[] = {load_packet<Constant>(from), load_packet<Constant>(from + 4)};
        return Vector<Lanes>::of([&](int i) { return bits_float(halves[i / 4].word[i % 4]); });
    } else {
        const Packet x = load_packet<Constant>(from);
        return Vector<Lanes>::of([&](int i) { return widen(E{uint16_t(x.word[i / 2] >> i % 2 * 16)}); });
    }
}

template <class E, int Lanes>
DEVICE void store_vector(void* array, int64_t index, const Vector<Lanes>& x) {
    E* to = static_cast<E*>(array) + index;
    if constexpr (Lanes == 1) {
        narrow(x.at[0], *to);
    } else {
        UNROLL for (int part = 0; part < int(sizeof(E)) / 2; ++part) {
            Packet packet;
            UNROLL for (int i = 0; i < 4; ++i) {
                if constexpr (sizeof(E) == 4) packet.word[i] = float_bits(x.at[4 * part + i]);
                else packet.word[i] = narrow_pair(x.at[2 * i], x.at[2 * i + 1], E{});
            }
            store_packet(reinterpret_cast<Packet*>(to) + part, packet);
        }
    }
}
