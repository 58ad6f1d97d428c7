// Which tile a block owns, and which tiles of the other axis it then walks over.
#pragma once

#include <algorithm>
#include <climits>

#include "cuda/common/entry.cuh"
#include "cuda/common/sparse_mask.cuh"
#include "cuda/common/tile_numbers.cuh"

namespace fmha::sm80 {

enum Axis { kQueryAxis, kKeyAxis };

// One block's work. A block that owns keys serves all the heads of their group, and one that owns
// queries may serve a few, from the site's on.
struct Work {
  Site site;
  Range rows;  // Of the owned axis, within the sequence. Empty in a spare block.
  int slice;   // Of the result's columns.
  int split;   // Of the walk.
};

// Blocks start in the order of their index. A strand is one head, slice and split of one sequence
// (of all sequences, if they are packed), and a section is some strands that run side by side.
// Within a section the longest tiles go first, so that a causal mask leaves no long tail.
template <Axis kOwned, int kTile>
struct Schedule {
  int tiles;  // In a strand.
  int strands;
  int section;
  int slices;
  int splits;
  int packed_heads;  // They share the kTile rows of a tile.

  static Error plan(Schedule& schedule, Sequences call, int slices, int splits) {
    const fmha_problem& problem = call.problem;
    const int packed_heads = kOwned == kQueryAxis ? std::max(problem.packed_heads, 1) : 1;
    schedule.packed_heads = packed_heads;
    const int longest = kOwned == kQueryAxis ? problem.max_queries : problem.max_keys;
    const int tiles = is_packed(call) ? schedule.packed_tiles(call).count()
                                      : std::max(ceil_div(longest, schedule.tile_rows()), 1);
    const int64_t parts = int64_t{slices} * splits;
    const int64_t strands = parts * problem.groups * schedule.packs(problem) *
                            (is_packed(call) ? 1 : problem.sequences);
    if (strands * tiles > INT_MAX) return fail("the call needs more than %d blocks", INT_MAX);

    // Enough for two blocks on each multiprocessor, and no more, for the sake of the L2 cache.
    const bool uneven = problem.window_left >= 0 || problem.window_right >= 0 || call.ragged();
    int64_t section = parts * (uneven ? ceil_div(2 * problem.multiprocessors, parts * tiles) : 1);
    if (problem.batch_fastest && !call.ragged()) section = parts * problem.sequences;
    schedule = {tiles, int(strands), int(std::min(section, strands)), slices, splits, packed_heads};
    return nullptr;
  }

  unsigned blocks() const { return unsigned(tiles) * strands; }

  FMHA_DEVICE Work work(Sequences call) const {
    const fmha_problem& problem = call.problem;
    // Counted from the end, so that the section that is not full runs first.
    const unsigned index = gridDim.x - 1 - blockIdx.x, section_blocks = section * tiles;
    const unsigned first_strand = index / section_blocks * section, within = index % section_blocks;
    const unsigned width = min(section, int(strands - first_strand));
    int tile = kOwned == kQueryAxis ? within / width : tiles - 1 - within / width;

    unsigned rest = first_strand + within % width;
    const auto take = [&](unsigned count) {
      const int digit = rest % count;
      rest /= count;
      return digit;
    };
    const int slice = take(slices), split = take(splits);
    int sequence, head;
    if (is_packed(call)) {
      head = rest;
      sequence = packed_tiles(call).sequence_of(tile);
      tile -= packed_tiles(call).first(sequence);
    } else {
      const int digit =
          take(problem.batch_fastest ? problem.sequences : problem.groups * packs(problem));
      sequence = problem.batch_fastest ? digit : rest;
      head = problem.batch_fastest ? rest : digit;
    }

    const Site site{call[sequence], head / packs(problem), head % packs(problem) * packed_heads};
    const int length = (kOwned == kQueryAxis ? site.sequence.queries : site.sequence.keys).length;
    const int first = tile * tile_rows();
    return {site, {first, min(first + tile_rows(), tile < 0 ? INT_MIN : length)}, slice, split};
  }

 private:
  FMHA_HOST_DEVICE int tile_rows() const {
    return kOwned == kQueryAxis ? kTile / packed_heads : kTile;
  }

  // The strands that the heads of a group make.
  FMHA_HOST_DEVICE int packs(const fmha_problem& problem) const {
    return kOwned == kQueryAxis ? ceil_div(problem.heads, packed_heads) : 1;
  }

  FMHA_HOST_DEVICE static bool is_packed(Sequences call) {
    return call.ragged() && (kOwned == kQueryAxis || call.buffers.k_len == nullptr);
  }

  FMHA_HOST_DEVICE PackedTiles packed_tiles(Sequences call) const {
    return {kOwned == kKeyAxis ? call.packed_keys() : call.packed_queries(), unsigned(tile_rows())};
  }
};

template <Axis kOwned, int kTile>
struct Params {
  fmha_problem problem;
  fmha_buffers buffers;
  Schedule<kOwned, kTile> schedule;

  FMHA_HOST_DEVICE Sequences call() const { return {problem, buffers}; }
};

// Runs a kernel of configuration C, with one block for each piece of work.
template <class C, class Shared, Axis kOwned, int kTile>
Error launch_tiles(void (*kernel)(Params<kOwned, kTile>), Sequences call, int slices, int splits,
                   cudaStream_t stream) {
  static_assert(sizeof(Shared) <= C::kSharedLimit, "the tiles exceed the target's shared memory");
  Params<kOwned, kTile> params{call.problem, call.buffers};
  FMHA_TRY(params.schedule.plan(params.schedule, call, slices, splits));
  return launch(kernel, params, {params.schedule.blocks(), C::kWarps * kWarpSize, sizeof(Shared)},
                stream);
}

struct Step {
  int first;  // The tile's first position on the walked axis; negative after the last.
  int head;
  bool partial;  // The sparse mask may hide some of it.

  FMHA_DEVICE bool exists() const { return first >= 0; }
};

// The tiles in which the block's rows see anything. Every warp walks on its own, and alike.
template <Axis kOwned, int kQueries, int kKeys, bool kSparse>
class Walk {
  static constexpr int kTile = kOwned == kQueryAxis ? kKeys : kQueries;

  Sequences call_;
  const Work& work_;
  Range tiles_;
  int heads_;
  Step step_;
  LiveTiles live_;

 public:
  // It goes no further than position `end`.
  FMHA_DEVICE Walk(Sequences call, const Work& work, int splits, int end = INT_MAX)
      : call_(call),
        work_(work),
        tiles_(tiles_over<kTile>(intersect(reach(call, work), {INT_MIN, end}))
                   .share(work.split, splits)),
        heads_(kOwned == kQueryAxis ? 1 : call.problem.heads),
        step_{tiles_.begin * kTile, tiles_.empty() ? heads_ : 0, false},
        live_(heads_ * (tiles_.end - tiles_.begin)) {}

  FMHA_DEVICE Step next() {
    if constexpr (kSparse) {
      const LiveTiles::Tile found = live_.next([&](int index) { return kind(at(index)); });
      if (found.index < 0) return {-1, 0, false};
      const Step step = at(found.index);
      return {step.first, step.head, found.partial};
    } else {
      if (step_.head >= heads_) return {-1, 0, false};
      const Step step = step_;
      step_.first += kTile;
      if (step_.first == tiles_.end * kTile) step_ = {tiles_.begin * kTile, step_.head + 1, false};
      return step;
    }
  }

  FMHA_DEVICE Site site(const Step& step) const {
    return {work_.site.sequence, work_.site.group,
            kOwned == kKeyAxis ? step.head : work_.site.head};
  }

 private:
  FMHA_DEVICE static Range reach(Sequences call, const Work& work) {
    const Sequence& sequence = work.site.sequence;
    const BandMask band = BandMask::of(call.problem, sequence);
    const SparseMask sparse{call, work.site};
    if constexpr (kOwned == kQueryAxis) {
      return kSparse ? sparse.seen_keys(work.rows, band.seen(work.rows)) : band.seen(work.rows);
    } else {
      const Range seeing = band.transposed(sequence.queries.length).seen(work.rows);
      const bool heads_agree = call.problem.range_reach.head == 0;
      return kSparse && heads_agree ? sparse.seeing_queries(work.rows, seeing) : seeing;
    }
  }

  FMHA_DEVICE Step at(int index) const {
    const int count = tiles_.end - tiles_.begin;
    const int head = heads_ == 1 ? 0 : index / count;
    return {(tiles_.begin + index - head * count) * kTile, head, false};
  }

  FMHA_DEVICE uint32_t kind(const Step& step) const {
    const Site where = site(step);
    const Span walked = kOwned == kQueryAxis ? where.sequence.keys : where.sequence.queries;
    const Range other{step.first, min(step.first + kTile, walked.length)};
    return SparseMask{call_, where}.kind<kQueries, kKeys>(
        kOwned == kQueryAxis ? work_.rows : other, kOwned == kQueryAxis ? other : work_.rows);
  }
};

}  // namespace fmha::sm80
