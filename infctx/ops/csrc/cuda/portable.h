// All that the kernels ask of CUDA. Without nvcc, the tests' host shim provides the same, and runs them on a CPU.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__

#define KERNEL(threads) __global__ void __launch_bounds__(threads)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int64_t block_index() { return blockIdx.x; }
DEVICE void block_barrier() { __syncthreads(); }
// Makes the compiler read shared memory again rather than keep what it has read in registers.
DEVICE void forget_shared_reads() {
    __syncwarp();
}
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(0xffffffff, x, lanes); }
DEVICE uint32_t float_bits(float x) { return __float_as_uint(x); }
DEVICE float bits_float(uint32_t bits) { return __uint_as_float(bits); }

DEVICE float half_to_float(uint16_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

DEVICE uint16_t float_to_half(float x) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// These return CUDA's error code.
inline int select_device(int device) { return cudaSetDevice(device); }

template <class... Arguments>
int launch_kernel(void (*kernel)(Arguments...), unsigned blocks, int threads, void* stream, Arguments... arguments) {
    kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
    return cudaGetLastError();
}

inline const char* error_text(int code) { return cudaGetErrorString(static_cast<cudaError_t>(code)); }

#else
#include "host_shim.h"
#endif
