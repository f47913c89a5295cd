// max(x, 0)^2 and its gradient, each in one pass. The gradient is taken from the output, so the input need not be kept.
#include "parallel.h"
#include "simd.h"

namespace {

constexpr int64_t kTaskSize = 1 << 14;

template <class Real>
struct SquaredRelu {
    using V = Simd<Real>;

    // Forward if there is no `d_output`. Otherwise `input` is what forward wrote.
    SquaredRelu(const void* input, const void* d_output, void* result, int64_t size)
        : input_(static_cast<const Real*>(input)),
          d_output_(static_cast<const Real*>(d_output)),
          result_(static_cast<Real*>(result)),
          size_(size) {}

    void run(int64_t task) {
        const int64_t stop = std::min(size_, (task + 1) * kTaskSize);
        for (int64_t v = task * kTaskSize / V::kLanes; v * V::kLanes < stop; ++v) {
            const auto x = V::at_least(V::load(input_, v, size_), 0);
            V::store(result_, v, size_, d_output_ ? 2 * V::sqrt(x) * V::load(d_output_, v, size_) : x * x);
        }
    }

   private:
    const Real *input_, *d_output_;
    Real* result_;
    int64_t size_;
};

}  // namespace

extern "C" void squared_relu(const void* input, const void* d_output, void* result, int64_t size, int is_double,
                             int threads) {
    const int64_t tasks = (size + kTaskSize - 1) / kTaskSize;
    if (is_double) run_tasks<SquaredRelu<double>>(tasks, threads, input, d_output, result, size);
    else run_tasks<SquaredRelu<float>>(tasks, threads, input, d_output, result, size);
}
