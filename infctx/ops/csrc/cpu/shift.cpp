// The token shift and all its blends in one pass over memory: blend = x + (previous - x) * mix.
#include "parallel.h"
#include "simd.h"

// Dense arrays, mirrored in shift.py.
struct ShiftCall {
    int64_t batch, length, width, count, is_double, threads;
    const void* x;          // [B, T, C]
    const void* last;       // [B, C]: what precedes the first token
    const uint8_t* resets;  // [B, T], or null; where set, zeros precede the token
    const void* mixes;      // [count, C]
    void* const* blends;    // count x [B, T, C]: written by forward; backward reads their gradients here
    void *d_x, *d_last;
    void* d_mix_shares;  // [B, ceil(T / TASK_ROWS), count, C], zeroed: summed by the caller, in a fixed order
};

namespace {

constexpr int64_t kRows = TASK_ROWS;

// A task is kRows tokens of one sample.
template <class Real, bool Backward>
class Shift {
    using V = Simd<Real>;
    using Vec = typename V::Vec;

   public:
    explicit Shift(const ShiftCall& call) : c_(call), vectors_((call.width + V::kLanes - 1) / V::kLanes) {}

    static int64_t tasks_per_sample(const ShiftCall& call) { return (call.length + kRows - 1) / kRows; }

    void run(int64_t task) {
        const int64_t sample = task / tasks_per_sample(c_), start = task % tasks_per_sample(c_) * kRows;
        for (int64_t t = start; t < std::min(c_.length, start + kRows); ++t) {
            const int64_t row = sample * c_.length + t;
            if constexpr (Backward) backward(sample, t, row, task);
            else forward(sample, t, row);
        }
    }

   private:
    const ShiftCall c_;
    const int64_t vectors_;

    INLINE Vec load(const void* array, int64_t row, int64_t v) const {
        return V::load(static_cast<const Real*>(array) + row * c_.width, v, c_.width);
    }
    INLINE void store(void* array, int64_t row, int64_t v, Vec value) const {
        V::store(static_cast<Real*>(array) + row * c_.width, v, c_.width, value);
    }
    INLINE bool starts(int64_t row) const { return c_.resets && c_.resets[row]; }
    INLINE Vec previous(int64_t sample, int64_t t, int64_t row, int64_t v) const {
        return starts(row) ? Vec{} : t == 0 ? load(c_.last, sample, v) : load(c_.x, row - 1, v);
    }

    INLINE void forward(int64_t sample, int64_t t, int64_t row) const {
        for (int64_t i = 0; i < c_.count; ++i) {
            for (int64_t v = 0; v < vectors_; ++v) {
                const Vec x = load(c_.x, row, v);
                store(c_.blends[i], row, v, x + (previous(sample, t, row, v) - x) * load(c_.mixes, i, v));
            }
        }
    }

    INLINE void backward(int64_t sample, int64_t t, int64_t row, int64_t task) const {
        const bool is_read_next = t + 1 < c_.length && !starts(row + 1);
        for (int64_t v = 0; v < vectors_; ++v) {
            const Vec difference = previous(sample, t, row, v) - load(c_.x, row, v);
            Vec d_x{}, d_previous{};
            for (int64_t i = 0; i < c_.count; ++i) {
                const Vec mix = load(c_.mixes, i, v), gradient = load(c_.blends[i], row, v);
                d_x += gradient;
                d_previous += gradient * mix;
                if (is_read_next) d_x += load(c_.blends[i], row + 1, v) * mix;
                const int64_t share = task * c_.count + i;
                store(c_.d_mix_shares, share, v, load(c_.d_mix_shares, share, v) + gradient * difference);
            }
            store(c_.d_x, row, v, d_x - d_previous);
            if (t == 0) store(c_.d_last, sample, v, starts(row) ? Vec{} : d_previous);
        }
    }
};

template <bool Backward>
void run(const ShiftCall& call) {
    const int64_t tasks = call.batch * Shift<float, Backward>::tasks_per_sample(call);
    if (call.is_double) run_tasks<Shift<double, Backward>>(tasks, call.threads, call);
    else run_tasks<Shift<float, Backward>>(tasks, call.threads, call);
}

}  // namespace

extern "C" void shift_forward(const ShiftCall* call) { run<false>(*call); }
extern "C" void shift_backward(const ShiftCall* call) { run<true>(*call); }
