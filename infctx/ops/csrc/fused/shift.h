// The residual add, LayerNorm, the token shift and all its mixes. ops/fused/formulas.py has the PyTorch form.
//
// A tile walks its rows in order and carries what the next one needs, so it reads only one row beyond each of its ends.
#pragma once

#include "call.h"

struct NormAndShift : Formula {
    static constexpr bool kWalksRows = true;

    enum { kX, kDelta, kLast };  // Backward gets their sum as kX, and no kDelta.
    enum { kWeight, kBias, kMixes };
    // With kGivesDifference, the mixed outputs are followed by the normalized token and the previous one minus it.
    enum { kSum, kNextLast, kMixed };
    enum { kWeighsOwnToken, kGivesDifference };  // options
    enum { kResets, kStatistics };               // per row: a flag; the mean and 1 / standard deviation

    template <class T>
    static DEVICE bool starts_sample(T& t, int64_t row) {
        const uint8_t* resets = t.template per_row<uint8_t>(kResets);
        return resets && resets[row];
    }

    // The weight of the previous token in mix i.
    template <class T>
    static DEVICE auto share(T& t, int i, int v) {
        const auto mix = t.parameter(kMixes + i, v);
        return t.option(kWeighsOwnToken) ? 1 - mix : mix;
    }

    template <class T>
    static DEVICE auto affine(T& t, typename T::Vec unit, int v) {
        return unit * t.parameter(kWeight, v) + t.parameter(kBias, v);
    }

    template <class T>
    static DEVICE void forward(T& t) {
        using Vec = typename T::Vec;
        const int mixes = t.parameters - kMixes;
        const bool is_first = t.first == t.sample * t.call.length;
        auto previous = t.values(0), normed = t.values(1);
        EACH_VECTOR(v) previous[v] = is_first ? t.in(kLast, v, t.sample) : Vec{};
        ROLLED for (t.move_to(is_first ? t.first : t.first - 1); t.row < t.end; t.move_to(t.row + 1)) {
            const bool is_own = t.row >= t.first;
            if (t.row + 1 < t.end) {
                t.prefetch_in(kX, t.row + 1);
                if (t.call.inputs[kDelta]) t.prefetch_in(kDelta, t.row + 1);
            }
            EACH_VECTOR(v) {
                normed[v] = t.in(kX, v);
                if (t.call.inputs[kDelta]) normed[v] = normed[v] + t.in(kDelta, v);
                if (is_own) t.set_out(kSum, v, normed[v]);
            }
            const auto mean = mean_of(t, [&](int v) { return normed[v]; });
            const auto variance = mean_of(t, [&](int v) { return (normed[v] - mean) * (normed[v] - mean); });
            const auto scale = 1 / T::sqrt(variance + t.constant(0));
            EACH_VECTOR(v) normed[v] = affine(t, (normed[v] - mean) * scale, v);
            if (is_own) {
                t.set_per_row(kStatistics, 2 * t.row, mean);
                t.set_per_row(kStatistics, 2 * t.row + 1, scale);
                const bool starts = starts_sample(t, t.row);
                auto& difference = previous;
                EACH_VECTOR(v) difference[v] = (starts ? Vec{} : previous[v]) - normed[v];
                EACH_UP_TO(i, mixes) EACH_VECTOR(v) t.set_out(kMixed + i, v, normed[v] + difference[v] * share(t, i, v));
                if (t.option(kGivesDifference)) {
                    EACH_VECTOR(v) t.set_out(kMixed + mixes, v, normed[v]);
                    EACH_VECTOR(v) t.set_out(kMixed + mixes + 1, v, difference[v]);
                }
            }
            EACH_VECTOR(v) previous[v] = normed[v];
        }
        if (t.end == (t.sample + 1) * t.call.length) EACH_VECTOR(v) t.set_out(kNextLast, v, previous[v], t.sample);
    }

    template <class T>
    static DEVICE void backward(T& t) {
        using Vec = typename T::Vec;
        const int mixes = t.parameters - kMixes;
        const int64_t sample_start = t.sample * t.call.length;
        const auto* statistics = t.template per_row<typename T::Real>(kStatistics);
        const auto unit_at = [&](int64_t row, int v) {
            return (t.in(kX, v, row) - statistics[2 * row]) * statistics[2 * row + 1];
        };
        // Between rows, d_difference carries the later row's gradient to the earlier one.
        auto d_difference = t.values(0), d_normed = t.values(1), unit = t.values(2), earlier = t.values(3);
        auto difference = t.values(4);
        EACH_VECTOR(v) {
            unit[v] = unit_at(t.end - 1, v);
            d_difference[v] = Vec{};
            if (t.end == sample_start + t.call.length) {
                d_difference[v] = t.d_out(kNextLast, v, t.sample);
            } else if (!starts_sample(t, t.end)) {
                if (t.option(kGivesDifference)) d_difference[v] = t.d_out(kMixed + mixes + 1, v, t.end);
                EACH_UP_TO(i, mixes) d_difference[v] = d_difference[v] + t.d_out(kMixed + i, v, t.end) * share(t, i, v);
            }
        }
        ROLLED for (t.move_to(t.end - 1); t.row >= t.first; t.move_to(t.row - 1)) {
            const bool starts = starts_sample(t, t.row), is_first = t.row == sample_start;
            if (t.row > t.first) {
                if (t.row - 1 > sample_start) t.prefetch_in(kX, t.row - 2);
                t.prefetch_d_out(kSum, t.row - 1);
                EACH_UP_TO(i, mixes + 2 * t.option(kGivesDifference)) t.prefetch_d_out(kMixed + i, t.row - 1);
            }
            EACH_VECTOR(v) {
                earlier[v] = is_first ? t.in(kLast, v, t.sample) : unit_at(t.row - 1, v);
                const Vec previous = is_first ? earlier[v] : affine(t, earlier[v], v);
                difference[v] = (starts ? Vec{} : previous) - affine(t, unit[v], v);
                d_normed[v] = d_difference[v];
                d_difference[v] = Vec{};
                if (t.option(kGivesDifference)) {
                    d_normed[v] = d_normed[v] + t.d_out(kMixed + mixes, v);
                    d_difference[v] = t.d_out(kMixed + mixes + 1, v);
                }
            }
            EACH_UP_TO(i, mixes) EACH_VECTOR(v) {
                if (!t.has_d_out(kMixed + i)) continue;
                const Vec d = t.d_out(kMixed + i, v);
                d_normed[v] = d_normed[v] + d;
                d_difference[v] = d_difference[v] + d * share(t, i, v);
                t.add_d_parameter(kMixes + i, v, (t.option(kWeighsOwnToken) ? -d : d) * difference[v]);
            }
            auto& d_unit = d_normed;
            EACH_VECTOR(v) {
                const Vec d = d_normed[v] - d_difference[v];
                if (starts) d_difference[v] = Vec{};
                t.add_d_parameter(kWeight, v, d * unit[v]);
                t.add_d_parameter(kBias, v, d);
                d_unit[v] = d * t.parameter(kWeight, v);
            }
            const auto shift = mean_of(t, [&](int v) { return d_unit[v]; });
            const auto slope = mean_of(t, [&](int v) { return d_unit[v] * unit[v]; });
            EACH_VECTOR(v) {
                const Vec d_sum = (d_unit[v] - shift - unit[v] * slope) * statistics[2 * t.row + 1] + t.d_out(kSum, v);
                t.set_d_in(kX, v, d_sum);
                t.set_d_in(kDelta, v, d_sum);
                unit[v] = earlier[v];
            }
        }
        if (t.first == sample_start) EACH_VECTOR(v) t.set_d_in(kLast, v, d_difference[v], t.sample);
    }
};
