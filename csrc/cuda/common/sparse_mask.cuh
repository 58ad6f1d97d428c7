// A dense mask, packed into bits, and key ranges for each query: either, both or neither.
//
// Positions count within the sequence. What is said about entries past its end is arbitrary, so
// these answers are always combined with those of the BandMask.
#pragma once

#include "cuda/common/live_tiles.cuh"
#include "cuda/common/mask.cuh"

namespace fmha {

struct SparseMask {
  static constexpr int kCell = 64;

  Sequences call;
  const Site& site;

  FMHA_HOST_DEVICE static bool present(const fmha_buffers& buffers) {
    return buffers.cells != nullptr || buffers.range_start != nullptr;
  }

  // For one thread. The ranges are not empty, lie in the sequence, and are at most a tile long.
  template <int kQueries, int kKeys>
  FMHA_DEVICE uint32_t kind(Range queries, Range keys) const {
    const Range rows = tiles_over<kCell>(query_rows(queries));
    const uint32_t dense = dense_kind<kQueries, kKeys>(rows, tiles_over<kCell>(key_rows(keys)));
    const uint32_t ranged = ranges_kind(rows, key_rows(keys));
    return (dense & ranged & kSomeVisible) | ((dense | ranged) & kSomeHidden);
  }

  // Narrows `keys` to a run that holds all those visible to `queries`, which is not empty.
  FMHA_DEVICE Range seen_keys(Range queries, Range keys) const {
    if (call.buffers.range_start == nullptr) return keys;
    const Range rows = tiles_over<kCell>(query_rows(queries));
    const int count = call.problem.range_count;
    Range hull{BandMask::kUnbounded, 0};
    FMHA_NO_UNROLL
    for (int i = rows.begin * count; i < rows.end * count; ++i) {
      const int4 bound = __ldg(bounds() + i);
      if (bound.x < bound.y) hull = {min(hull.begin, bound.x), max(hull.end, bound.y)};
    }
    const int start = site.sequence.keys.start;
    return intersect(keys, {max(hull.begin, 0) - start, hull.end - start});
  }

  // Likewise for the queries that see any of `keys`.
  FMHA_DEVICE Range seeing_queries(Range keys, Range queries) const {
    if (call.buffers.range_start == nullptr) return queries;
    const int2* const reach = reinterpret_cast<const int2*>(call.buffers.range_reach +
                                                            site.offset(call.problem.range_reach));
    const Range columns = tiles_over<kCell>(key_rows(keys));
    Range hull{BandMask::kUnbounded / kCell, 0};
    FMHA_NO_UNROLL
    for (int column = columns.begin; column < columns.end; ++column) {
      const int2 cells = __ldg(reach + column);
      if (cells.x < cells.y) hull = {min(hull.begin, cells.x), max(hull.end, cells.y)};
    }
    const int start = site.sequence.queries.start;
    return intersect(queries, {hull.begin * kCell - start, hull.end * kCell - start});
  }

  // A lane's words of the dense mask for one fragment, as loaded, and those to their right. Without
  // such a mask, the starts and the ends of the first ranges of the queries that it answers for.
  struct Words {
    uint32_t own[2] = {~0u, ~0u};
    uint32_t next[2] = {~0u, ~0u};
  };

  // A lane's two rows of the dense mask, for a warp that fetches tile after tile of them.
  struct Strip {
    const uint32_t* words[2];
    const int32_t* slots[2];  // Of a pool.
    int first_query, first_key;
  };

  FMHA_DEVICE Strip strip(int query) const {
    Strip strip{{}, {}, site.sequence.queries.start + query, site.sequence.keys.start};
    if (call.buffers.cells == nullptr) return strip;
    const int row = strip.first_query + lane_row();
    if (call.buffers.slots == nullptr) {
      const BitMatrix bits = bit_matrix</*kTransposed=*/false>();
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) strip.words[r] = bits.first_word(row + 8 * r);
    } else {
      const Pool cells = pool</*kTransposed=*/false>();
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        strip.words[r] = cells.in_first_slot(row + 8 * r);
        strip.slots[r] = cells.slots_of(row + 8 * r);
      }
    }
    return strip;
  }

  // Those of a mask without cells serve all of the strip's tiles.
  FMHA_DEVICE Words fetch_first(const Strip& strip) const {
    return call.buffers.cells ? Words{} : fetch_ranges</*kTransposed=*/false>(strip.first_query);
  }

  // Renews the words for the tile at `key`. It has few branches, since a main loop waits for it.
  template <int kColumns>
  FMHA_DEVICE void fetch_next(Words& words, const Strip& strip, int key, bool is_partial) const {
    if (!(is_partial & (call.buffers.cells != nullptr))) return;
    const bool is_pool = call.buffers.slots != nullptr;
    const auto load = [&](uint32_t (&loaded)[2], uint32_t index) {
      const uint32_t cell = min(index / 2, (call.problem.keys - 1u) / kCell);
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        const uint32_t place = is_pool ? __ldg(indexed(strip.slots[r], cell)) : cell;
        loaded[r] = __ldg(indexed(strip.words[r] + index % 2, place, is_pool ? 2 * kCell : 2));
      }
    };
    const int column = strip.first_key + key;
    load(words.own, own_index<kColumns>(column));
    if (FMHA_RARELY(column % 32 != 0)) load(words.next, own_index<kColumns>(column) + 1);
  }

  // For a whole warp. Rows are queries or, if kTransposed, keys.
  template <int kColumns, bool kTransposed = false>
  FMHA_DEVICE KeepBits<kColumns> keep_bits(int row, int column) const {
    to_tensor_rows<kTransposed>(row, column);
    return bits_at<kColumns, kTransposed>(row, column, fetch<kColumns, kTransposed>(row, column));
  }

  template <int kColumns>
  FMHA_DEVICE KeepBits<kColumns> keep_bits(const Strip& strip, int key,
                                           const Words& fetched) const {
    return bits_at<kColumns, /*kTransposed=*/false>(strip.first_query, strip.first_key + key,
                                                    fetched);
  }

  // For a whole warp: starts the bits of kRows rows on their way into the L2 cache.
  template <int kRows, bool kTransposed = false>
  FMHA_DEVICE void prefetch(int row, int column) const {
    if (call.buffers.cells == nullptr) return;
    to_tensor_rows<kTransposed>(row, column);
    if (call.buffers.slots != nullptr) {
      // A line has 16 rows of a cell. The slots are read, so they reach the L1 cache.
      const int line = lane_index() / 2 % ceil_div(kRows, 16);
      prefetch_line(pool<kTransposed>().word(row + 16 * line, column / 32 + lane_index() % 2 * 2));
      return;
    }
    const BitMatrix bits = bit_matrix<kTransposed>();
    FMHA_NO_UNROLL
    for (int own = lane_index(); own < kRows; own += kWarpSize) {
      prefetch_line(bits.word(row + own, column / 32));
    }
  }

 private:
  // From here on, positions are rows of the tensors.
  struct BitMatrix {
    const uint32_t* words;
    int row_stride, rows, row_words;

    FMHA_DEVICE const uint32_t* first_word(int row) const {
      return indexed(words, min(row, rows - 1), row_stride);
    }

    FMHA_DEVICE const uint32_t* word(int row, int index) const {
      return indexed(indexed(words, min(index, row_words - 1)), min(row, rows - 1), row_stride);
    }
  };

  // The same matrix, of which each cell lies in a slot.
  struct Pool {
    const uint32_t* words;
    const int32_t* slots;
    int row_stride, column_stride, rows, columns;

    FMHA_DEVICE const uint32_t* in_first_slot(uint32_t row) const {
      return words + row % kCell * 2;
    }

    FMHA_DEVICE const int32_t* slots_of(int row) const {
      return indexed(slots, min(row, rows - 1) / uint32_t{kCell}, row_stride);
    }

    FMHA_DEVICE const uint32_t* word(int row, uint32_t index) const {
      const uint32_t cell_column = min(int(index) * 32, columns - 1) / uint32_t{kCell};
      const int slot = __ldg(indexed(slots_of(row), cell_column, column_stride));
      return indexed(in_first_slot(row) + index % 2, slot, 2 * kCell);
    }
  };

  FMHA_DEVICE static int own_word() { return lane_index() % 4; }

  template <int kColumns>
  FMHA_DEVICE static int own_index(int column) {
    static_assert(kColumns <= 128, "each lane of a quad fetches one word of its rows");
    return (column >> 5) + min(own_word(), (kColumns - 1) / 32);
  }

  template <int kColumns, bool kTransposed>
  FMHA_DEVICE Words fetch(int row, int column) const {
    if (call.buffers.cells == nullptr) return fetch_ranges<kTransposed>(kTransposed ? column : row);
    Words words;
    const int index = own_index<kColumns>(column);
    const auto load = [&](const auto& bits) {
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int own_row = row + lane_row() + 8 * r;
        words.own[r] = __ldg(bits.word(own_row, index));
        if (column % 32 != 0) words.next[r] = __ldg(bits.word(own_row, index + 1));
      }
    };
    call.buffers.slots == nullptr ? load(bit_matrix<kTransposed>()) : load(pool<kTransposed>());
    return words;
  }

  template <int kColumns, bool kTransposed>
  FMHA_DEVICE KeepBits<kColumns> bits_at(int row, int column, const Words& fetched) const {
    uint32_t words[2];
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) words[r] = __funnelshift_r(fetched.own[r], fetched.next[r], column);
    if (call.buffers.range_start != nullptr) {
      const bool is_alone = call.buffers.cells == nullptr;
      if (is_alone) words[0] = words[1] = ~0u;
      if constexpr (kTransposed) {
        transposed_range_words<kColumns>(words, row, column, fetched, is_alone);
      } else {
        const uint2 seen = range_words</*kApart=*/8>(row + lane_row(), column + own_word() * 32,
                                                     fetched, is_alone);
        words[0] &= seen.x;
        words[1] &= seen.y;
      }
    }
    return own_bits<kColumns>(words);
  }

  template <bool kTransposed>
  FMHA_DEVICE Words fetch_ranges(int query) const {
    Words words;
    if (call.buffers.range_start == nullptr) return words;
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int64_t first =
          first_range(query + (kTransposed ? lane_index() + 32 * r : lane_row() + 8 * r));
      words.own[r] = __ldg(call.buffers.range_start + first);
      words.next[r] = __ldg(call.buffers.range_end + first);
    }
    return words;
  }

  template <bool kTransposed>
  FMHA_DEVICE void to_tensor_rows(int& row, int& column) const {
    row += kTransposed ? site.sequence.keys.start : site.sequence.queries.start;
    column += kTransposed ? site.sequence.queries.start : site.sequence.keys.start;
  }

  FMHA_DEVICE Range query_rows(Range queries) const {
    return {queries.begin + site.sequence.queries.start, queries.end + site.sequence.queries.start};
  }

  FMHA_DEVICE Range key_rows(Range keys) const {
    return {keys.begin + site.sequence.keys.start, keys.end + site.sequence.keys.start};
  }

  FMHA_DEVICE const int4* bounds() const {
    return reinterpret_cast<const int4*>(call.buffers.range_bounds +
                                         site.offset(call.problem.range_bounds));
  }

  template <bool kTransposed>
  FMHA_DEVICE BitMatrix bit_matrix() const {
    const fmha_problem& p = call.problem;
    if constexpr (kTransposed) {
      return {call.buffers.by_key + site.offset(p.by_key), int(p.by_key.row), p.keys,
              p.by_query.row == 0 ? 1 : ceil_div(p.queries, 128) * 4};
    } else {
      return {call.buffers.by_query + site.offset(p.by_query), int(p.by_query.row), p.queries,
              ceil_div(p.keys, 128) * 4};
    }
  }

  template <bool kTransposed>
  FMHA_DEVICE Pool pool() const {
    const fmha_problem& p = call.problem;
    const int32_t* const slots = call.buffers.slots + site.offset(p.slots);
    if constexpr (kTransposed) {
      return {call.buffers.by_key, slots, 1, int(p.slots.row), p.keys, p.queries};
    } else {
      return {call.buffers.by_query, slots, int(p.slots.row), 1, p.queries, p.keys};
    }
  }

  // A fixed count of loads, some repeated, are all in flight at once.
  template <int kQueries, int kKeys>
  FMHA_DEVICE uint32_t dense_kind(Range rows, Range columns) const {
    if (call.buffers.cells == nullptr) return kSomeVisible;
    const uint8_t* const cells = call.buffers.cells + site.offset(call.problem.cells);
    uint32_t kind = 0;
    FMHA_UNROLL
    for (int r = 0; r <= ceil_div(kQueries, kCell); ++r) {
      const uint8_t* const row = cells + min(rows.begin + r, rows.end - 1) * call.problem.cells.row;
      FMHA_UNROLL
      for (int c = 0; c <= ceil_div(kKeys, kCell); ++c) {
        kind |= __ldg(row + min(columns.begin + c, columns.end - 1));
      }
    }
    return kind;
  }

  FMHA_DEVICE uint32_t ranges_kind(Range rows, Range keys) const {
    if (call.buffers.range_start == nullptr) return kSomeVisible;
    const int count = call.problem.range_count;
    uint32_t kind = 0;
    FMHA_NO_UNROLL
    for (int row = rows.begin; row < rows.end; ++row) {
      bool full = false;
      FMHA_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const int4 bound = __ldg(bounds() + row * count + i);
        if (bound.x < keys.end && keys.begin < bound.y) kind |= kSomeVisible;
        full |= bound.z <= keys.begin && keys.end <= bound.w;
      }
      if (!full) kind |= kSomeHidden;
    }
    return kind;
  }

  FMHA_DEVICE int64_t first_range(int query) const {
    const fmha_problem& problem = call.problem;
    const uint32_t row = min(query, problem.queries - 1);
    return site.offset(problem.ranges) + row * problem.ranges.row;
  }

  // Which of the 32 keys from `key` lie in a range.
  FMHA_DEVICE static uint32_t range_bits(int start, int end, int key) {
    return bits_between(max(start, 0) - key, max(end, 0) - key);
  }

  // The same for all ranges of two queries, of which the first may have been fetched.
  template <int kApart>
  FMHA_DEVICE uint2 range_words(int query, int key, const Words& first, bool has_first) const {
    uint32_t seen[2];
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r)
      seen[r] = has_first ? range_bits(first.own[r], first.next[r], key) : 0;
    FMHA_NO_UNROLL
    for (int i = has_first; i < call.problem.range_count; ++i) {
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int64_t index = first_range(query + r * kApart) + i;
        seen[r] |= range_bits(__ldg(call.buffers.range_start + index),
                              __ldg(call.buffers.range_end + index), key);
      }
    }
    return {seen[0], seen[1]};
  }

  // Each lane answers for two of 64 queries and the 16 keys, and the warp transposes the bits.
  template <int kColumns>
  FMHA_DEVICE void transposed_range_words(uint32_t (&words)[2], int key, int query,
                                          const Words& first, bool has_first) const {
    FMHA_UNROLL
    for (int half = 0; half < ceil_div(kColumns, 64); ++half) {
      const uint2 seen = range_words</*kApart=*/32>(query + 64 * half + lane_index(), key, first,
                                                    has_first && half == 0);
      uint32_t bits = __byte_perm(seen.x, seen.y, 0x5410);
      FMHA_UNROLL
      for (int distance = 16; distance > 0; distance /= 2) {
        const uint32_t low = ~0u / ((1u << distance) + 1);  // Alternate runs of that many bits.
        const uint32_t other = __shfl_xor_sync(kAllLanes, bits, distance);
        bits = lane_index() & distance ? (bits & ~low) | (other >> distance & low)
                                       : (bits & low) | (other << distance & ~low);
      }
      FMHA_UNROLL
      for (int r = 0; r < 2; ++r) {
        const uint32_t word =
            __shfl_sync(kAllLanes, bits, own_word() % 2 * 16 + lane_row() + 8 * r);
        if (own_word() / 2 == half) words[r] &= word;
      }
    }
  }

  // A lane owns two bits of each byte. One multiplication gathers a word's eight in its top byte.
  template <int kColumns>
  FMHA_DEVICE static KeepBits<kColumns> own_bits(const uint32_t (&words)[2]) {
    KeepBits<kColumns> keep{};
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      FMHA_UNROLL
      for (int index = 0; index < ceil_div(kColumns, 32); ++index) {
        const uint32_t word = __shfl_sync(kAllLanes, words[r], index, 4);
        const uint32_t gathered = (word >> lane_column() & 0x03030303) * 0x01041040;
        keep.rows[r][0] = __byte_perm(keep.rows[r][0], gathered, 0x3210 | 7 << 4 * index);
      }
    }
    return keep;
  }
};

}  // namespace fmha
