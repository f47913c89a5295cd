// Runs the formulas of ../fused on a CPU. A task is one tile, and a thread holds whole groups of channels.
#include <memory>

#include "parallel.h"
#include "simd.h"

#define DEVICE INLINE
#define ROLLED
#define EACH_UP_TO(i, count) for (int i = 0; i < (count); ++i)

#include "../fused/gating.h"
#include "../fused/loss.h"
#include "../fused/shift.h"

// The settings that are compile-time constants on a GPU. ops/fused/kernels.py fills them in.
struct Variant {
    int64_t group, parameters, options[2];
    int64_t half_inputs, half_outputs;  // bit i is set if array i holds bf16
    int64_t is_double;
};

namespace {

template <class Real, class V = Simd<Real>>
INLINE typename V::Vec load_from(const void* array, bool is_half, int64_t start, int64_t size) {
    if constexpr (!V::kDouble) {
        if (is_half) return V::load(static_cast<const BFloat16*>(array) + start, 0, size);
    }
    return V::load(static_cast<const Real*>(array) + start, 0, size);
}

template <class Real, class V = Simd<Real>>
INLINE void store_to(void* array, bool is_half, int64_t start, int64_t size, typename V::Vec x) {
    if constexpr (!V::kDouble) {
        if (is_half) return V::store(static_cast<BFloat16*>(array) + start, 0, size, x);
    }
    V::store(static_cast<Real*>(array) + start, 0, size, x);
}

// `Whole` says that a group is whole vectors. Otherwise loads and stores are calls, which keeps the build short.
template <class Number, bool Whole>
struct Tile {
    using Real = Number;
    using V = Simd<Real>;
    using Vec = typename V::Vec;
    using Values = Vec*;
    struct Largest {
        Real value;
        int64_t at;
    };
    // Sums this short lose none of their small terms in fp32.
    static constexpr int kVectorsPerSum = 16;

    // Copies, so that the compiler knows that no store changes them.
    const FusedCall call;
    const Variant variant;
    Vec* const temporaries;
    Real* const partial_sums;
    const int64_t sample, first, end;
    const int64_t size = variant.group;
    const Real inverse_size = Real(1) / size;
    const int vectors = (size + V::kLanes - 1) / V::kLanes, parameters = variant.parameters;
    int64_t row = first, channel = 0;

    static INLINE Vec exp(Vec x) { return V::exp(x).value; }
    static INLINE Vec sqrt(Vec x) { return V::sqrt(x); }
    static INLINE Vec at_least(Vec x, Real limit) { return V::at_least(x, limit); }
    static INLINE Real sqrt(Real x) { return std::sqrt(x); }
    static INLINE Real log(Real x) { return std::log(x); }

    INLINE void move_to(int64_t new_row) { row = new_row; }
    INLINE int64_t option(int i) const { return variant.options[i]; }
    INLINE Real constant(int i) const { return call.constants[i]; }
    INLINE Values values(int i) const { return temporaries + i * vectors; }

    INLINE Vec in(int i, int v) const { return in(i, v, row); }
    INLINE Vec d_out(int i, int v) const { return d_out(i, v, row); }
    INLINE void set_out(int i, int v, Vec x) const { set_out(i, v, x, row); }
    INLINE void set_d_in(int i, int v, Vec x) const { set_d_in(i, v, x, row); }
    INLINE Vec in(int i, int v, int64_t at) const { return load(call.inputs[i], is_half_input(i), at, v); }
    INLINE Vec d_out(int i, int v, int64_t at) const { return load(call.outputs[i], is_half_output(i), at, v); }
    INLINE void set_out(int i, int v, Vec x, int64_t at) const { store(call.outputs[i], is_half_output(i), at, v, x); }
    INLINE void set_d_in(int i, int v, Vec x, int64_t at) const { store(call.d_inputs[i], is_half_input(i), at, v, x); }
    INLINE void prefetch_in(int i, int64_t at) const { prefetch_row(call.inputs[i], is_half_input(i), at); }
    INLINE void prefetch_d_out(int i, int64_t at) const { prefetch_row(call.outputs[i], is_half_output(i), at); }
    INLINE bool has_d_out(int) const { return true; }
    INLINE Real element(int i, int64_t index) const { return in(i, index / V::kLanes)[index % V::kLanes]; }

    INLINE Vec parameter(int i, int v) const { return load(call.parameters[i], false, 0, v); }
    INLINE void add_d_parameter(int i, int v, Vec x) const {
        if (partial_sums) store(partial_sums, false, i, v, load(partial_sums, false, i, v) + x);
    }

    template <class Stored>
    INLINE const Stored* per_row(int i) const {
        return static_cast<const Stored*>(call.per_row[i]);
    }
    INLINE void set_per_row(int i, int64_t index, Real x) const { static_cast<Real*>(call.per_row[i])[index] = x; }

    // A row stays in the cache, so keeping a result is cheaper than computing it again.
    INLINE Vec keep(int v, Vec x) const { return temporaries[v] = x; }
    template <class Function>
    INLINE Vec recall(int v, const Function&) const {
        return temporaries[v];
    }

    INLINE Vec add_at(int v, Vec x, int64_t index, Real amount) const {
        return index / V::kLanes == v ? (lane_numbers() == Real(index % V::kLanes) ? x + amount : x) : x;
    }

    template <class Function>
    INLINE Real sum(const Function& term) const {
        double total = 0;
        for (int start = 0; start < vectors; start += kVectorsPerSum) {
            Vec lanes{};
            for (int v = start; v < std::min(vectors, start + kVectorsPerSum); ++v) lanes += inside(v, term(v), 0);
            total += V::sum(lanes);
        }
        return total;
    }

    // Ties go to the first index.
    template <class Function>
    INLINE Largest largest(const Function& term) const {
        constexpr Real kLowest = -std::numeric_limits<Real>::infinity();
        Vec tops = V::splat(kLowest), places{};
        for (int v = 0; v < vectors; ++v) {
            const Vec x = inside(v, term(v), kLowest);
            places = x > tops ? V::splat(v) : places;
            tops = x > tops ? x : tops;
        }
        Largest best{kLowest, 0};
        for (int lane = 0; lane < V::kLanes; ++lane) {
            const Largest own{tops[lane], int64_t(places[lane]) * V::kLanes + lane};
            if (own.value > best.value || (own.value == best.value && own.at < best.at)) best = own;
        }
        return best;
    }

    INLINE bool is_half_input(int i) const { return variant.half_inputs >> i & 1; }
    INLINE bool is_half_output(int i) const { return variant.half_outputs >> i & 1; }

    static INLINE Vec lane_numbers() {
        static constexpr Real kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return V::load(kNumbers, 0, V::kLanes);
    }
    INLINE Vec inside(int v, Vec x, Real padding) const {
        const int64_t left = size - int64_t(v) * V::kLanes;
        return Whole || left >= V::kLanes ? x : (lane_numbers() < Real(left) ? x : V::splat(padding));
    }

    INLINE Vec load(const void* array, bool is_half, int64_t at, int v) const {
        const int64_t done = int64_t(v) * V::kLanes, start = at * call.width + channel + done;
        return Whole ? load_from<Real>(array, is_half, start, V::kLanes) : load_part(array, is_half, start, size - done);
    }
    INLINE void store(void* array, bool is_half, int64_t at, int v, Vec x) const {
        const int64_t done = int64_t(v) * V::kLanes, start = at * call.width + channel + done;
        if (!array) return;
        if (Whole) store_to<Real>(array, is_half, start, V::kLanes, x);
        else store_part(array, is_half, start, size - done, x);
    }
    INLINE void prefetch_row(const void* array, bool is_half, int64_t at) const {
        constexpr int64_t kCacheLine = 64;
        const int64_t bytes = call.width * (is_half ? sizeof(BFloat16) : sizeof(Real));
        for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(static_cast<const char*>(array) + at * bytes + i, 0, 2);
    }
    static __attribute__((noinline)) Vec load_part(const void* array, bool is_half, int64_t start, int64_t left) {
        return load_from<Real>(array, is_half, start, left);
    }
    static __attribute__((noinline)) void store_part(void* array, bool is_half, int64_t start, int64_t left, Vec x) {
        store_to<Real>(array, is_half, start, left, x);
    }
};

template <class Formula, class Real, bool Whole, bool Backward>
class Worker {
    using V = Simd<Real>;
    struct alignas(kVectorBytes) Slot {
        typename V::Vec vector;
    };

   public:
    Worker(const FusedCall& call, const Variant& variant)
        : call_(call), variant_(variant), temporaries_(new Slot[kMostTemporaries * (variant.group / V::kLanes + 1)]) {}

    // Flattened, so that the formulas' lambdas are inlined too.
    __attribute__((flatten)) void run(int64_t task) {
        const int64_t sample = task / call_.tiles_per_sample, sums = variant_.parameters * call_.width;
        const int64_t first = sample * call_.length + task % call_.tiles_per_sample * call_.tile_rows;
        const int64_t end = std::min(first + call_.tile_rows, (sample + 1) * call_.length);
        Real* const partial_sums = call_.partial_sums ? static_cast<Real*>(call_.partial_sums) + task * sums : nullptr;
        if (partial_sums) std::fill_n(partial_sums, sums, 0);
        Tile<Real, Whole> t{call_, variant_, &temporaries_[0].vector, partial_sums, sample, first, end};
        if constexpr (Formula::kWalksRows) return apply(t);
        for (; t.row < end; ++t.row) {
            // What is left of a row after its whole groups is padding.
            for (t.channel = 0; t.channel + t.size <= t.call.width; t.channel += t.size) apply(t);
        }
    }

   private:
    static INLINE void apply(Tile<Real, Whole>& t) {
        if constexpr (Backward) Formula::backward(t);
        else Formula::forward(t);
    }

    const FusedCall& call_;
    const Variant& variant_;
    std::unique_ptr<Slot[]> temporaries_;
};

// Returns whether there was enough memory.
template <class Formula, bool Backward>
int run(const FusedCall& call, const Variant& variant, int threads) {
    const int64_t tasks = call.samples * call.tiles_per_sample;
    try {
        const bool is_whole = variant.group % Simd<float>::kLanes == 0;
        if (variant.is_double) run_tasks<Worker<Formula, double, false, Backward>>(tasks, threads, call, variant);
        else if (is_whole) run_tasks<Worker<Formula, float, true, Backward>>(tasks, threads, call, variant);
        else run_tasks<Worker<Formula, float, false, Backward>>(tasks, threads, call, variant);
    } catch (const std::bad_alloc&) {
        return false;
    }
    return true;
}

}  // namespace

#define EXPORT(Formula)                                                                                         \
    extern "C" int run_##Formula(const FusedCall* call, const Variant* variant, int backward, int threads) {    \
        return backward ? run<Formula, true>(*call, *variant, threads) : run<Formula, false>(*call, *variant, threads); \
    }

EXPORT(NormAndShift)
EXPORT(KeysAndGates)
EXPORT(GatedHeadNorm)
EXPORT(VaryingMixes)
EXPORT(SigmoidGate)
EXPORT(AddBias)
EXPORT(SquaredRelu)
EXPORT(SoftmaxLoss)
