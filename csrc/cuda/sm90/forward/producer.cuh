// The warp that draws work and loads its tiles.
#pragma once

#include "cuda/sm90/forward/layout.cuh"

namespace fmha::sm90::forward {

template <class C>
class Producer {
  // A single stage of queries is free only after a work's last Q K^T. The next keys do not wait for
  // that, and the next queries come as far as the L2 cache.
  static constexpr bool kQueriesComeLate = C::kQueryStages == 1;

  const Params<C>& params_;
  Shared<C>& shared_;
  Dealer</*kCache=*/false> dealer_;
  Cursor<C::kQueryStages> query_at_;
  Cursor<C::kKeyStages> key_at_;
  Cursor<C::kKeyStages> value_at_;
  Cursor<C::kBiasStages> bias_at_;
  Cursor<Shared<C>::kWorkSlots> work_at_;

 public:
  FMHA_DEVICE Producer(const Params<C>& params, Shared<C>& shared)
      : params_(params), shared_(shared), dealer_(params.call(), params.dealing) {}

  // Loads in the order of use: values trail keys by one tile, from one work into the next.
  FMHA_DEVICE void run() {
    if constexpr (C::kKeyMask) shared_.key_mask.init();
    int drawn = blockIdx.x - gridDim.x;   // A block's first ticket is its index.
    TilePosition values{0, /*head=*/-1};  // None yet.
    // Under a sparse mask, tiles keep to its cells.
    const bool on_cells = C::kSparse && SparseMask::present(params_.buffers);
    while (true) {
      const Assignment assignment = dealer_.assign(drawn + gridDim.x);
      if (assignment.sequence < 0) break;

      const Work& work = post(dealer_.describe(assignment, on_cells));
      if constexpr (!kQueriesComeLate) {
        load_queries(work);
      } else if (cute::elect_one_sync()) {
        params_.q.prefetch(work.position);
      }
      const TilePosition keys = TilePosition::of_keys(call(), work.site);
      bool has_drawn = false, needs_queries = kQueriesComeLate;
      for_each_step(work, [&](Step step, Step next, bool near_end) {
        // Late, so that work goes to the block that is free first; early enough to hide the
        // latency.
        if (near_end && !has_drawn) drawn = dealer_.draw();
        has_drawn |= near_end;
        load_keys(work, step, next, keys.down(step.key()));
        if (values.head >= 0) load_values(values);
        values = keys.down(step.key());
        if (needs_queries) load_queries(work);
        needs_queries = false;
      });
    }
    if (values.head >= 0) load_values(values);
    if (params_.problem.piece_rows > 0) let_next_kernel_start();
    post(Work::none());
    shared_.queries.produce(query_at_);
    dealer_.retire();
  }

 private:
  FMHA_DEVICE Sequences call() const { return params_.call(); }

  template <class Visit>
  FMHA_DEVICE void for_each_step(const Work& work, Visit visit) const {
    const SparseMask sparse{call(), work.site};
    const Range in_band = work.mask.seen(work.rows);
    const Range tiles =
        tiles_over<C::kTileKeys>(C::kSparse ? sparse.seen_keys(work.rows, in_band) : in_band)
            .share(work.split, work.splits);
    const auto key_of = [&](int index) { return (tiles.end - 1 - index) * C::kTileKeys; };
    const auto kind_of = [&](int index) -> uint32_t {
      if constexpr (!C::kSparse) return kSomeVisible;
      const Range keys{key_of(index), min(key_of(index) + C::kTileKeys, work.mask.columns)};
      return sparse.kind<C::kTileQueries, C::kTileKeys>(work.rows, keys);
    };

    LiveTiles live(tiles.end - tiles.begin);
    LiveTiles::Tile tile = live.next(kind_of);
    FMHA_NO_UNROLL
    do {
      // Rows that see nothing visit a tile past the end, which spares the consumers a special case.
      const int key =
          tile.index < 0 ? round_up(work.mask.columns, C::kTileKeys) : key_of(tile.index);
      const bool partial = tile.partial;
      tile = live.next(kind_of);
      const bool last = tile.index < 0;
      visit(Step(key, partial, last), Step(key_of(tile.index), tile.partial, false),
            /*near_end=*/last || tile.index == tiles.end - tiles.begin - 1);
    } while (tile.index >= 0);
  }

  // Rows that see nothing get zeros from past the end, which costs no traffic.
  FMHA_DEVICE void load_queries(const Work& work) {
    const int to_end = work.site.sequence.queries.length - work.rows.begin;
    const TilePosition at = work.position.down(work.mask.seen(work.rows).empty() ? to_end : 0);
    shared_.queries.produce(query_at_, C::QueryTile::kBytes, [&](int stage, uint64_t* barrier) {
      params_.q.load(shared_.q[stage], at, barrier, CacheHint::EVICT_FIRST);
    });
  }

  FMHA_DEVICE void load_keys(const Work& work, Step step, Step next, TilePosition at) {
    if (C::kSparse && step.partial()) {
      SparseMask{call(), work.site}.prefetch<C::kTileQueries>(work.rows.begin, step.key());
    }
    const auto key_at = key_at_;
    KeptKeys<C::kTileKeys> kept;
    if constexpr (C::kKeyMask) kept = KeptKeys<C::kTileKeys>::of(call(), work.site, step.key());
    shared_.keys.produce(
        key_at_, C::KeyTile::kBytes,
        [&](int stage) {
          shared_.steps[stage][0] = step;
          if (C::kFetchesAhead) shared_.steps[stage][1] = next;
        },
        [&](int stage, uint64_t* barrier) { params_.k.load(shared_.k[stage], at, barrier); });
    if constexpr (C::kStagesBias) {
      shared_.biases.produce(bias_at_, C::BiasTile::kBytes, [&](int stage, uint64_t* barrier) {
        params_.bias.load(shared_.bias[stage],
                          TilePosition::of_bias(work.site, work.rows.begin, step.key()), barrier);
      });
    }
    if constexpr (C::kKeyMask) {
      shared_.key_mask.store(key_at.stage(), kept);
      shared_.keys.publish(key_at);
    }
  }

  FMHA_DEVICE void load_values(TilePosition at) {
    shared_.values.produce(value_at_, C::ValueTile::kBytes, [&](int stage, uint64_t* barrier) {
      params_.v.load(shared_.v[stage], at, barrier);
    });
  }

  // Consumers read it once the next stage of queries is full.
  FMHA_DEVICE const Work& post(const Work& work) {
    Work& slot = shared_.work[work_at_.stage()];
    if (lane_index() == 0) slot = work;
    work_at_.advance();
    __syncwarp();
    return slot;
  }
};

}  // namespace fmha::sm90::forward
