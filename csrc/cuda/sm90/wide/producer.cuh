// The warp that draws work and loads its tiles.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/sm90/wide/layout.cuh"

namespace fmha::sm90::wide {

template <class C>
class Producer {
  static constexpr int kLeftPanels = C::LeftTile::kPanels, kRightPanels = C::RightTile::kPanels;
  // A latent tile is asked for one step ahead, too late for a busy memory. The L2 cache gets it
  // earlier.
  static constexpr int kPrefetchedAhead = 2;

  const Params<C>& params_;
  Shared<C>& shared_;
  Dealer<C::kCache> dealer_;
  Cursor<1> query_at_;
  Cursor<2> half_at_, ticket_at_;
  Cursor<Shared<C>::kWorkSlots> work_at_;

 public:
  FMHA_DEVICE Producer(const Params<C>& params, Shared<C>& shared)
      : params_(params), shared_(shared), dealer_(params.call(), params.dealing) {}

  FMHA_DEVICE void run() {
    const int workers = gridDim.x >> params_.is_paired;
    // Without counters, the first tickets are all that there are.
    const bool draws = params_.dealing.schedule.counters != nullptr;
    const Work* work = post(dealer_.work(blockIdx.x >> params_.is_paired, true));
    while (work->exists()) {
      load_queries(*work);
      const Range tiles = key_tiles<C::kTileKeys>(*work);
      int drawn = 0;
      FMHA_NO_UNROLL
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
        if (tile == tiles.begin && draws && params_.rank() == 0) drawn = dealer_.draw();
        load(params_.k, *work, tile * C::kTileKeys, kRightPanels);
        if (!params_.is_latent) {
          load(params_.v, *work, tile * C::kTileKeys, kLeftPanels);
        } else if (kPrefetchedAhead > 0 && tile - kPrefetchedAhead >= tiles.begin) {
          prefetch(*work, (tile - kPrefetchedAhead) * C::kTileKeys);
        }
      }
      work = post(draws ? dealer_.work(workers + agree_on(drawn), true) : Work::none());
    }
    if (params_.problem.piece_rows > 0) let_next_kernel_start();
    shared_.queries.produce(query_at_, 0, [](int, uint64_t*) {});
    if (draws) dealer_.retire();
  }

 private:
  // The first block of a pair has drawn for both.
  FMHA_DEVICE int agree_on(int drawn) {
    if (!params_.is_paired) return drawn;
    const Cursor<2> at = ticket_at_;
    ticket_at_.advance();
    Barrier& barrier = shared_.tickets.full[at.stage()];
    if (params_.rank() == 0) {
      if (lane_index() == 0) {
        cute::store_shared_remote(drawn, cute::cast_smem_ptr_to_uint(shared_.ticket + at.stage()),
                                  cute::cast_smem_ptr_to_uint(&barrier), 1);
      }
      return drawn;
    }
    if (cute::elect_one_sync()) barrier.arrive_and_expect_tx(sizeof(uint32_t));
    shared_.tickets.wait(at);
    return shared_.ticket[at.stage()];
  }

  FMHA_DEVICE void load_queries(const Work& work) {
    const Row first = Row::of(params_.rank() * kWarpgroupRows, params_.dealing.tile_rows);
    TilePosition at = work.position.down(first.query);
    at.head += first.head;
    const Box box = box_of(params_.q, at);
    constexpr int kBytes = (kLeftPanels + kRightPanels) * Panel::kBytes;
    shared_.queries.produce(query_at_, kBytes, [&](int, uint64_t* barrier) {
      FMHA_NO_UNROLL
      for (int panel = 0; panel < kLeftPanels + kRightPanels; ++panel) {
        char* const to = panel < kLeftPanels
                             ? shared_.q_left.bytes + panel * Panel::kBytes
                             : shared_.q_right.bytes + (panel - kLeftPanels) * Panel::kBytes;
        load_box(params_.q.map, to, panel * Panel::kPanelColumns, box, barrier);
      }
    });
  }

  using KeyMap = typename Params<C>::KeyMap;

  FMHA_DEVICE void load(const KeyMap& map, const Work& work, int key, int right_panels) {
    const int stage = half_at_.stage();
    load_half(shared_.lefts, shared_.left[stage].bytes, map, work, key, {0, kLeftPanels});
    load_half(shared_.rights, shared_.right[stage].bytes, map, work, key,
              {kLeftPanels, kLeftPanels + right_panels});
    half_at_.advance();
  }

  // The blocks of a pair each copy every other panel, for both.
  FMHA_DEVICE void load_half(Pipeline<2>& pipeline, char* tile, const KeyMap& map, const Work& work,
                             int key, Range panels) {
    Cursor<2> at = half_at_;
    auto* const barrier = reinterpret_cast<uint64_t*>(&pipeline.full[at.stage()]);
    for_each_box(
        map, work, key,
        [&] { pipeline.produce(at, panels.size() * Panel::kBytes, [](int, uint64_t*) {}); },
        [&](int row, Box box) {
          FMHA_NO_UNROLL
          for (int i = params_.rank(); i < panels.size(); i += 1 + params_.is_paired) {
            char* const to = tile + i * Panel::kBytes + row * Panel::kRowBytes;
            const int column = (panels.begin + i) * Panel::kPanelColumns;
            if (params_.is_paired) {
              cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map.map, barrier, /*blocks=*/0b11,
                                                     uint64_t(CacheHint::EVICT_NORMAL), to, column,
                                                     box.row, box.head, box.batch, box.rewind);
            } else {
              load_box(map.map, to, column, box, barrier);
            }
          }
        });
  }

  FMHA_DEVICE void prefetch(const Work& work, int key) {
    for_each_box(
        params_.k, work, key, [] {},
        [&](int, Box box) {
          FMHA_NO_UNROLL
          for (int i = params_.rank(); i < kLeftPanels + kRightPanels; i += 1 + params_.is_paired) {
            cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&params_.k.map, i * Panel::kPanelColumns,
                                                   box.row, box.head, box.batch, box.rewind);
          }
        });
  }

  // As `for_each_run`.
  template <class MakeRoom, class Copy>
  FMHA_DEVICE void for_each_box(const KeyMap& map, const Work& work, int key, MakeRoom make_room,
                                Copy copy) const {
    if constexpr (C::kCache) {
      for_each_run(params_.call(), params_.runs, work, key, make_room,
                   [&](int row, const Runs::Run& run) {
                     copy(row, map.box(params_.runs, run, work.site.group));
                   });
    } else {
      const Box box = box_of(map, TilePosition::of_keys(params_.call(), work.site).down(key));
      make_room();
      if (cute::elect_one_sync()) copy(0, box);
    }
  }

  FMHA_DEVICE static Box box_of(const TensorMap<Panel>& map, TilePosition at) {
    return {at.row, map.head_of(at), at.batch * map.batch_step, map.rewind};
  }

  // Consumers read it once the queries' stage is full.
  FMHA_DEVICE const Work* post(const Work& work) {
    Work& slot = shared_.work[work_at_.stage()];
    if (lane_index() == 0) slot = work;
    work_at_.advance();
    __syncwarp();
    return &slot;
  }
};

}  // namespace fmha::sm90::wide
