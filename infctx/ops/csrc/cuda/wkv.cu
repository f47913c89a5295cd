// The CUDA kernels' entry points: which kernels run, in what order, and on which part of the workspace.
#include <algorithm>
#include <limits>

#include "key_gradients.h"
#include "sweep.h"
#include "wkv4.h"

constexpr int kSumChannels = 32, kSumThreads = 8 * kSumChannels;

// Adds up `count` rows of `channels` floats, in a fixed order so that a run repeats exactly.
KERNEL(kSumThreads) sum_shares(const float* shares, int64_t count, int64_t channels, float* total) {
    SHARED float sums[kSumThreads];
    const int64_t channel = block_index() * kSumChannels + thread_index() % kSumChannels;
    float sum = 0;
    for (int64_t row = thread_index() / kSumChannels; row < count && channel < channels;
         row += kSumThreads / kSumChannels) {
        sum += shares[row * channels + channel];
    }
    sums[thread_index()] = sum;
    block_barrier();
    if (thread_index() >= kSumChannels || channel >= channels) return;
    UNROLL for (int other = kSumChannels; other < kSumThreads; other += kSumChannels) sum += sums[thread_index() + other];
    total[channel] = sum;
}

namespace {

constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }

// One call's launches. After the first failure it launches nothing more.
class Pass {
   public:
    Pass(const WkvCall& call, bool backward) : p_{call, ceil_div(call.length, kChunk), 0}, backward_(backward) {
        p_.spans = std::min(call.parts, p_.chunks);
        const int64_t head_chunks = p_.batch * p_.chunks * p_.heads, chunk_channels = head_chunks * p_.head_size;
        const bool has_matrix = p_.version != 4;
        summaries_ = reserve(true, has_matrix ? p_.batch * p_.heads * (p_.spans - 1) * 2 * kMatrix : 4 * head_chunks);
        record_.checkpoints = reserve(backward && has_matrix, head_chunks * kMatrix);
        record_.feedback = reserve(backward && p_.version == 7, p_.batch * p_.length * p_.heads * kHead);
        record_.u_sums = reserve(backward && p_.version != 7, chunk_channels);
        record_.w_sums = reserve(backward && p_.constant_decay, chunk_channels);
    }

    int64_t workspace() const { return reserved_; }

    int run() {
        const bool is_valid = backward_ ? can_go_backward(p_) : can_go_forward(p_);
        if (!is_valid || p_.head_size != (p_.version == 4 ? 1 : kHead) || (reserved_ && !p_.workspace)) return kBadArgument;
        check(select_device(p_.device));
        if (p_.element == kFloat32) run_version<float>();
        else if (p_.element == kBFloat16) run_version<BFloat16>();
        else if (p_.element == kFloat16) run_version<Float16>();
        else return kBadArgument;
        if (record_.u_sums) sum_over_chunks(record_.u_sums, p_.gradients.u);
        if (record_.w_sums) sum_over_chunks(record_.w_sums, p_.gradients.w);
        return status_;
    }

   private:
    Problem p_;
    const bool backward_;
    int64_t reserved_ = 0;
    float* summaries_;
    BackwardRecord record_;
    int status_ = kOk;

    float* reserve(bool needed, int64_t floats) {
        float* start = needed && p_.workspace ? p_.workspace + reserved_ : nullptr;
        if (needed) reserved_ += floats;
        return start;
    }

    void check(int cuda_error) {
        if (cuda_error) status_ = kCudaError + cuda_error;
    }

    template <class... Arguments>
    void launch(void (*kernel)(Arguments...), int64_t blocks, int threads, Arguments... arguments) {
        if (blocks > std::numeric_limits<int32_t>::max()) status_ = kBadArgument;
        if (status_ == kOk) check(launch_kernel(kernel, blocks, threads, p_.stream, arguments...));
    }

    template <class E>
    void run_version() {
        if (p_.version == 4) run_wkv4<E>();
        else if (p_.version == 6) run_matrix<E, 6>();
        else run_matrix<E, 7>();
    }

    template <class E>
    void run_wkv4() {
        const Wkv4Scratch scratch{reinterpret_cast<Quad*>(summaries_), record_.w_sums, record_.u_sums};
        const int64_t per_chunk = ceil_div(p_.batch * p_.chunks * p_.heads, kWkv4Threads);
        const int64_t per_sample = ceil_div(p_.batch * p_.heads, kWkv4Threads);
        launch(backward_ ? wkv4_gradients<E, true> : wkv4_summarise<E>, per_chunk, kWkv4Threads, p_, scratch);
        launch(backward_ ? wkv4_link_gradients : wkv4_link, per_sample, kWkv4Threads, p_, scratch);
        launch(backward_ ? wkv4_gradients<E, false> : wkv4_outputs<E>, per_chunk, kWkv4Threads, p_, scratch);
    }

    template <class E, int Version>
    void run_matrix() {
        const WkvTensors &in = p_.inputs, &out = p_.gradients;
        if (!backward_) {
            return sweep<E, Version, false>(
                {in.k, in.r, in.b, in.a, in.v, p_.y, in.state, p_.final_state, p_.checkpoints, p_.feedback, summaries_});
        }
        sweep<E, Version, true>({in.r, in.k, in.a, in.b, p_.y, out.v, p_.final_state, out.state, record_.checkpoints,
                                 record_.feedback, summaries_});
        launch(key_gradients<E, Version>, p_.batch * p_.chunks * p_.heads, kHead, p_, record_);
    }

    template <class E, int Version, bool Backward>
    void sweep(const Roles& roles) {
        const int64_t matrices = p_.batch * p_.heads;
        if (p_.spans > 1) {
            launch(summarise_spans<E, Version, Backward>, matrices * (p_.spans - 1), kSweepThreads, p_, roles);
            launch(link_spans, matrices * kHeadQuads, kHead, p_, roles);
        }
        launch(sweep_spans<E, Version, Backward>, matrices * p_.spans, kSweepThreads, p_, roles);
    }

    void sum_over_chunks(const float* shares, void* total) {
        const int64_t channels = p_.heads * p_.head_size;
        launch(sum_shares, ceil_div(channels, kSumChannels), kSumThreads, shares, p_.batch * p_.chunks, channels,
               static_cast<float*>(total));
    }
};

}  // namespace

int wkv_forward(const WkvCall* call) { return Pass(*call, false).run(); }
int wkv_backward(const WkvCall* call) { return Pass(*call, true).run(); }
int64_t wkv_workspace(const WkvCall* call, int backward) { return Pass(*call, backward).workspace(); }
const char* wkv_cuda_error(int status) { return error_text(status - kCudaError); }
