// Runs a formula of gating_formulas.h on every head of every token.
#include "gating_formulas.h"
#include "parallel.h"

// Dense arrays, mirrored in gating.py.
struct GatingCall {
    int64_t rows, width, head_size, parameter_count, is_double, threads;
    double epsilon;
    const void* const* inputs;  // each [rows, width]
    const void* parameters;     // [parameter_count, width]
    void* const* outputs;       // written by forward; backward reads their gradients here
    void* const* d_inputs;      // null for forward
    void* d_parameter_shares;   // [ceil(rows / TASK_ROWS), parameter_count, width], zeroed: summed by the caller
};

namespace {

template <class Number>
struct Head {
    using Real = Number;
    using V = Simd<Real>;
    using Vec = typename V::Vec;
    const GatingCall c;
    const int64_t size = c.head_size, vectors = (size + V::kLanes - 1) / V::kLanes, parameters = c.parameter_count;
    const Real epsilon = c.epsilon;
    int64_t channel = 0, entry = 0, share = 0;

    // 1 in the lanes that hold an entry, and 0 in those that pad the last vector.
    INLINE Vec inside(int64_t v) const {
        const Vec ones = V::splat(1);
        return V::load(V::lanes(ones), 0, size - v * V::kLanes);
    }
    INLINE Vec in(int i, int64_t v) const { return load(c.inputs[i], entry, v); }
    INLINE Vec d_in(int i, int64_t v) const { return load(c.d_inputs[i], entry, v); }
    INLINE Vec d_out(int i, int64_t v) const { return load(c.outputs[i], entry, v); }
    INLINE Vec parameter(int i, int64_t v) const { return load(c.parameters, i * c.width + channel, v); }
    INLINE void set_out(int i, int64_t v, Vec x) const { store(c.outputs[i], entry, v, x); }
    INLINE void set_d_in(int i, int64_t v, Vec x) const { store(c.d_inputs[i], entry, v, x); }
    INLINE void add_d_parameter(int i, int64_t v, Vec x) const {
        const int64_t at = share + i * c.width + channel;
        store(c.d_parameter_shares, at, v, load(c.d_parameter_shares, at, v) + x);
    }

    INLINE Vec load(const void* array, int64_t at, int64_t v) const {
        return V::load(static_cast<const Real*>(array) + at, v, size);
    }
    INLINE void store(void* array, int64_t at, int64_t v, Vec x) const {
        V::store(static_cast<Real*>(array) + at, v, size, x);
    }
};

template <class Formula, class Real>
struct Rows {
    explicit Rows(const GatingCall& call) : c(call) {}

    void run(int64_t task) {
        Head<Real> head{c};
        head.share = task * c.parameter_count * c.width;
        for (int64_t row = task * TASK_ROWS; row < std::min(c.rows, (task + 1) * TASK_ROWS); ++row) {
            for (head.channel = 0; head.channel < c.width; head.channel += head.size) {
                head.entry = row * c.width + head.channel;
                if (c.d_inputs) Formula::backward(head);
                else Formula::forward(head);
            }
        }
    }

    const GatingCall c;
};

template <class Formula>
void run(const GatingCall& call) {
    const int64_t tasks = (call.rows + TASK_ROWS - 1) / TASK_ROWS;
    if (call.is_double) run_tasks<Rows<Formula, double>>(tasks, call.threads, call);
    else run_tasks<Rows<Formula, float>>(tasks, call.threads, call);
}

}  // namespace

extern "C" void sigmoid_gate(const GatingCall* call) { run<SigmoidGate>(*call); }
extern "C" void silu_gated_norm(const GatingCall* call) { run<SiluGatedNorm>(*call); }
extern "C" void gated_norm_with_bonus(const GatingCall* call) { run<GatedNormWithBonus>(*call); }
extern "C" void erase_keys(const GatingCall* call) { run<EraseKeys>(*call); }
extern "C" void sigmoid_blend(const GatingCall* call) { run<SigmoidBlend>(*call); }
extern "C" void varying_blends(const GatingCall* call) { run<VaryingBlends>(*call); }
