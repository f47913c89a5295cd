// One token of WKV4 and its gradient, for a GPU's floats and a CPU's vectors alike.
//
// A channel's state is a weighted mean of the values so far, and the logarithm of their total weight. Each token decays
// that weight and joins the mean with the weight exp(k). The output is the mean with the token's own value added, at
// the weight exp(u + k).
#pragma once

#ifdef __CUDACC__
#define WKV4_INLINE static __device__ __forceinline__
#else
#define WKV4_INLINE static inline __attribute__((always_inline))
#endif

// Math has the type T, `splat`, `log`, and an `exp` that returns {value, minus_one}.
template <class Math>
struct Wkv4Step {
    using T = typename Math::T;

    // The total weight is weight * exp(scale). Decay goes into `scale`, and what rounding loses there into `weight`.
    struct Mean {
        T value, scale, weight;
    };
    // How a new value and the old mean divide the total weight.
    struct Shares {
        T own, old;
    };
    // What backward needs of a token.
    struct Trace {
        T surprise;  // the value minus the mean before it
        Shares read, write;
    };
    struct Gradient {
        T mean, log_weight;
    };
    struct TokenGradient {
        T k, v, u, decay;
    };

    // The constants of decay.py.
    WKV4_INLINE Mean empty() { return restore(Math::splat(0), Math::splat(-1e30)); }
    WKV4_INLINE T decay(T w) { return Math::exp(w > 30 ? Math::splat(30) : w).value; }

    WKV4_INLINE Mean restore(T value, T log_weight) { return {value, log_weight, Math::splat(1)}; }
    WKV4_INLINE T log_weight(const Mean& mean) { return mean.scale + Math::log(mean.weight); }

    // Decays `mean` and adds `value` at the weight exp(key).
    WKV4_INLINE Shares absorb(Mean& mean, T decay, T key, T value) {
        const T decayed = mean.scale - decay, scale = decayed > key ? decayed : key;
        const T shift = (mean.scale - scale) - decay;
        const auto kept = Math::exp(shift);
        // A factor near 1 would round the same way at every token.
        const T old = shift > -0.5f ? mean.weight + mean.weight * kept.minus_one : mean.weight * kept.value;
        const T own = Math::exp(key - scale).value;
        const Shares shares = divide(own, old);
        mean = {mean.value + shares.own * (value - mean.value), scale, own + old};
        return shares;
    }

    WKV4_INLINE Trace advance(Mean& mean, T decay, T u, T k, T v, T& y) {
        const T lead = (k - mean.scale) + u, smaller = Math::exp(lead > 0 ? -lead : lead).value, one = Math::splat(1);
        const Shares read = divide(lead > 0 ? one : smaller, mean.weight * (lead > 0 ? smaller : one));
        const T surprise = v - mean.value;
        y = mean.value + read.own * surprise;
        return {surprise, read, absorb(mean, decay, k, v)};
    }

    // Takes `gradient` from the state after the token to the state before it.
    WKV4_INLINE TokenGradient retreat(Gradient& gradient, const Trace& trace, T dy) {
        const Shares &read = trace.read, &write = trace.write;
        const T d_lead = dy * trace.surprise * read.own * read.old;
        const T d_odds = gradient.mean * trace.surprise * write.own * write.old;
        const T d_decayed = gradient.log_weight * write.old - d_odds;
        const TokenGradient token{d_lead + d_odds + gradient.log_weight * write.own,
                                  dy * read.own + gradient.mean * write.own, d_lead, -d_decayed};
        gradient = {dy * read.old + gradient.mean * write.old, d_decayed - d_lead};
        return token;
    }

   private:
    WKV4_INLINE Shares divide(T own, T old) {
        const T inverse = 1 / (own + old);
        return {own * inverse, old * inverse};
    }
};
