// Softmax, cross-entropy and L2Wrap on one row of logits. ops/fused/formulas.py has the PyTorch form.
#pragma once

#include "call.h"

// Forward also replaces the logits by their gradient, if it has an output, so there is no backward.
struct SoftmaxLoss : Formula {
    static constexpr bool kLongRows = true;

    enum { kTargets, kWeights, kLosses, kL2WrapWeights };
    enum { kThreshold, kL2Wrap };

    template <class T>
    static DEVICE void forward(T& t) {
        using Real = typename T::Real;
        // Read before the reductions, after which other threads overwrite them.
        const int64_t target = t.template per_row<int64_t>(kTargets)[t.row];
        const Real target_logit = target >= 0 && target < t.size ? t.element(0, target) : T::log(-1);
        Real weight = t.template per_row<Real>(kWeights)[t.row];
        const Real* l2wrap_weights = t.template per_row<Real>(kL2WrapWeights);  // may be null
        Real l2wrap_weight = l2wrap_weights ? l2wrap_weights[t.row] : weight < 0 ? -weight : weight;

        // This ignores a NaN, which then shows in the total.
        const auto largest = t.largest([&](int v) { return t.in(0, v); });
        const auto power = [&](int v) { return T::exp(t.in(0, v) - largest.value); };
        const Real total = t.sum([&](int v) { return t.keep(v, power(v)); });
        const Real loss = T::log(total) + (largest.value - target_logit);
        if (t.constant(kThreshold) > 0 && !(loss > t.constant(kThreshold))) weight = l2wrap_weight = 0;
        t.set_per_row(kLosses, t.row, loss);
        t.set_per_row(kWeights, t.row, weight);
        if (!t.call.outputs[0]) return;

        const Real scale = weight / total, penalty = t.constant(kL2Wrap) * largest.value * l2wrap_weight;
        EACH_VECTOR(v) {
            const auto gradient = t.add_at(v, t.recall(v, power) * scale, target, -weight);
            t.set_out(0, v, t.add_at(v, gradient, largest.at, penalty));
        }
    }

    template <class T>
    static DEVICE void backward(T&) {}
};
