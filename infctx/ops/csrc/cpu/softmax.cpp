// The softmax of each row of logits, in place. A row stays in the cache for all three passes over it.
#include "parallel.h"
#include "simd.h"

// Dense arrays, mirrored in softmax.py.
struct SoftmaxCall {
    int64_t rows, width, is_double, threads;
    void* logits;        // [rows, width]
    const void* scales;  // [rows]: what each softmax is multiplied by
    void* largest;       // [rows]
    int64_t* largest_at;
    void* totals;  // [rows]: the sum of exp(logit - largest)
};

namespace {

// Sums this short lose none of their small terms in fp32.
constexpr int64_t kVectorsPerSum = 16;

template <class Real>
struct Softmax {
    using V = Simd<Real>;
    using Vec = typename V::Vec;

    explicit Softmax(const SoftmaxCall& call) : c(call), whole(call.width / V::kLanes) {}

    void run(int64_t index) {
        Real* const row = static_cast<Real*>(c.logits) + index * c.width;
        const int64_t largest_at = c.largest_at[index] = find_largest(row);
        const Real largest = static_cast<Real*>(c.largest)[index] = row[largest_at];
        const Real total = static_cast<Real*>(c.totals)[index] = exponentiate(row, largest);
        const Real scale = static_cast<const Real*>(c.scales)[index] / total;
        for (int64_t v = 0; v * V::kLanes < c.width; ++v) V::store(row, v, c.width, V::load(row, v, c.width) * scale);
    }

    // It may pass over a NaN, which then shows in the total.
    int64_t find_largest(const Real* row) const {
        Real largest = row[0];
        int64_t search_from = 0;
        for (int64_t first = 0; first < whole; first += kVectorsPerSum) {
            Vec tops = V::splat(largest);
            for (int64_t v = first; v < std::min(whole, first + kVectorsPerSum); ++v) {
                const Vec x = V::load(row, v, c.width);
                tops = x > tops ? x : tops;
            }
            if (V::sum(tops > largest ? V::splat(1) : Vec{}) == 0) continue;
            largest = *std::max_element(V::lanes(tops), V::lanes(tops) + V::kLanes);
            search_from = first * V::kLanes;
        }
        for (int64_t i = whole * V::kLanes; i < c.width; ++i) {
            if (row[i] > largest) largest = row[search_from = i];
        }
        return std::find(row + search_from, row + c.width - 1, largest) - row;
    }

    double exponentiate(Real* row, Real largest) const {
        double total = 0;
        for (int64_t first = 0; first < whole; first += kVectorsPerSum) {
            Vec sum{};
            for (int64_t v = first; v < std::min(whole, first + kVectorsPerSum); ++v) {
                const Vec power = V::exp(V::load(row, v, c.width) - largest).value;
                V::store(row, v, c.width, power);
                sum += power;
            }
            total += V::sum(sum);
        }
        for (int64_t i = whole * V::kLanes; i < c.width; ++i) total += row[i] = V::exp(V::splat(row[i] - largest)).value[0];
        return total;
    }

    const SoftmaxCall c;
    const int64_t whole;
};

}  // namespace

extern "C" void softmax_rows(const SoftmaxCall* call) {
    if (call->is_double) run_tasks<Softmax<double>>(call->rows, call->threads, *call);
    else run_tasks<Softmax<float>>(call->rows, call->threads, *call);
}
