// The gates and norms around the matrix products, on one head of one token. gating.py has the plain form of each.
// A backward pass works from the inputs alone, so that nothing in between has to be kept.
#pragma once

#include <cmath>

#include "simd.h"

#define EACH_VECTOR(v) for (int64_t v = 0; v < h.vectors; ++v)

template <class V>
INLINE typename V::Vec sigmoid(typename V::Vec x) {
    return 1 / (1 + V::exp(-x).value);
}

// Input 0 at mean 0 and variance 1, and the way back through that.
template <class Head>
struct Normed {
    using V = typename Head::V;
    using Vec = typename V::Vec;
    const Head& h;
    typename Head::Real mean, scale;
    Vec d_sum{}, d_along{};

    INLINE explicit Normed(const Head& head) : h(head), scale(1) {
        Vec sum{}, squares{};
        EACH_VECTOR(v) sum += h.in(0, v);
        mean = V::sum(sum) / h.size;
        EACH_VECTOR(v) squares += at(v) * at(v);
        scale = 1 / std::sqrt(V::sum(squares) / h.size + h.epsilon);
    }

    INLINE Vec at(int64_t v) const { return (h.in(0, v) - mean * h.inside(v)) * scale; }
    // Parameters 0 and 1 are the norm's weight and bias.
    INLINE Vec affine(int64_t v) const { return at(v) * h.parameter(0, v) + h.parameter(1, v); }

    INLINE void collect(int64_t v, Vec d_affine) {
        const Vec d_normed = d_affine * h.parameter(0, v);
        h.add_d_parameter(0, v, d_affine * at(v));
        h.add_d_parameter(1, v, d_affine);
        h.set_d_in(0, v, d_normed);
        d_sum += d_normed;
        d_along += d_normed * at(v);
    }

    INLINE void finish() const {
        const auto shift = V::sum(d_sum) / h.size, slope = V::sum(d_along) / h.size;
        EACH_VECTOR(v) h.set_d_in(0, v, (h.d_in(0, v) - shift - at(v) * slope) * scale);
    }
};

struct SigmoidGate {
    enum { kX, kGate };

    template <class Head>
    static INLINE void forward(const Head& h) {
        EACH_VECTOR(v) h.set_out(0, v, h.in(kX, v) * sigmoid<typename Head::V>(h.in(kGate, v)));
    }

    template <class Head>
    static INLINE void backward(const Head& h) {
        EACH_VECTOR(v) {
            const auto open = sigmoid<typename Head::V>(h.in(kGate, v)), d_x = h.d_out(0, v) * open;
            h.set_d_in(kX, v, d_x);
            h.set_d_in(kGate, v, d_x * h.in(kX, v) * (1 - open));
        }
    }
};

struct SiluGatedNorm {
    enum { kY, kGate };

    template <class Head>
    static INLINE void forward(const Head& h) {
        const Normed<Head> y(h);
        EACH_VECTOR(v) h.set_out(0, v, y.affine(v) * h.in(kGate, v) * sigmoid<typename Head::V>(h.in(kGate, v)));
    }

    template <class Head>
    static INLINE void backward(const Head& h) {
        Normed<Head> y(h);
        EACH_VECTOR(v) {
            const auto gate = h.in(kGate, v), open = sigmoid<typename Head::V>(gate), d = h.d_out(0, v) * open;
            h.set_d_in(kGate, v, d * y.affine(v) * (1 + gate * (1 - open)));
            y.collect(v, d * gate);
        }
        y.finish();
    }
};

struct GatedNormWithBonus {
    enum { kY, kGate, kR, kK, kV };
    enum { kBonusWeight = 2 };

    template <class Head>
    static INLINE auto bonus(const Head& h) {
        typename Head::V::Vec sum{};
        EACH_VECTOR(v) sum += h.in(kR, v) * h.in(kK, v) * h.parameter(kBonusWeight, v);
        return Head::V::sum(sum);
    }

    template <class Head>
    static INLINE void forward(const Head& h) {
        const Normed<Head> y(h);
        const auto share = bonus(h);
        EACH_VECTOR(v) h.set_out(0, v, (y.affine(v) + share * h.in(kV, v)) * h.in(kGate, v));
    }

    template <class Head>
    static INLINE void backward(const Head& h) {
        Normed<Head> y(h);
        const auto share = bonus(h);
        typename Head::V::Vec d_shares{};
        EACH_VECTOR(v) {
            const auto d = h.d_out(0, v) * h.in(kGate, v);
            h.set_d_in(kGate, v, h.d_out(0, v) * (y.affine(v) + share * h.in(kV, v)));
            h.set_d_in(kV, v, d * share);
            d_shares += d * h.in(kV, v);
            y.collect(v, d);
        }
        y.finish();
        const auto d_share = Head::V::sum(d_shares);
        EACH_VECTOR(v) {
            const auto d_product = d_share * h.parameter(kBonusWeight, v);
            h.set_d_in(kR, v, d_product * h.in(kK, v));
            h.set_d_in(kK, v, d_product * h.in(kR, v));
            h.add_d_parameter(kBonusWeight, v, d_share * h.in(kR, v) * h.in(kK, v));
        }
    }
};

struct EraseKeys {
    enum { kK, kLogit };
    enum { kBias, kEraseScale, kRateShare };
    enum { kNewK, kA, kB };

    template <class Head>
    static INLINE auto key(const Head& h, int64_t v) {
        return h.in(kK, v) * h.parameter(kEraseScale, v);
    }

    template <class Head>
    static INLINE auto rate(const Head& h, int64_t v) {
        return sigmoid<typename Head::V>(h.in(kLogit, v) + h.parameter(kBias, v));
    }

    template <class Head>
    static INLINE auto length(const Head& h) {
        typename Head::V::Vec squares{};
        EACH_VECTOR(v) squares += key(h, v) * key(h, v);
        return std::sqrt(Head::V::sum(squares));
    }

    template <class Head>
    static INLINE void forward(const Head& h) {
        const auto scale = 1 / std::max(length(h), h.epsilon);
        EACH_VECTOR(v) {
            const auto erased = rate(h, v), unit = key(h, v) * scale, k = h.in(kK, v);
            h.set_out(kNewK, v, k + k * (erased - 1) * h.parameter(kRateShare, v));
            h.set_out(kA, v, -unit);
            h.set_out(kB, v, unit * erased);
        }
    }

    template <class Head>
    static INLINE void backward(const Head& h) {
        const auto norm = length(h), scale = 1 / std::max(norm, h.epsilon);
        typename Head::V::Vec d_along{};
        EACH_VECTOR(v) {
            const auto erased = rate(h, v), unit = key(h, v) * scale, d_factor = h.d_out(kNewK, v) * h.in(kK, v);
            const auto d_rate = d_factor * h.parameter(kRateShare, v) + h.d_out(kB, v) * unit;
            h.set_d_in(kK, v, erased);  // Parked here for the second loop.
            h.set_d_in(kLogit, v, d_rate * erased * (1 - erased));
            h.add_d_parameter(kBias, v, d_rate * erased * (1 - erased));
            h.add_d_parameter(kRateShare, v, d_factor * (erased - 1));
            d_along += (h.d_out(kB, v) * erased - h.d_out(kA, v)) * unit;
        }
        const typename Head::Real slope = norm < h.epsilon ? 0 : Head::V::sum(d_along) * scale;
        EACH_VECTOR(v) {
            const auto erased = h.d_in(kK, v);
            const auto d_key = (h.d_out(kB, v) * erased - h.d_out(kA, v) - key(h, v) * slope) * scale;
            const auto factor = 1 + (erased - 1) * h.parameter(kRateShare, v);
            h.set_d_in(kK, v, d_key * h.parameter(kEraseScale, v) + h.d_out(kNewK, v) * factor);
            h.add_d_parameter(kEraseScale, v, d_key * h.in(kK, v));
        }
    }
};

struct SigmoidBlend {
    enum { kFrom, kTo, kLogit };

    template <class Head>
    static INLINE void forward(const Head& h) {
        EACH_VECTOR(v) {
            const auto share = sigmoid<typename Head::V>(h.in(kLogit, v) + h.parameter(0, v));
            h.set_out(0, v, h.in(kFrom, v) + (h.in(kTo, v) - h.in(kFrom, v)) * share);
        }
    }

    template <class Head>
    static INLINE void backward(const Head& h) {
        EACH_VECTOR(v) {
            const auto share = sigmoid<typename Head::V>(h.in(kLogit, v) + h.parameter(0, v)), d = h.d_out(0, v);
            const auto d_logit = d * (h.in(kTo, v) - h.in(kFrom, v)) * share * (1 - share);
            h.set_d_in(kFrom, v, d - d * share);
            h.set_d_in(kTo, v, d * share);
            h.set_d_in(kLogit, v, d_logit);
            h.add_d_parameter(0, v, d_logit);
        }
    }
};

// Output i blends by parameter i plus input kOffsets + i.
struct VaryingBlends {
    enum { kX, kTowards, kOffsets };

    template <class Head>
    static INLINE void forward(const Head& h) {
        for (int i = 0; i < h.parameters; ++i) {
            EACH_VECTOR(v) h.set_out(i, v, h.in(kX, v) + h.in(kTowards, v) * (h.parameter(i, v) + h.in(kOffsets + i, v)));
        }
    }

    template <class Head>
    static INLINE void backward(const Head& h) {
        EACH_VECTOR(v) {
            typename Head::V::Vec d_x{}, d_towards{};
            for (int i = 0; i < h.parameters; ++i) {
                const auto d = h.d_out(i, v), d_share = d * h.in(kTowards, v);
                d_x += d;
                d_towards += d * (h.parameter(i, v) + h.in(kOffsets + i, v));
                h.set_d_in(kOffsets + i, v, d_share);
                h.add_d_parameter(i, v, d_share);
            }
            h.set_d_in(kX, v, d_x);
            h.set_d_in(kTowards, v, d_towards);
        }
    }
};
