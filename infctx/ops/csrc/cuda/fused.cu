// Runs one formula of ../fused on a GPU. ops/fused/kernels.py chooses it, and its variant, by macros.
//
// A thread keeps the same LANES channels through all rows of a tile, and sums its parameters' gradients in registers.
// GROUP_THREADS neighbors hold a group: part of a warp for a head, or the whole block (given as 0) for a row.
#include "vector.h"

#define EACH_UP_TO(i, count) UNROLL for (int i = 0; i < (count); ++i)

#include "../fused/gating.h"
#include "../fused/loss.h"
#include "../fused/shift.h"

constexpr int kWarpThreads = 32, kWarps = THREADS / kWarpThreads;

// Two sets, used in turn, so that a reduction needs only one barrier.
struct WarpResults {
    float at[2][kWarps];
};

struct Tile {
    using Real = float;
    using Vec = Vector<LANES>;
    struct Values {
        Vec only;
        DEVICE Vec& operator[](int) { return only; }
    };
    struct Largest {
        float value;
        int64_t at;
    };
    static constexpr int parameters = PARAMETERS, kBlockChannels = THREADS * LANES;
    static constexpr bool kHoldsRow = GROUP_THREADS == 0, kConstantInputs = !FORMULA::kLongRows;

    const FusedCall& call;
    WarpResults& warp_results;
    int64_t index, sample, first, end, row;
    int width, size, vectors, own_channel, turn = 0;
    float inverse_size;
    Vec d_parameters[parameters + 1];  // An array may not be empty.

    DEVICE Tile(const FusedCall& call, WarpResults& warp_results) : call(call), warp_results(warp_results) {
        width = call.width;
        size = kHoldsRow ? width : GROUP_THREADS * LANES;
        inverse_size = 1.0f / size;
        // A grid has under 2^31 blocks, and division is much cheaper in 32 bits.
        const uint32_t block = block_index(), across = (width + kBlockChannels - 1) / kBlockChannels;
        const uint32_t blocks_per_tile = kHoldsRow ? 1 : across;
        vectors = FORMULA::kLongRows ? across : 1;
        own_channel = block % blocks_per_tile * kBlockChannels + thread_index() * LANES;
        index = block / blocks_per_tile;
        sample = uint32_t(index) / uint32_t(call.tiles_per_sample);
        row = first = sample * call.length + (index - sample * call.tiles_per_sample) * call.tile_rows;
        const int64_t sample_end = (sample + 1) * call.length;
        end = first + call.tile_rows < sample_end ? first + call.tile_rows : sample_end;
    }

    static DEVICE Vec exp(const Vec& x) {
        return Vec::of([&](int i) { return expf(x.at[i]); });
    }
    static DEVICE Vec sqrt(const Vec& x) {
        return Vec::of([&](int i) { return sqrtf(x.at[i]); });
    }
    // A comparison with NaN is false, so this keeps one.
    static DEVICE Vec at_least(const Vec& x, float limit) {
        return Vec::of([&](int i) { return x.at[i] < limit ? limit : x.at[i]; });
    }
    static DEVICE float sqrt(float x) { return sqrtf(x); }
    static DEVICE float log(float x) { return logf(x); }

    DEVICE void move_to(int64_t new_row) {
        row = new_row;
#ifdef __CUDACC__
        // Hide that the channel stays the same, or the compiler keeps an address for each array in registers.
        asm volatile("" : "+r"(own_channel));
#endif
    }

    static DEVICE constexpr int option(int i) { return i == 0 ? OPTION_0 : OPTION_1; }
    DEVICE float constant(int i) const { return call.constants[i]; }
    DEVICE Values values(int) const { return {}; }

    DEVICE Vec in(int i, int v) const { return in(i, v, row); }
    DEVICE Vec d_out(int i, int v) const { return d_out(i, v, row); }
    DEVICE void set_out(int i, int v, const Vec& x) const { set_out(i, v, x, row); }
    DEVICE void set_d_in(int i, int v, const Vec& x) const { set_d_in(i, v, x, row); }
    DEVICE Vec in(int i, int v, int64_t at) const { return read(call.inputs[i], HALF_INPUTS >> i & 1, at, v); }
    DEVICE Vec d_out(int i, int v, int64_t at) const { return read(call.outputs[i], HALF_OUTPUTS >> i & 1, at, v); }
    DEVICE void set_out(int i, int v, const Vec& x, int64_t at) const {
        write(call.outputs[i], HALF_OUTPUTS >> i & 1, at, v, x);
    }
    DEVICE void set_d_in(int i, int v, const Vec& x, int64_t at) const {
        write(call.d_inputs[i], HALF_INPUTS >> i & 1, at, v, x);
    }
    DEVICE void prefetch_in(int i, int64_t at) const { prefetch_row(call.inputs[i], HALF_INPUTS >> i & 1, at); }
    DEVICE void prefetch_d_out(int i, int64_t at) const { prefetch_row(call.outputs[i], HALF_OUTPUTS >> i & 1, at); }
    DEVICE float element(int i, int64_t at) const {
        at += row * width;
        return HALF_INPUTS >> i & 1 ? load<ELEMENT>(call.inputs[i], at) : load<float>(call.inputs[i], at);
    }

    // Read from the L1 cache for each row: as constants they would be held in registers, which backward has too few of.
    DEVICE Vec parameter(int i, int v) const { return load_vector<float, LANES, false>(call.parameters[i], channel(v)); }
    DEVICE void add_d_parameter(int i, int, const Vec& x) { set_d_parameter(i, d_parameter(i) + x); }
    // Always true. Where registers are scarce we hide that, so that the compiler handles one output at a time.
    DEVICE bool has_d_out(int i) const { return SHARED_SUMS == 0 || call.outputs[i]; }
    DEVICE void clear_partial_sums() {
        EACH_UP_TO(i, parameters) set_d_parameter(i, {});
    }
    DEVICE void store_partial_sums() const {
        EACH_UP_TO(i, parameters) write(call.partial_sums, false, index * parameters + i, 0, d_parameter(i));
    }

    template <class Stored>
    DEVICE const Stored* per_row(int i) const {
        return static_cast<const Stored*>(call.per_row[i]);
    }
    DEVICE void set_per_row(int i, int64_t at, float x) const {
        if (thread_index() == 0) static_cast<float*>(call.per_row[i])[at] = x;
    }

    // There is no room to keep a long row's results.
    DEVICE Vec keep(int, const Vec& x) const { return x; }
    template <class Function>
    DEVICE Vec recall(int v, const Function& compute) const {
        return compute(v);
    }

    DEVICE Vec add_at(int v, const Vec& x, int64_t at, float amount) const {
        const int lane = int(at) - channel(v);
        return Vec::of([&](int i) { return i == lane ? x.at[i] + amount : x.at[i]; });
    }

    template <class Function>
    DEVICE float sum(const Function& term) {
        float total = 0;
        for (int v = 0; v < vectors; ++v) {
            const Vec x = term(v);
            float own = x.at[0];
            UNROLL for (int i = 1; i < LANES; ++i) own += x.at[i];
            total += is_inside(v) ? own : 0;
        }
        return reduce(total, [](float x, float y) { return x + y; });
    }

    // Ties go to the first index. A float holds the index exactly, up to the widest row that cuda.py allows.
    template <class Function>
    DEVICE Largest largest(const Function& term) {
        const float lowest = bits_float(0xff800000);
        float top = lowest;
        int place = 0;
        for (int v = 0; v < vectors; ++v) {
            const Vec x = term(v);
            UNROLL for (int i = 0; i < LANES; ++i) {
                if (is_inside(v) && x.at[i] > top) top = x.at[i], place = channel(v) + i;
            }
        }
        const auto larger = [](float x, float y) { return x > y ? x : y; };
        const float value = reduce(top, larger);
        return {value, int64_t(-reduce(top == value ? -float(place) : lowest, larger))};
    }

   private:
    // The token shift has too few registers for them all, so the first SHARED_SUMS sums lie in shared memory.
    static DEVICE Quad& shared_sum(int i, int half) {
        return static_cast<Quad*>(dynamic_shared())[(2 * i + half) * THREADS + thread_index()];
    }
    DEVICE Vec d_parameter(int i) const {
        if (i >= SHARED_SUMS) return d_parameters[i];
        const Quad halves[] = {shared_sum(i, 0), shared_sum(i, 1)};
        return Vec::of([&](int lane) { return halves[lane / 4].at[lane % 4]; });
    }
    DEVICE void set_d_parameter(int i, const Vec& x) {
        if (i >= SHARED_SUMS) {
            d_parameters[i] = x;
        } else if constexpr (LANES == 8) {
            shared_sum(i, 0) = {x.at[0], x.at[1], x.at[2], x.at[3]};
            shared_sum(i, 1) = {x.at[4], x.at[5], x.at[6], x.at[7]};
        }
    }

    DEVICE bool is_inside(int v) const { return own_channel + v * kBlockChannels < width; }
    // A thread beyond the row still takes part in the reductions. It reads its row's start, and stores nothing.
    DEVICE int channel(int v) const { return is_inside(v) ? own_channel + v * kBlockChannels : 0; }

    DEVICE Vec read(const void* array, bool is_half, int64_t at, int v) const {
        at = at * width + channel(v);
        if (FORMULA::kLongRows && !is_inside(v)) return {};  // Another thread overwrites the row's start.
        return is_half ? load_vector<ELEMENT, LANES, kConstantInputs>(array, at)
                         : load_vector<float, LANES, kConstantInputs>(array, at);
    }
    DEVICE void prefetch_row(const void* array, bool is_half, int64_t at) const {
        prefetch(static_cast<const char*>(array) + (at * width + channel(0)) * (is_half ? sizeof(ELEMENT) : 4));
    }
    DEVICE void write(void* array, bool is_half, int64_t at, int v, const Vec& x) const {
        if (!array || !is_inside(v)) return;
        if (is_half) store_vector<ELEMENT>(array, at * width + channel(v), x);
        else store_vector<float>(array, at * width + channel(v), x);
    }

    // Every thread of the group gets the same bits.
    template <class Combine>
    DEVICE float reduce(float x, const Combine& combine) {
        constexpr int kShuffled = kHoldsRow ? kWarpThreads : GROUP_THREADS;
        UNROLL for (int lanes = 1; lanes < kShuffled; lanes *= 2) x = combine(x, shuffle_xor(x, lanes));
        if constexpr (kHoldsRow) {
            float* results = warp_results.at[turn ^= 1];
            if (thread_index() % kWarpThreads == 0) results[thread_index() / kWarpThreads] = x;
            block_barrier();
            x = results[0];
            UNROLL for (int warp = 1; warp < kWarps; ++warp) x = combine(x, results[warp]);
        }
        return x;
    }
};

template <bool Backward>
DEVICE void run_tile(const FusedCall& call, WarpResults& warp_results) {
    Tile t(call, warp_results);
    if constexpr (Backward) t.clear_partial_sums();
    ROLLED for (; t.row < t.end; t.move_to(t.row + 1)) {
        if constexpr (Backward) FORMULA::backward(t);
        else FORMULA::forward(t);
        if constexpr (FORMULA::kWalksRows) break;
    }
    if constexpr (Backward) t.store_partial_sums();
}

// Forward needs half the registers.
RESIDENT_KERNEL(THREADS, THREADS <= 512 ? 2 * BLOCKS : 1) fused_forward(const FusedCall call) {
    SHARED WarpResults warp_results;
    run_tile<false>(call, warp_results);
}

RESIDENT_KERNEL(THREADS, BLOCKS) fused_backward(const FusedCall call) {
    SHARED WarpResults warp_results;
    run_tile<true>(call, warp_results);
}
