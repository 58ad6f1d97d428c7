// Stands in for what the Hopper kernels take from CUTLASS and the driver: barriers, TMA and wgmma.
//
// A load lands as early as it may, and a store or a product happens as late: when it is awaited. So
// a buffer that is handed back too soon shows as a wrong result.
#pragma once

#include <functional>
#include <vector>

#include "cuda.h"

#define __CUDA_ARCH__ 900
#define CUDART_VERSION 13000

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum CUtensorMapSwizzle {
  CU_TENSOR_MAP_SWIZZLE_32B = 32,
  CU_TENSOR_MAP_SWIZZLE_64B = 64,
  CU_TENSOR_MAP_SWIZZLE_128B = 128,
};
enum {
  cudaEnableDefault,
  CU_TENSOR_MAP_DATA_TYPE_UINT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
};

struct CUtensorMap {
  char* first;
  uint64_t sizes[5], strides[5];
  uint32_t box[5], row_bytes;
};

namespace warps_on_cpu {

inline CUresult encode_map(CUtensorMap* map, int, int rank, void* first, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t*, int,
                           CUtensorMapSwizzle swizzle, int, int) {
  *map = {static_cast<char*>(first), {}, {}, {}, swizzle};
  bool valid = rank == 5 && uintptr_t(first) % 16 == 0 && 2 * box[0] == swizzle;
  for (int axis = 0; axis < 5; ++axis) {
    map->sizes[axis] = sizes[axis], map->box[axis] = box[axis];
    map->strides[axis] = axis ? strides[axis - 1] : 2;
    valid &= sizes[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256;
    valid &= axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40);
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

inline char* swizzled(uint32_t address, uint32_t row_bytes) {
  return in_shared(address ^ (address / 128 % (row_bytes / 16) * 16), 2);
}

// Calls `visit(in_shared, in_global)` for each element of a box, with null for one outside the map.
template <class Visit>
void for_each_element(const CUtensorMap& map, const void* tile, const int (&at)[5], Visit visit) {
  uint32_t address = __cvta_generic_to_shared(tile);
  require(address % 128 == 0, "a tile is misaligned");
  for (uint32_t unit = 0; unit < map.box[2]; ++unit) {
    for (uint32_t row = 0; row < map.box[1]; ++row) {
      for (uint32_t column = 0; column < map.box[0]; ++column, address += 2) {
        const uint32_t within[] = {column, row, unit, 0, 0};
        uintptr_t global = uintptr_t(map.first);
        bool inside = true;
        for (int axis = 0; axis < 5; ++axis) {
          const uint64_t index = int64_t{at[axis]} + within[axis];
          inside &= index < map.sizes[axis];
          global += index * map.strides[axis];
        }
        visit(swizzled(address, map.row_bytes), inside ? reinterpret_cast<char*>(global) : nullptr);
      }
    }
  }
}

// Operations that happen when their group is awaited.
struct Deferred {
  std::vector<std::vector<std::function<void()>>> groups{1};

  void add(std::function<void()> operation) { groups.back().push_back(std::move(operation)); }
  void commit() { groups.emplace_back(); }
  void await(size_t pending) {
    for (; groups.size() > pending + 1; groups.erase(groups.begin())) {
      for (auto& operation : groups.front()) operation();
    }
  }
};

inline Deferred stores[kMaxThreads], products[kMaxThreads / 32];

struct alignas(8) MemoryBarrier {
  int32_t bytes;
  uint32_t count : 12, pending : 12, phase : 1;

  void init(int arrivals) { *this = {0, uint32_t(arrivals), uint32_t(arrivals), 0}; }
  void arrive() { arrive_and_expect_tx(0); }
  void arrive(int, bool is_due) { require(!is_due, "clusters are not simulated"); }
  void arrive_and_expect_tx(int more) {
    require(pending > 0, "a barrier has too many arrivals");
    --pending;
    complete(-more);
  }
  void complete(int done) {
    bytes -= done;
    if (pending == 0 && bytes == 0) pending = count, phase ^= 1;
  }
  bool test_wait(uint32_t parity) { return phase != parity; }
  void wait(uint32_t parity) {
    wait_until([=] { return phase != parity; });
  }
};

inline void complete(uint64_t* barrier, int bytes) {
  reinterpret_cast<MemoryBarrier*>(barrier)->complete(bytes);
}

enum class Major { K, MN };

template <float (*kWiden)(uint32_t), Major kMajor>
float element_of(uint64_t descriptor, int outer, int depth) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  const uint32_t row_bytes = 256 >> (descriptor >> 62), width = row_bytes / 2;
  const int row = kMajor == Major::K ? outer : depth, column = kMajor == Major::K ? depth : outer;
  const uint32_t address = field(0) + column / width * field(16) + row / 8 * field(32) +
                           row % 8 * row_bytes + column % width * 2;
  return kWiden(*reinterpret_cast<uint16_t*>(swizzled(address, row_bytes)));
}

inline float from_e4m3(uint32_t bits) {
  const float size = bits_as<float>((bits & 0x7f) << 20) * 0x1p120f;
  return (bits & 0x7f) == 0x7f ? NAN : bits & 0x80 ? -size : size;
}

// Codes lie along rows of memory: swizzled ones, or else rows of 16 bytes in matrices of eight.
inline float code_of(uint64_t descriptor, int row, int depth) {
  const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
  const uint32_t row_bytes = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  const uint32_t address = field(0) + depth / row_bytes * field(16) + row / 8 * field(32) +
                           row % 8 * row_bytes + depth % row_bytes;
  return from_e4m3(swizzled(address & ~1, row_bytes)[address % 2]);
}

// An FP8 product cuts its terms and its sum off 13 bits below the largest.
inline float coarse_sum(double sum, const double* a, const double* b) {
  double largest = std::abs(sum);
  for (int depth = 0; depth < 32; ++depth)
    largest = std::max(largest, std::abs(a[depth] * b[depth]));
  const double unit = largest > 0 ? std::ldexp(1., std::ilogb(largest) - 13) : 1;
  sum = std::trunc(sum / unit);
  for (int depth = 0; depth < 32; ++depth) sum += std::trunc(a[depth] * b[depth] / unit);
  return bits_as<double>(bits_as<uint64_t>(sum * unit) >> 39 << 39);
}

// A warp's 16 rows of one wgmma. The left operand is a descriptor, or else the words `a`.
template <float (*kWiden)(uint32_t), int kColumns, Major kLeft, Major kRight, int kBits = 16>
struct Wgmma {
  static constexpr int kDepth = 256 / kBits, kPerWord = 32 / kBits;

  struct Lane {
    uint64_t left, right;
    uint32_t a[4];
    float* sums;
    bool add;
  };

  template <class... Rest>
  static void fma(uint64_t left, uint64_t right, float& sums, Rest&&... rest) {
    issue({left, right, {}, &sums, bool((rest, ...))});
  }

  template <class... Rest>
  static void fma(uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint64_t right, float& sums,
                  Rest&&... rest) {
    issue({0, right, {a0, a1, a2, a3}, &sums, bool((rest, ...))});
  }

  [[gnu::noinline]] static void issue(Lane own) {
    together(
        [](void* const* operands) {
          std::vector<Lane> lanes;
          for (int i = 0; i < 32; ++i) lanes.push_back(*static_cast<Lane*>(operands[i]));
          const int warp = threadIdx.x / 32;
          products[warp].add([=] { run(lanes, warp % 4 * 16); });
        },
        &own);
  }

  static void run(const std::vector<Lane>& lanes, int first_row) {
    const Lane& any = lanes[0];
    constexpr auto left_of = kBits == 8 ? code_of : element_of<kWiden, kLeft>;
    constexpr auto right_of = kBits == 8 ? code_of : element_of<kWiden, kRight>;
    double a[16][kDepth], b[kColumns][kDepth];
    for (int depth = 0; depth < kDepth; ++depth) {
      for (int row = 0; row < 16; ++row) {
        const int index = depth / kPerWord;
        const uint32_t word = lanes[row % 8 * 4 + index % 4].a[row / 8 + index / 4 * 2];
        a[row][depth] = any.left ? left_of(any.left, first_row + row, depth)
                                 : kWiden(word >> depth % kPerWord * kBits);
      }
      for (int n = 0; n < kColumns; ++n) b[n][depth] = right_of(any.right, n, depth);
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < kColumns / 2; ++i) {
        const int row = lane / 4 + i % 4 / 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        float& sum = lanes[lane].sums[i];
        sum = (kBits == 8 ? coarse_sum : truncated_sum<16>)(any.add ? sum : 0.f, a[row], b[column]);
      }
    }
  }
};

template <int kCount>
void store_matrices(void* const* lanes) {
  for (int i = 0; i < kCount * 32; ++i) {
    const uint32_t address = static_cast<Matrices*>(lanes[i / 4])->address;
    std::memcpy(in_shared(address, 16) + i % 4 * 4,
                static_cast<Matrices*>(lanes[i % 32])->words[i / 32], 4);
  }
}

namespace ptx {

inline void mbarrier_arrive_shared_b64(int lane, int own, uint32_t address) {
  if (lane == own) reinterpret_cast<MemoryBarrier*>(in_shared(address, 8))->arrive();
}

inline void bar_arrive(int own, int last, int barrier, int count) {
  if (own == last) arrive(barrier, count);
}

inline void cp_reduce_async_bulk_global_shared_cta_bulk_group_add_f32(void* to, uint32_t from,
                                                                      int bytes) {
  require(bytes > 0 && (uintptr_t(to) | from | bytes) % 16 == 0, "a bulk copy is misaligned");
  stores[threadIdx.x].add([=] {
    for (int i = 0; i < bytes / 4; ++i) {
      static_cast<float*>(to)[i] += *reinterpret_cast<float*>(in_shared(from + 4 * i, 4));
    }
  });
}

inline void st_async_weak_shared_cluster_mbarrier_complete_tx_bytes_v4_f32(...) { std::abort(); }

inline void cvt_rn_satfinite_e4m3x2_f32(uint16_t& pair, float high, float low) {
  const auto code = [](float x) -> uint32_t {
    if (x != x) return 0x7f;
    const float size = std::min(std::abs(x), 448.f);
    const int exponent = std::ilogb(std::max(size, 0x1p-6f));
    return std::signbit(x) << 7 | 8 * (exponent + 6) + std::lrint(std::ldexp(size, 3 - exponent));
  };
  pair = code(high) << 8 | code(low);
}

inline void cvt_rn_relu_f16x2_f32(uint32_t& pair, float high, float low) {
  const auto half = [](float x) { return x != x ? 0x7fff : __half(x > 0 ? x : 0.f).bits; };
  pair = half(high) << 16 | half(low);
}

inline void mov_b32(uint32_t& word, uint16_t low, uint16_t high) { word = high << 16 | low; }

inline void cp_async_bulk_wait_group() { stores[threadIdx.x].await(0); }

inline void cp_async_ca_shared_global(uint32_t to, const void* from) {
  std::memcpy(in_shared(to, 4), from, 4);
}
inline void cp_async_mbarrier_arrive_shared_b64(uint32_t) {}

inline void red_global_add_v2_f32(void* sums, float x, float y, bool is_wanted) {
  if (is_wanted) atomicAdd(static_cast<float2*>(sums), {x, y});
}
inline void red_global_add_v4_f32(void* sums, float x, float y, float z, float w) {
  atomicAdd(static_cast<float4*>(sums), {x, y, z, w});
}

}  // namespace ptx
}  // namespace warps_on_cpu

using PFN_cuTensorMapEncodeTiled_v12000 = decltype(&warps_on_cpu::encode_map);

inline void cudaGetDriverEntryPointByVersion(const char*, void** function, int, int) {
  *function = reinterpret_cast<void*>(warps_on_cpu::encode_map);
}

namespace cuda {

enum { memory_order_relaxed, memory_order_acquire, memory_order_release, thread_scope_device };

template <class T, int kScope>
struct atomic_ref {
  T& value;

  explicit atomic_ref(T& value) : value(value) {}
  void store(T stored, int) const { value = stored; }
  // Blocks run one after another, so a second look at a flag finds nothing new.
  T load(int) const {
    static std::pair<const T*, int> looks[warps_on_cpu::kMaxThreads];
    auto& [last, count] = looks[threadIdx.x];
    count = last == &value && value == 0 ? count + 1 : 0, last = &value;
    if (count > 1000) warps_on_cpu::wait_until([] { return false; });
    return value;
  }
};

}  // namespace cuda

namespace cutlass {

struct half_t : __half {
  using __half::__half;
};
struct bfloat16_t : __nv_bfloat16 {
  using __nv_bfloat16::__nv_bfloat16;
};

struct FastDivmod {
  int divisor = 1;

  FastDivmod() = default;
  FastDivmod(int divisor) : divisor(divisor) {
    if (divisor < 1) std::abort();
  }
  operator int() const { return divisor; }
  int divide(int dividend) const {
    warps_on_cpu::require(dividend >= 0, "a dividend is negative");
    return dividend / divisor;
  }
};

namespace arch {

using ClusterTransactionBarrier = warps_on_cpu::MemoryBarrier;
enum class ReservedNamedBarriers { FirstUserBarrier = 8 };

struct NamedBarrier {
  static void sync(int count, int index) { warps_on_cpu::arrive_and_wait(index + 8, count); }
  static void arrive(int count, int index) { warps_on_cpu::arrive(index + 8, count); }
};

inline void fence_barrier_init() {}
inline void fence_view_async_shared() {}
template <int kRegisters>
void warpgroup_reg_alloc() {}
template <int kRegisters>
void warpgroup_reg_dealloc() {}

}  // namespace arch
}  // namespace cutlass

namespace cute {

using uint128_t = uint4;
using warps_on_cpu::complete, warps_on_cpu::products, warps_on_cpu::stores;

namespace TMA {
enum class CacheHintSm90 { EVICT_NORMAL, EVICT_FIRST };
}

inline uint32_t cast_smem_ptr_to_uint(const void* at) { return __cvta_generic_to_shared(at); }
inline bool elect_one_sync() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline void prefetch_tma_descriptor(const CUtensorMap*) {}
inline void tma_store_arrive() { stores[threadIdx.x].commit(); }
template <int kPending>
void tma_store_wait() {
  stores[threadIdx.x].await(kPending);
}

template <class T>
void warpgroup_fence_operand(T&) {}
inline void warpgroup_arrive() {}
inline void warpgroup_commit_batch() {
  warps_on_cpu::together([](void* const*) { products[threadIdx.x / 32].commit(); }, nullptr);
}
template <int kPending>
void warpgroup_wait() {
  warps_on_cpu::together([](void* const*) { products[threadIdx.x / 32].await(kPending); }, nullptr);
}

struct SM90_TMA_LOAD_5D {
  template <class... Position>
  static void copy(const CUtensorMap* map, uint64_t* barrier, uint64_t, void* to, Position... at) {
    warps_on_cpu::for_each_element(*map, to, {at...}, [](char* shared, char* global) {
      global ? std::memcpy(shared, global, 2) : std::memset(shared, 0, 2);
    });
    complete(barrier, 2 * map->box[0] * map->box[1] * map->box[2]);
  }

  struct PREFETCH {
    static void copy(...) {}
  };
};

// No launch with clusters gets as far as these.
inline void cluster_sync() { std::abort(); }
inline void cluster_arrive_relaxed() { std::abort(); }
inline void cluster_wait() { std::abort(); }
inline uint32_t set_block_rank(uint32_t, int) { std::abort(); }
inline void store_shared_remote(...) { std::abort(); }
struct SM90_TMA_LOAD_MULTICAST_5D {
  static void copy(...) { std::abort(); }
};

struct SM90_TMA_STORE_5D {
  template <class... Position>
  static void copy(const CUtensorMap* map, const void* from, Position... at) {
    stores[threadIdx.x].add([=] {
      warps_on_cpu::for_each_element(*map, from, {at...}, [](char* shared, char* global) {
        if (global) std::memcpy(global, shared, 2);
      });
    });
  }
};

struct SM90_BULK_COPY_G2S {
  static void copy(const void* from, uint64_t* barrier, void* to, int bytes) {
    warps_on_cpu::require(bytes > 0 && (uintptr_t(to) | uintptr_t(from) | bytes) % 16 == 0,
                          "a bulk copy is misaligned");
    std::memcpy(to, from, bytes);
    complete(barrier, bytes);
  }
};

struct SM90_BULK_COPY_S2G {
  static void copy(const void* from, void* to, int bytes) {
    warps_on_cpu::require(bytes > 0 && (uintptr_t(to) | uintptr_t(from) | bytes) % 16 == 0,
                          "a bulk copy is misaligned");
    stores[threadIdx.x].add([=] { std::memcpy(to, from, bytes); });
  }
};

template <bool kTransposed>
struct LoadMatrices {
  static void copy(const uint128_t& from, uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
    warps_on_cpu::ldmatrix<kTransposed>(a, b, c, d, cast_smem_ptr_to_uint(&from));
  }
};
using SM75_U32x4_LDSM_N = LoadMatrices<false>;
using SM75_U16x8_LDSM_T = LoadMatrices<true>;

struct SM90_U32x4_STSM_N {
  static void copy(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint128_t& to) {
    warps_on_cpu::Matrices own{{&a, &b, &c, &d}, cast_smem_ptr_to_uint(&to)};
    warps_on_cpu::together(warps_on_cpu::store_matrices<4>, &own);
  }
};

struct SM90_U32x2_STSM_N {
  static void copy(uint32_t a, uint32_t b, uint128_t& to) {
    warps_on_cpu::Matrices own{{&a, &b}, cast_smem_ptr_to_uint(&to)};
    warps_on_cpu::together(warps_on_cpu::store_matrices<2>, &own);
  }
};

namespace SM90::GMMA {

using warps_on_cpu::Major;
enum class LayoutType { B128 = 1, B64, B32 };
enum ScaleOut { kZero, kOne };

#define WGMMA(columns, types, widen)                                    \
  template <Major kLeft, Major kRight>                                  \
  using MMA_64x##columns##x16_##types##_SS =                            \
      warps_on_cpu::Wgmma<warps_on_cpu::widen, columns, kLeft, kRight>; \
  template <Major kLeft, Major kRight>                                  \
  using MMA_64x##columns##x16_##types##_RS = MMA_64x##columns##x16_##types##_SS<kLeft, kRight>;
#define WIDTH(n) WGMMA(n, F32F16F16, from_half) WGMMA(n, F32BF16BF16, from_bfloat16)
// clang-format off
WIDTH(16) WIDTH(24) WIDTH(32) WIDTH(40) WIDTH(48) WIDTH(64) WIDTH(80) WIDTH(96) WIDTH(128)
WIDTH(192) WIDTH(256)
// clang-format on

#define CODES(columns)                                                              \
  template <class = void>                                                           \
  using MMA_64x##columns##x32_F32E4M3E4M3_SS_TN =                                   \
      warps_on_cpu::Wgmma<warps_on_cpu::from_e4m3, columns, Major::K, Major::K, 8>; \
  template <class = void>                                                           \
  using MMA_64x##columns##x32_F32E4M3E4M3_RS_TN = MMA_64x##columns##x32_F32E4M3E4M3_SS_TN<>;
    // clang-format off
CODES(8) CODES(64) CODES(128) CODES(192) CODES(256)
// clang-format on

}  // namespace SM90::GMMA
}  // namespace cute
