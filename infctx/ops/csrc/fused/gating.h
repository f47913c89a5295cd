// The gates and head norms between the matmuls, on one head of one token. ops/fused/formulas.py has their PyTorch forms.
// Backward works from the inputs alone, so that nothing in between has to be kept.
#pragma once

#include "call.h"

template <class T>
DEVICE typename T::Vec sigmoid(const T&, typename T::Vec x) {
    return 1 / (1 + T::exp(-x));
}

struct SquaredRelu : Formula {
    template <class T>
    static DEVICE void forward(T& t) {
        EACH_VECTOR(v) {
            const auto positive = T::at_least(t.in(0, v), 0);
            t.set_out(0, v, positive * positive);
        }
    }

    // Backward gets forward's output, which the next matmul keeps anyway.
    template <class T>
    static DEVICE void backward(T& t) {
        EACH_VECTOR(v) t.set_d_in(0, v, 2 * T::sqrt(t.in(0, v)) * t.d_out(0, v));
    }
};

struct AddBias : Formula {
    template <class T>
    static DEVICE void forward(T& t) {
        EACH_VECTOR(v) t.set_out(0, v, t.in(0, v) + t.parameter(0, v));
    }

    template <class T>
    static DEVICE void backward(T& t) {
        EACH_VECTOR(v) {
            const auto d = t.d_out(0, v);
            t.set_d_in(0, v, d);
            t.add_d_parameter(0, v, d);
        }
    }
};

struct SigmoidGate : Formula {
    enum { kX, kGate };

    template <class T>
    static DEVICE void forward(T& t) {
        EACH_VECTOR(v) t.set_out(0, v, t.in(kX, v) * sigmoid(t, t.in(kGate, v)));
    }

    template <class T>
    static DEVICE void backward(T& t) {
        EACH_VECTOR(v) {
            const auto open = sigmoid(t, t.in(kGate, v)), d_x = t.d_out(0, v) * open;
            t.set_d_in(kGate, v, d_x * t.in(kX, v) * (1 - open));
            t.set_d_in(kX, v, d_x);
        }
    }
};

// Output i mixes by parameter i plus input kOffsets + i.
struct VaryingMixes : Formula {
    enum { kX, kDifference, kOffsets };

    template <class T>
    static DEVICE void forward(T& t) {
        EACH_VECTOR(v) {
            const auto x = t.in(kX, v), difference = t.in(kDifference, v);
            EACH_UP_TO(i, t.parameters) t.set_out(i, v, x + difference * (t.parameter(i, v) + t.in(kOffsets + i, v)));
        }
    }

    template <class T>
    static DEVICE void backward(T& t) {
        EACH_VECTOR(v) {
            const auto difference = t.in(kDifference, v);
            typename T::Vec d_x{}, d_difference{};
            EACH_UP_TO(i, t.parameters) {
                const auto d = t.d_out(i, v);
                d_x = d_x + d;
                d_difference = d_difference + d * (t.parameter(i, v) + t.in(kOffsets + i, v));
                t.set_d_in(kOffsets + i, v, d * difference);
                t.add_d_parameter(i, v, d * difference);
            }
            t.set_d_in(kX, v, d_x);
            t.set_d_in(kDifference, v, d_difference);
        }
    }
};

// Group normalization with one group for each head, then the gate.
struct GatedHeadNorm : Formula {
    enum { kY, kGate, kBonus };
    enum { kWeight, kBias };
    enum { kUngated, kSilu, kWithBonus };  // option 0

    // Fills `unit` with y at mean 0 and variance 1, and returns 1 / standard deviation.
    template <class T, class Values>
    static DEVICE auto normalize(T& t, Values& unit) {
        EACH_VECTOR(v) unit[v] = t.in(kY, v);
        const auto mean = mean_of(t, [&](int v) { return unit[v]; });
        EACH_VECTOR(v) unit[v] = unit[v] - mean;
        const auto scale = 1 / T::sqrt(mean_of(t, [&](int v) { return unit[v] * unit[v]; }) + t.constant(0));
        EACH_VECTOR(v) unit[v] = unit[v] * scale;
        return scale;
    }

    template <class T>
    static DEVICE void forward(T& t) {
        auto unit = t.values(0);
        normalize(t, unit);
        EACH_VECTOR(v) {
            auto y = unit[v] * t.parameter(kWeight, v) + t.parameter(kBias, v);
            if (t.option(0) == kWithBonus) y = (y + t.in(kBonus, v)) * t.in(kGate, v);
            if (t.option(0) == kSilu) y = y * t.in(kGate, v) * sigmoid(t, t.in(kGate, v));
            t.set_out(0, v, y);
        }
    }

    template <class T>
    static DEVICE void backward(T& t) {
        auto unit = t.values(0), d_unit = t.values(1);
        const auto scale = normalize(t, unit);
        EACH_VECTOR(v) {
            const auto weight = t.parameter(kWeight, v), normed = unit[v] * weight + t.parameter(kBias, v);
            auto d = t.d_out(0, v);
            if (t.option(0) == kWithBonus) {
                t.set_d_in(kGate, v, d * (normed + t.in(kBonus, v)));
                d = d * t.in(kGate, v);
                t.set_d_in(kBonus, v, d);
            }
            if (t.option(0) == kSilu) {
                const auto gate = t.in(kGate, v), open = sigmoid(t, gate);
                t.set_d_in(kGate, v, d * open * normed * (1 + gate * (1 - open)));
                d = d * open * gate;
            }
            t.add_d_parameter(kWeight, v, d * unit[v]);
            t.add_d_parameter(kBias, v, d);
            d_unit[v] = d * weight;
        }
        const auto shift = mean_of(t, [&](int v) { return d_unit[v]; });
        const auto slope = mean_of(t, [&](int v) { return d_unit[v] * unit[v]; });
        EACH_VECTOR(v) t.set_d_in(kY, v, (d_unit[v] - shift - unit[v] * slope) * scale);
    }
};

// Everything that RWKV-7 does between its projections and WKV. Option 0 is whether layer 0's value is mixed in.
struct KeysAndGates : Formula {
    enum { kR, kK, kV, kDecayLogit, kRateLogit, kValueLogit, kFirstValue };
    enum { kDecayBias, kRateBias, kEraseScale, kRateShare, kBonusWeight, kValueBias };
    // Forward hands r and layer 0's value on unchanged, so that backward can add to their gradients in this pass.
    enum { kW, kNewK, kNewV, kA, kB, kBonus, kSameR, kSameFirstValue };

    template <class T>
    struct Head {
        typename T::Values rate, unit, k;
        typename T::Real length, scale, bonus;

        DEVICE explicit Head(T& t) : rate(t.values(0)), unit(t.values(1)), k(t.values(2)) {
            EACH_VECTOR(v) {
                const auto key = t.in(kK, v);
                rate[v] = sigmoid(t, t.in(kRateLogit, v) + t.parameter(kRateBias, v));
                unit[v] = key * t.parameter(kEraseScale, v);
                k[v] = key + key * (rate[v] - 1) * t.parameter(kRateShare, v);
            }
            length = T::sqrt(t.sum([&](int v) { return unit[v] * unit[v]; }));
            scale = 1 / (length < t.constant(0) ? t.constant(0) : length);
            EACH_VECTOR(v) unit[v] = unit[v] * scale;
            bonus = t.sum([&](int v) { return t.in(kR, v) * k[v] * t.parameter(kBonusWeight, v); });
        }
    };

    template <class T>
    static DEVICE auto first_share(T& t, int v) {
        return sigmoid(t, t.in(kValueLogit, v) + t.parameter(kValueBias, v));
    }

    template <class T>
    static DEVICE void forward(T& t) {
        Head<T> head(t);
        EACH_VECTOR(v) {
            auto value = t.in(kV, v);
            if (t.option(0)) value = value + (t.in(kFirstValue, v) - value) * first_share(t, v);
            t.set_out(kW, v, t.in(kDecayLogit, v) + t.parameter(kDecayBias, v));
            t.set_out(kNewK, v, head.k[v]);
            t.set_out(kNewV, v, value);
            t.set_out(kA, v, -head.unit[v]);
            t.set_out(kB, v, head.unit[v] * head.rate[v]);
            t.set_out(kBonus, v, value * head.bonus);
        }
    }

    template <class T>
    static DEVICE void backward(T& t) {
        Head<T> head(t);
        auto value = t.values(3), d_unit = t.values(4);
        EACH_VECTOR(v) {
            value[v] = t.in(kV, v);
            auto d_value = t.d_out(kNewV, v) + t.d_out(kBonus, v) * head.bonus;
            if (t.option(0)) {
                const auto share = first_share(t, v), step = (t.in(kFirstValue, v) - value[v]) * share;
                const auto d_logit = d_value * step * (1 - share);
                t.set_d_in(kFirstValue, v, d_value * share + t.d_out(kSameFirstValue, v));
                t.set_d_in(kValueLogit, v, d_logit);
                t.add_d_parameter(kValueBias, v, d_logit);
                value[v] = value[v] + step;
                d_value = d_value * (1 - share);
            }
            t.set_d_in(kV, v, d_value);
            t.set_d_in(kDecayLogit, v, t.d_out(kW, v));
            t.add_d_parameter(kDecayBias, v, t.d_out(kW, v));
            d_unit[v] = t.d_out(kB, v) * head.rate[v] - t.d_out(kA, v);
        }
        const auto d_bonus = t.sum([&](int v) { return t.d_out(kBonus, v) * value[v]; });
        const auto along = t.sum([&](int v) { return d_unit[v] * head.unit[v]; });
        // A key too short to normalize was divided by a constant.
        const auto slope = head.length < t.constant(0) ? 0 : along;
        EACH_VECTOR(v) {
            const auto r = t.in(kR, v), key = t.in(kK, v), rate = head.rate[v], share = t.parameter(kRateShare, v);
            const auto d_rk = t.parameter(kBonusWeight, v) * d_bonus, d_k = t.d_out(kNewK, v) + d_rk * r;
            const auto d_scaled = (d_unit[v] - head.unit[v] * slope) * head.scale;
            const auto d_logit = (d_k * key * share + t.d_out(kB, v) * head.unit[v]) * rate * (1 - rate);
            t.set_d_in(kR, v, t.d_out(kSameR, v) + d_rk * head.k[v]);
            t.set_d_in(kK, v, d_scaled * t.parameter(kEraseScale, v) + d_k * (1 + (rate - 1) * share));
            t.set_d_in(kRateLogit, v, d_logit);
            t.add_d_parameter(kRateBias, v, d_logit);
            t.add_d_parameter(kEraseScale, v, d_scaled * key);
            t.add_d_parameter(kRateShare, v, d_k * key * (rate - 1));
            t.add_d_parameter(kBonusWeight, v, r * head.k[v] * d_bonus);
        }
    }
};
