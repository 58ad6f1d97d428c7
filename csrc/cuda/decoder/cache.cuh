// The way of keys and values from the cache, through shared memory, to the operands of a product.
#pragma once

#include "broken.cuh"
#include "matrix.cuh"

namespace fmha::decoder {

// The keys, or the values, that one team copies at a time.
template <class C>
struct alignas(128) Slab {
  char codes[kTeamKeys * C::kRowBytes];

  // Chunks are permuted within a row, so that a column of eight of them covers every bank.
  // Offsets combine by exclusive or, where their keys and their bytes have no bit in common.
  static FMHA_DEVICE int offset(int key, int byte) {
    constexpr int kSpread = C::kChunks < 8 ? C::kChunks : 8;
    return key * C::kRowBytes + (byte ^ (key / (8 / kSpread) % kSpread * 16));
  }

  // Chunks `chunk` and `chunk + 1` of the first eight keys, then of the last eight.
  template <bool kTransposed>
  FMHA_DEVICE void load(Pair (&blocks)[4], int chunk) const {
    const int lane = team_lane();
    const int own = offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16);
    load_blocks<kTransposed>(blocks, codes, own ^ offset(0, chunk * 16));
  }
};

template <class C, bool = C::kQuantized>
struct KeysAndValues {
  Slab<C> keys, values;
};

template <class C>
struct KeysAndValues<C, true> {
  Slab<C> keys, values;
  uint32_t coefficients[2 * kTeamKeys];  // The keys', then the values'.
};

// Turns the words of a slab into operands, given the coefficient words of the rows that their
// halves come from.
template <class C>
struct Dequantizer {
  Pair scales = 0, shifts = 0;

  FMHA_DEVICE Dequantizer(const KeysAndValues<C>& data, int first, int second) {
    if constexpr (C::kQuantized) {
      scales = low_halves(data.coefficients[first], data.coefficients[second]);
      shifts = high_halves(data.coefficients[first], data.coefficients[second]);
    }
  }

  FMHA_DEVICE Pair operator()(uint32_t word, int index) const {
    if constexpr (C::kQuantized)
      word = Float16::multiply_add(C::Format::codes(word, index), scales, shifts);
    return word;
  }
};

FMHA_DEVICE const char* rows_of(const void* base, const fmha_decode_strides& strides,
                                const Sequence& sequence, int group) {
  return static_cast<const char*>(base) + sequence.batch * strides.batch + group * strides.group;
}

FMHA_DEVICE int paged_row(const Params& p, int page, int in_page) {
  return KeySource::paged_row(page, in_page, p.page_size, p.by_page_size.quotient(p.keys));
}

// Starts the tile at the beginning of `range` on its way to L2. That changes no result, so it may
// be done early. Half of the block takes the keys, and half the values.
template <class C>
FMHA_DEVICE void prefetch_tile(const Params& p, const Sequence& sequence, int group, Range range) {
  int row = range.begin + threadIdx.x % C::kTileKeys;
  if (row >= range.end) return;
  if (p.buffers.pages) {
    const int32_t* table = key_source(p).table(sequence.index, p.table_width);
    row = paged_row(p, load_word<true>(table + p.by_page_size.quotient(row)),
                    p.by_page_size.remainder(row));
  }
  const char* from = threadIdx.x < C::kTileKeys
                         ? rows_of(p.buffers.k, p.k, sequence, group) + row * p.k.row
                         : rows_of(p.buffers.v, p.v, sequence, group) + row * p.v.row;
  prefetch_into_l2<C::kRowBytes>(from, 2 * p.head_dim / C::kPerHalf);
}

// Copies a team's keys of one tile after another. Positions from `range.end` on become zeros.
template <class C>
class CacheReader {
 public:
  FMHA_DEVICE CacheReader(const Params& p, const Sequence& sequence, int group, Range range)
      : p_(p),
        position_(range.begin + team_index() * kTeamKeys + team_lane() % kTeamKeys),
        end_(range.end) {
    const fmha_decode_buffers& b = p.buffers;
    const auto head = [&](const void* base, const fmha_decode_strides& strides) {
      return rows_of(base, strides, sequence, group);
    };
    keys_ = settled(head(b.k, p.k) + column_byte());
    values_ = settled(head(b.v, p.v) + column_byte());
    if constexpr (C::kQuantized) {
      const bool of_keys = team_lane() < kTeamKeys;
      coefficients_ = settled(of_keys ? head(b.k_coefficients, p.k_coefficients)
                                      : head(b.v_coefficients, p.v_coefficients));
      coefficient_stride_ = of_keys ? p.k_coefficients.row : p.v_coefficients.row;
    }
    if (b.pages) table_ = key_source(p).table(sequence.index, p.table_width);
    look_up_page();
  }

  // Among the pages of this lane's keys so far.
  FMHA_DEVICE bool has_met_bad_page() const { return is_bad_page(p_, highest_page_); }

  FMHA_DEVICE void copy_next(KeysAndValues<C>& to) {
    highest_page_ = max(highest_page_, static_cast<uint32_t>(page_));
    // Each lane finds the row of one key, and hands it to the lanes that copy that row.
    int own_row = table_ ? paged_row(p_, page_, in_page_) : position_;
    if (position_ >= end_) own_row = -1;
    position_ += C::kTileKeys;
    look_up_page();

    const int key = team_lane() / kRowLanes, own = Slab<C>::offset(key, column_byte());
    const int bytes_left = 2 * p_.head_dim / C::kPerHalf - column_byte();
    FMHA_UNROLL
    for (int first = 0; first < kTeamKeys; first += kTeamSize / kRowLanes) {
      const int row = shuffle(own_row, first + key);
      const char* keys = keys_ + bytes(row, p_.k_row_bytes);
      const char* values = values_ + bytes(row, p_.v_row_bytes);
      FMHA_UNROLL
      for (int byte = 0; byte < C::kRowBytes; byte += kRowLanes * kBytes) {
        const int offset = own ^ Slab<C>::offset(first, byte);
        const bool valid = row >= 0 && byte < bytes_left;
        copy_async<kBytes>(to.keys.codes + offset, keys + byte, valid);
        copy_async<kBytes>(to.values.codes + offset, values + byte, valid);
      }
    }
    if constexpr (C::kQuantized) {
      copy_async<4>(&to.coefficients[team_lane()],
                    coefficients_ + bytes(own_row, coefficient_stride_), own_row >= 0);
    }
  }

 private:
  static constexpr int kBytes = C::Format::kCopyBytes;
  static constexpr int kMostRowLanes = kBytes == 16 ? 8 : 4;  // Fewer need fewer addresses.
  static constexpr int kRowLanes =
      C::kRowBytes / kBytes < kMostRowLanes ? C::kRowBytes / kBytes : kMostRowLanes;

  static FMHA_DEVICE int column_byte() { return team_lane() % kRowLanes * kBytes; }

  // A key that is not read still gets an address inside the cache.
  static FMHA_DEVICE int64_t bytes(int row, int stride) { return int64_t{max(row, 0)} * stride; }

  // A tile ahead of its use, so that no copy waits for the table.
  FMHA_DEVICE void look_up_page() {
    if (table_ && position_ < end_) {
      in_page_ = p_.by_page_size.remainder(position_);
      page_ = table_[p_.by_page_size.quotient(position_)];
    }
  }

  const Params& p_;
  const char *keys_, *values_, *coefficients_ = nullptr;
  const int32_t* table_ = nullptr;
  int position_, end_, page_ = 0, in_page_ = 0, coefficient_stride_ = 0;
  uint32_t highest_page_ = 0;
};

}  // namespace fmha::decoder
