// Every CUDA feature that the kernels use. Under a C++ compiler, the tests' host shim provides the same on a CPU.
#pragma once

#ifdef __CUDACC_RTC__  // NVRTC has no system headers.
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <stdint.h>
#endif

#ifdef __CUDACC__

// A kernel takes one struct, whose fields are pointers, int64_t and double: launch.py packs 8 bytes for each.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
// The same, with all the registers that so many blocks on a multiprocessor leave it. Otherwise the compiler may spill
// a few to fit one more block.
#define RESIDENT_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int64_t block_index() { return blockIdx.x; }
DEVICE void block_barrier() { __syncthreads(); }
DEVICE void warp_barrier() { __syncwarp(); }
// Makes the compiler read shared memory again rather than keep what it has read in registers.
DEVICE void forget_shared_reads() { __syncwarp(); }
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(0xffffffff, x, lanes); }
DEVICE uint32_t float_bits(float x) { return __float_as_uint(x); }
DEVICE float bits_float(uint32_t bits) { return __uint_as_float(bits); }

// Dynamic shared memory, of the size that the launch asked for.
DEVICE void* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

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

#else
#include "host_shim.h"
#define RESIDENT_KERNEL(threads, blocks) KERNEL(threads)
#endif
