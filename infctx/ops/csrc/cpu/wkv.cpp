// The CPU kernels' entry points: one sweep forward; one sweep and the key gradients backward.
#include <memory>

#include "key_gradients.h"
#include "parallel.h"
#include "sweep.h"

namespace {

// Below this many updates of a state element, waking other threads costs more than it saves.
constexpr int64_t kLeastParallelWork = 1 << 15;
// More than one, so that a thread which is held up does not hold up the rest.
constexpr int64_t kTasksPerThread = 8;

int thread_count(const WkvCall& call) {
    const int64_t work = call.batch * call.length * call.heads * call.head_size * call.head_size;
    return work < kLeastParallelWork ? 1 : call.threads;
}

template <bool Backward, class P>
void sweep(const P& p, const SweepRoles& roles) {
    const int threads = thread_count(p);
    const int64_t matrices = p.batch * p.heads;
    const int64_t parts = std::clamp<int64_t>(threads / matrices, 1, p.vectors);
    run_tasks<Sweep<P, Backward>>(matrices * parts, threads, p, roles, parts);
}

// In a fixed order, so that the result does not depend on the threads.
template <class P>
void sum_over_chunks(const P& p, const void* per_chunk, void* total) {
    using Real = typename P::Real;
    const Real* shares = static_cast<const Real*>(per_chunk);
    const int64_t channels = p.heads * p.head_size;
    std::vector<double> sums(channels);
    for (int64_t chunk = 0; chunk < p.batch * p.chunks; ++chunk) {
        for (int64_t i = 0; i < channels; ++i) sums[i] += shares[chunk * channels + i];
    }
    std::copy(sums.begin(), sums.end(), static_cast<Real*>(total));
}

template <class P>
void forward(const P& p) {
    const WkvTensors& in = p.inputs;
    sweep<false>(p, {in.k, in.r, in.b, in.a, in.v, p.y, in.state, p.final_state, p.checkpoints, p.feedback});
}

template <class P>
void backward(const P& p) {
    // As vectors, for their alignment.
    using Vec = typename P::Vec;
    const auto allocate = [&](bool needed, int64_t rows) {
        return std::unique_ptr<Vec[]>(needed ? new Vec[rows * p.vectors] : nullptr);
    };
    const int64_t head_chunks = p.batch * p.chunks * p.heads;
    const auto checkpoints = allocate(true, head_chunks * p.head_size);
    const auto feedback = allocate(P::kV7, p.batch * p.length * p.heads);
    const auto u_sums = allocate(!P::kV7, head_chunks), w_sums = allocate(p.constant_decay, head_chunks);
    const BackwardRecord record{checkpoints.get(), feedback.get(), u_sums.get(), w_sums.get()};

    const WkvTensors &in = p.inputs, &out = p.gradients;
    sweep<true>(p, {in.r, in.k, in.a, in.b, p.y, out.v, p.final_state, out.state, record.checkpoints, record.feedback});
    const int64_t parts = std::min(head_chunks, kTasksPerThread * thread_count(p));
    run_tasks<KeyGradients<P>>(parts, thread_count(p), p, record, parts);
    if (u_sums) sum_over_chunks(p, u_sums.get(), out.u);
    if (w_sums) sum_over_chunks(p, w_sums.get(), out.w);
}

bool is_complete(const WkvTensors& tensors, int64_t version) {
    const bool extras = version == 7 ? tensors.a && tensors.b : tensors.u != nullptr;
    return extras && tensors.r && tensors.k && tensors.v && tensors.w && tensors.state;
}

bool is_valid(const WkvCall& call) {
    return (call.version == 6 || call.version == 7) && (call.element_size == 4 || call.element_size == 8) &&
           std::min({call.batch, call.length, call.heads, call.head_size, call.threads}) > 0 &&
           is_complete(call.inputs, call.version) && call.y && call.final_state;
}

template <class Pass>
int dispatch(const WkvCall& call, const Pass& pass) {
    if (!is_valid(call)) return kBadArgument;
    try {
        if (call.element_size == 4) {
            call.version == 6 ? pass(Problem<float, 6>(call)) : pass(Problem<float, 7>(call));
        } else {
            call.version == 6 ? pass(Problem<double, 6>(call)) : pass(Problem<double, 7>(call));
        }
    } catch (const std::bad_alloc&) {
        return kOutOfMemory;
    }
    return kOk;
}

}  // namespace

int wkv_forward(const WkvCall* call) {
    return dispatch(*call, [](const auto& problem) { forward(problem); });
}

int wkv_backward(const WkvCall* call) {
    const bool recorded = call->checkpoints && (call->version == 6 || call->feedback);
    if (!recorded || !is_complete(call->gradients, call->version)) return kBadArgument;
    return dispatch(*call, [](const auto& problem) { backward(problem); });
}
