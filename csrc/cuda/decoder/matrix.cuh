// Small matrices spread over a team. In each 8x8 block, a lane holds columns 2 * (lane % 4) and the
// next of row lane / 4.
#pragma once

#include <type_traits>

#include "numbers.cuh"

namespace fmha::decoder {

FMHA_DEVICE int fragment_row() { return team_lane() / 4; }
FMHA_DEVICE int fragment_column() { return team_lane() % 4 * 2; }

// Over the four lanes that hold one row.
FMHA_DEVICE float row_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}

FMHA_DEVICE float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Four 8x8 blocks of 16-bit items from shared memory. Lane 8 * i + r gives the `offset` of row r
// of block i.
template <bool kTransposed>
FMHA_DEVICE void load_blocks(Pair (&blocks)[4], const char* base, int offset) {
#if FMHA_PTX_ARCH >= 750
  const uint32_t address = __cvta_generic_to_shared(base) + offset;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(address));
  }
#else
  const int row = fragment_row(), column = fragment_column();
  FMHA_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto items = [&](int r) {
      return reinterpret_cast<const uint16_t*>(base + shuffle(offset, 8 * i + r));
    };
    if constexpr (kTransposed) {
      const uint16_t first = items(column)[row];
      blocks[i] = low_halves(first, items(column + 1)[row]);
    } else {
      const uint16_t* own = items(row);
      blocks[i] = low_halves(own[column], own[column + 1]);
    }
  }
#endif
}

// sum (16x8) += a (16x16) * transpose(b) (b is 8x16). The blocks of `a` go down, then across.
template <class T>
FMHA_DEVICE void multiply_blocks(float (&sum)[4], const Pair (&a)[4], Pair b0, Pair b1) {
#if FMHA_PTX_ARCH >= 800
#define FMHA_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Float16>) {
    FMHA_MMA("f16");
  } else {
    FMHA_MMA("bf16");
  }
#undef FMHA_MMA
#else
  FMHA_NO_UNROLL
  for (int holder = 0; holder < 4; ++holder) {
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      Pair rows[2], columns[2];
      FMHA_UNROLL
      for (int i = 0; i < 2; ++i) {
        rows[i] = shuffle(a[2 * half + i], fragment_row() * 4 + holder);
        columns[i] = shuffle(half ? b1 : b0, (fragment_column() + i) * 4 + holder);
      }
      FMHA_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pair x = rows[i / 2], y = columns[i % 2];
        sum[i] += T::widen(x) * T::widen(y) + T::widen(x >> 16) * T::widen(y >> 16);
      }
    }
  }
#endif
}

}  // namespace fmha::decoder
