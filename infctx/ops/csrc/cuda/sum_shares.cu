// Adds up the blocks' partial sums of a gradient, in a fixed order so that runs are reproducible.
#include "portable.h"

constexpr int kChannels = CHANNELS, kThreads = THREADS;

struct Sum {
    const float* shares;  // [count, channels]
    float* total;         // [channels]
    int64_t count, channels;
};

KERNEL(kThreads) sum_shares(const Sum p) {
    SHARED float sums[kThreads];
    const int64_t channel = block_index() * kChannels + thread_index() % kChannels;
    float sum = 0;
    for (int64_t row = thread_index() / kChannels; row < p.count && channel < p.channels; row += kThreads / kChannels) {
        sum += p.shares[row * p.channels + channel];
    }
    sums[thread_index()] = sum;
    block_barrier();
    if (thread_index() >= kChannels || channel >= p.channels) return;
    UNROLL for (int other = kChannels; other < kThreads; other += kChannels) sum += sums[thread_index() + other];
    p.total[channel] = sum;
}
