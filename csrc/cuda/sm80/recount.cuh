// Adds up a row's weights again, for the backward of both families, when its LSE is too large.
//
// A float32 LSE near 1e7 has no bits left for the logarithm of the row's sum, so weights taken from
// it would add up to anything. Such a row gets its largest score and its sum apart. That works only
// if the main kernel finds the same scores bit for bit, so these come from the tensor cores too, in
// the same steps of 16 columns, and go through the same modifiers.
#pragma once

#include "cuda/common/row_terms.cuh"
#include "cuda/sm80/product.cuh"

namespace fmha::sm80 {

// Below this, rounding the LSE moves a weight by less than rounding the weight to Element does.
// Plain scores lose two more bits, since their LSE changes to base 2.
template <class C>
FMHA_DEVICE bool needs_recount(float lse) {
  using Element = typename C::Element;
  constexpr float kLimit = kIsFloat<Element> ? 1 << 8 : kIsHalf<Element> ? 1 << 12 : 1 << 15;
  return fabsf(lse) > (C::kScores == kPlain ? kLimit / 4 : kLimit) && fabsf(lse) < kInfinity;
}

// An operand straight from global memory. What lies outside the matrix is zero.
template <Side kSide, class Element>
struct GlobalOperand {
  Matrix<Element> matrix;

  FMHA_DEVICE Block<Element> block(int outer, int depth) const {
    Block<Element> block;
    FMHA_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int i) { return kSide == kLeft ? half + 2 * i : 2 * half + i; };
      const int row = outer + 8 * half + lane_row();
      if constexpr (kIsFloat<Element>) {
        FMHA_UNROLL
        for (int i = 0; i < 4; ++i) {
          block.set(i / 2 * 4 + word(i % 2), load<uint32_t>(row, depth + 4 * i + lane_index() % 4));
        }
      } else {
        // One instruction's 16 products are added in no order, so a lane may take neighbours.
        const uint2 four = load<uint2>(row, depth + lane_index() % 4 * 4);
        block.words[word(0)] = four.x;
        block.words[word(1)] = four.y;
      }
    }
    return block;
  }

  template <class Bits>
  FMHA_DEVICE Bits load(int row, int column) const {
    if (row >= matrix.rows || column >= matrix.columns) return {};
    return __ldg(reinterpret_cast<const Bits*>(matrix.from(row, column).first));
  }
};

template <class C, int Keys = 32>
class Recount {
 public:
  static constexpr int kKeys = Keys;  // At a time.
  using Products = Sums<WarpGrid<kFragmentRows, kKeys, 1, 1>>;

 private:
  using Element = typename C::Element;
  static constexpr ScoreKind kKind = C::kScores == kStagedBias ? kAnyTerms : C::kScores;
  // Of the LSE, for the roundings of any forward. Keys that fall further short of it do so rightly:
  // a sink or other chunks have the rest.
  static constexpr float kTolerance = 1.f / (1 << 20);

  Sequences call_;
  const Site& site_;
  int row_;
  float unit_;  // From x, as in RowTerms, to a score.
  float peaks_[2] = {-kInfinity, -kInfinity};
  float sums_[2] = {};

 public:
  // For a whole warp, and the 16 queries from `row`.
  FMHA_DEVICE Recount(Sequences call, const Site& site, int row)
      : call_(call), site_(site), row_(row), unit_(kKind == kPlain ? call.problem.scale : 1.f) {}

  // The keys that any of `rows` may see.
  FMHA_DEVICE static Range keys_of(Sequences call, const Site& site, Range rows) {
    rows.end = min(rows.end, site.sequence.queries.length);
    const Range seen = BandMask::of(call.problem, site.sequence).seen(rows);
    return C::kSparse ? SparseMask{call, site}.seen_keys(rows, seen) : seen;
  }

  // With operands straight from global memory.
  FMHA_DEVICE void add_all() {
    const Inputs<Element> inputs{call_, site_};
    const Range tiles = tiles_over<kKeys>(keys_of(call_, site_, {row_, row_ + kFragmentRows}));
    FMHA_NO_UNROLL
    for (int key = tiles.begin * kKeys; key < tiles.end * kKeys; key += kKeys) {
      add_tile(key, [&](Products& products) {
        FMHA_NO_UNROLL
        for (int depth = 0; depth < call_.problem.key_dim; depth += kBlockSize) {
          multiply<kBlockSize>(products,
                               GlobalOperand<kLeft, Element>{inputs.q().from(row_, depth)},
                               GlobalOperand<kRight, Element>{inputs.k().from(key, depth)});
        }
      });
    }
  }

  // For the lane's upper or lower row, after all tiles.
  FMHA_DEVICE void correct(RowTerms& terms, bool lower, float lse) const {
    const float peak = lower ? peaks_[1] : peaks_[0];
    const float sums[] = {quad_sum(sums_[0]), quad_sum(sums_[1])};
    const float log2_sum = __log2f(lower ? sums[1] : sums[0]);
    const float shortfall = fmaf(-peak, fabsf(unit_), lse) - log2_sum * kLn2;
    if (!(needs_recount<C>(lse) && shortfall <= kTolerance * fabsf(lse))) return;
    terms.offset = unit_ < 0.f ? -peak : peak;
    terms.log2_divisor = log2_sum;
  }

  // Counts the kKeys from `key`, for which `add_products(zeros)` gives Q K^T.
  template <class AddProducts>
  FMHA_DEVICE void add_tile(int key, AddProducts add_products) {
    const BandMask band = BandMask::of(call_.problem, site_.sequence);
    const bool is_sparse = C::kSparse && SparseMask::present(call_.buffers);
    const bool is_masked = is_sparse || !band.unmasked<kKeys>(row_).contains(key);
    auto keep = KeepBits<kKeys>::all();
    if (is_masked) {
      keep = band.keep_bits<kKeys>(row_, key);
      if (is_sparse) keep &= SparseMask{call_, site_}.keep_bits<kKeys>(row_, key);
      if (!__any_sync(kAllLanes, keep.rows[0][0] | keep.rows[1][0])) return;
    }

    Modifiers<Element, kKind, kKeys> modifiers(call_, site_, row_, key);
    Products products;
    add_products(products);
    Fragment<kKeys>& scores = products[0];
    modifiers.apply(scores);
    if (kKind == kPlain && unit_ < 0.f) scores.scale(-1.f);
    if (is_masked) hide(scores, keep, -kInfinity);

    const float factor = fabsf(unit_) * kLog2E;
    FMHA_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float peak = fmaxf(peaks_[r], row_max(scores, r));
      if (peak == -kInfinity) continue;
      sums_[r] *= fast_exp2((peaks_[r] - peak) * factor);
      peaks_[r] = peak;
      FMHA_UNROLL
      for (int i = 0; i < scores.kPerRow; ++i) {
        sums_[r] += fast_exp2((scores.at(r, i) - peak) * factor);
      }
    }
  }
};

}  // namespace fmha::sm80
