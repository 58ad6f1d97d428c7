// Stands in for CUDA's headers: their types, intrinsics and launch.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "ptx.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

template <class T>
struct alignas(8) Two {
  T x, y;
};
template <class T>
struct alignas(16) Four {
  T x, y, z, w;
};
using float2 = Two<float>;
using int2 = Two<int>;
using uint2 = Two<uint32_t>;
using float4 = Four<float>;
using int4 = Four<int>;
using uint4 = Four<uint32_t>;
using __half2 = uint32_t;
using __nv_bfloat162 = uint32_t;

struct __half {
  uint16_t bits;
  explicit __half(float x) : bits(warps_on_cpu::bits_as<uint16_t>(_Float16(x))) {}
  explicit operator float() const { return warps_on_cpu::from_half(bits); }
};

struct __nv_bfloat16 {
  uint16_t bits;
  explicit __nv_bfloat16(float x) {
    const auto wide = warps_on_cpu::bits_as<uint32_t>(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return warps_on_cpu::from_bfloat16(bits); }
};

inline uint32_t __floats2half2_rn(float low, float high) {
  return __half(low).bits | uint32_t{__half(high).bits} << 16;
}
inline uint32_t __floats2bfloat162_rn(float low, float high) {
  return __nv_bfloat16(low).bits | uint32_t{__nv_bfloat16(high).bits} << 16;
}
inline float2 __half22float2(uint32_t pair) {
  return {warps_on_cpu::from_half(pair), warps_on_cpu::from_half(pair >> 16)};
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return a > b ? a : b;
}
template <class T>
T __ldg(const T* address) {
  warps_on_cpu::require(uintptr_t(address) % sizeof(T) == 0, "a global address is misaligned");
  return warps_on_cpu::fault ? T{} : *address;
}

template <class T>
T __ldcs(const T* address) {
  return __ldg(address);
}
template <class T>
void __stcg(T* address, T value) {
  *address = value;
}

inline void cudaGridDependencySynchronize() {}
inline void __nanosleep(unsigned) {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline int64_t __float2ll_rz(float x) {
  return fabsf(x) < 0x1p63f ? int64_t(x) : x > 0 ? INT64_MAX : INT64_MIN;
}
inline float __int_as_float(int x) { return warps_on_cpu::bits_as<float>(x); }
inline int __float_as_int(float x) { return warps_on_cpu::bits_as<int>(x); }
inline float __uint_as_float(uint32_t x) { return warps_on_cpu::bits_as<float>(x); }
inline uint32_t __float_as_uint(float x) { return warps_on_cpu::bits_as<uint32_t>(x); }
inline uint32_t atomicAdd(uint32_t* sum, uint32_t x) { return (*sum += x) - x; }
inline uint32_t atomicInc(uint32_t* count, uint32_t last) {
  return std::exchange(*count, *count >= last ? 0 : *count + 1);
}
inline void atomicMax(int* most, int x) { *most = max(*most, x); }
inline void atomicMin(unsigned* least, unsigned x) { *least = min(*least, x); }
inline void atomicAdd(float* sum, float x) { *sum += x; }
inline void atomicAdd(float2* sum, float2 x) { *sum = {sum->x + x.x, sum->y + x.y}; }
inline void atomicAdd(float4* sum, float4 x) {
  *sum = {sum->x + x.x, sum->y + x.y, sum->z + x.z, sum->w + x.w};
}

inline uint32_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - warps_on_cpu::shared;
}
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32u) >> 32;
}
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline void __vibmax_u16x2(uint32_t a, uint32_t b, bool* high, bool* low) {
  *high = a >> 16 >= b >> 16;
  *low = uint16_t(a) >= uint16_t(b);
}

namespace warps_on_cpu {

// Every lane's word. They stay valid until the warp's next collective.
[[gnu::noinline]] inline const uint32_t* gather(uint32_t word) {
  static uint32_t words[32];
  together(
      [](void* const* lanes) {
        for (int lane = 0; lane < 32; ++lane) words[lane] = *static_cast<uint32_t*>(lanes[lane]);
      },
      &word);
  return words;
}

}  // namespace warps_on_cpu

inline void __syncthreads() { warps_on_cpu::arrive_and_wait(0, blockDim.x); }
inline void __syncwarp() { warps_on_cpu::gather(0); }

inline bool __syncthreads_or(bool vote) {
  static bool any;
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}

template <class T>
T __shfl_sync(uint32_t, T value, int lane, int width = 32) {
  using namespace warps_on_cpu;
  const int source = threadIdx.x % 32 / width * width + (lane & (width - 1));
  return bits_as<T>(gather(bits_as<uint32_t>(value))[source]);
}
inline int64_t __shfl_sync(uint32_t lanes, int64_t value, int lane) {
  const uint32_t low = __shfl_sync(lanes, uint32_t(value), lane);
  return int64_t{__shfl_sync(lanes, int(value >> 32), lane)} << 32 | low;
}

namespace warps_on_cpu::ptx {

inline void movmatrix_sync_aligned_m8n8_trans_b16(uint32_t& to, uint32_t from) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto element = [&](int at) {
    return __shfl_sync(~0u, from, at * 4 + row / 2) >> row % 2 * 16;
  };
  const uint32_t low = element(column) & 0xffff;
  to = low | element(column + 1) << 16;
}

}  // namespace warps_on_cpu::ptx

template <class T>
T __shfl_xor_sync(uint32_t lanes, T value, int distance) {
  return __shfl_sync(lanes, value, threadIdx.x ^ distance);
}
template <class T>
T __shfl_up_sync(uint32_t lanes, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(lanes, value, lane < distance ? lane : lane - distance);
}
inline int __reduce_add_sync(uint32_t, uint32_t value) {
  const uint32_t* const words = warps_on_cpu::gather(value);
  uint32_t sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += words[lane];
  return sum;
}
inline int __reduce_max_sync(uint32_t, int value) {
  const auto* const words = reinterpret_cast<const int*>(warps_on_cpu::gather(value));
  for (int lane = 0; lane < 32; ++lane) value = max(value, words[lane]);
  return value;
}
inline int __reduce_min_sync(uint32_t lanes, int value) {
  return ~__reduce_max_sync(lanes, ~value);
}
inline uint32_t __ballot_sync(uint32_t lanes, bool vote) {
  return __reduce_add_sync(lanes, uint32_t{vote} << threadIdx.x % 32);
}
inline bool __any_sync(uint32_t lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }
inline bool __all_sync(uint32_t lanes, bool vote) { return __ballot_sync(lanes, vote) == lanes; }

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaLaunchAttributeProgrammaticStreamSerialization, cudaLaunchAttributeClusterDimension };

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  unsigned gridDim, blockDim, dynamicSmemBytes, numAttrs;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
};

inline const char* cudaGetErrorString(cudaError_t) { return warps_on_cpu::fault; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

// A small Hopper, whose memory is the host's. Each attribute's number is its value.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor = 9,
  cudaDevAttrComputeCapabilityMinor = 0,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 227 * 1024,
  cudaDevAttrMultiProcessorCount = 12,
};
enum { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };

struct cudaPointerAttributes {
  int type, device;
};

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute, cudaSuccess;
}
inline cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return attributes->type = cudaMemoryTypeDevice, cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t) {
  return std::memset(memory, byte, bytes), cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, int) {
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*function)(Params),
                               const Params& params) {
  using namespace warps_on_cpu;
  static void (*current)(Params);
  static Params arguments;
  current = function, arguments = params;
  kernel = [] { current(arguments); };
  fault = config->gridDim == 0 ? "the grid is empty" : nullptr;
  require(config->numAttrs < 2, "clusters are not simulated");
  shared_bytes = config->dynamicSmemBytes;
  gridDim.x = config->gridDim;
  blockDim.x = config->blockDim;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  return fault == nullptr ? cudaSuccess : cudaErrorLaunchFailure;
}
