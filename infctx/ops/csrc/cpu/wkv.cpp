// The CPU kernels' entry points. Versions 6 and 7 take one sweep forward; one sweep and the key gradients backward.
#include <memory>

#include "key_gradients.h"
#include "parallel.h"
#include "sweep.h"
#include "wkv4.h"

namespace {

// Below this many updates of a state element, waking other threads costs more than it saves.
constexpr int64_t kLeastParallelWork = 1 << 15;
// More than one, so that a thread which is delayed does not delay the rest.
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
void sum_shares(const P& p, int64_t count, const void* all_shares, void* total, int64_t rows_per_head = 1) {
    using Real = typename P::Real;
    const Real* shares = static_cast<const Real*>(all_shares);
    const int64_t channels = p.heads * rows_per_head * p.head_size;
    std::vector<double> sums(channels);
    for (int64_t share = 0; share < count; ++share) {
        for (int64_t i = 0; i < channels; ++i) sums[i] += shares[share * channels + i];
    }
    std::copy(sums.begin(), sums.end(), static_cast<Real*>(total));
}

template <class P>
void forward(const P& p) {
    const WkvTensors& in = p.inputs;
    sweep<false>(p, {in.k, in.r, in.b, in.a, in.v, p.y, in.state, p.final_state, p.checkpoints, p.feedback, nullptr});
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
    const auto reset_sums = allocate(in.reset_state, p.batch * p.heads * p.head_size);
    sweep<true>(p, {in.r, in.k, in.a, in.b, p.y, out.v, p.final_state, out.state, record.checkpoints, record.feedback,
                    reset_sums.get()});
    const int64_t parts = std::min(head_chunks, kTasksPerThread * thread_count(p));
    run_tasks<KeyGradients<P>>(parts, thread_count(p), p, record, parts);
    if (u_sums) sum_shares(p, p.batch * p.chunks, u_sums.get(), out.u);
    if (w_sums) sum_shares(p, p.batch * p.chunks, w_sums.get(), out.w);
    if (reset_sums) sum_shares(p, p.batch, reset_sums.get(), out.reset_state, p.head_size);
}

template <class Real>
void forward(const Problem<Real, 4>& p) {
    run_tasks<Wkv4<Real, false>>(Wkv4<Real, false>::tasks(p), thread_count(p), p, nullptr, nullptr);
}

template <class Real>
void backward(const Problem<Real, 4>& p) {
    std::vector<Real> w_sums(p.batch * p.heads), u_sums(p.batch * p.heads);
    run_tasks<Wkv4<Real, true>>(Wkv4<Real, true>::tasks(p), thread_count(p), p, w_sums.data(), u_sums.data());
    sum_shares(p, p.batch, w_sums.data(), p.gradients.w);
    sum_shares(p, p.batch, u_sums.data(), p.gradients.u);
}

template <class P>
void carry(const P& p) {
    const WkvTensors& in = p.inputs;
    if (p.y) sweep<true>(p, {in.r, nullptr, in.a, in.b, p.y, nullptr, in.state, p.final_state, nullptr, nullptr, nullptr});
    else sweep<false>(p, {in.k, nullptr, in.b, in.a, in.v, nullptr, in.state, p.final_state, nullptr, nullptr, nullptr});
}

template <class Real>
void carry(const Problem<Real, 4>&) {}

template <class Real, class Pass>
void with_version(const WkvCall& call, const Pass& pass) {
    if (call.version == 4) pass(Problem<Real, 4>(call));
    else if (call.version == 6) pass(Problem<Real, 6>(call));
    else pass(Problem<Real, 7>(call));
}

template <class Pass>
int dispatch(const WkvCall& call, const Pass& pass) {
    try {
        if (call.element == kFloat32 || call.element == kBFloat16) with_version<float>(call, pass);
        else if (call.element == kFloat64) with_version<double>(call, pass);
        else return kBadArgument;
    } catch (const std::bad_alloc&) {
        return kOutOfMemory;
    }
    return kOk;
}

}  // namespace

int wkv_forward(const WkvCall* call) {
    return can_go_forward(*call) ? dispatch(*call, [](const auto& problem) { forward(problem); }) : kBadArgument;
}

int wkv_carry(const WkvCall* call) {
    return can_carry(*call) ? dispatch(*call, [](const auto& problem) { carry(problem); }) : kBadArgument;
}

int wkv_backward(const WkvCall* call) {
    return can_go_backward(*call) ? dispatch(*call, [](const auto& problem) { backward(problem); }) : kBadArgument;
}
