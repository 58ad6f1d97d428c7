// The forward main loop. Each warpgroup owns 64 queries of a tile.
//
// In its turn a warpgroup starts this tile's Q K^T and the previous tile's P V. Its softmax then
// runs under the products of the others. This carries on from one work into the next, so the tensor
// cores do not drain between them.
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/sm90/forward/epilogue.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fmha::sm90::forward {

template <class C>
class Consumer {
  using Element = typename C::Element;
  using Scores = Fragment<C::kTileKeys>;
  using OwnKeyBias = KeyBias<Element, C::kTileKeys>;
  // The rows of a key mask are too short to repay the registers that coasting takes.
  using Softmax = OnlineSoftmax<Element, C::kTileKeys, /*kNatural=*/C::kScores != kPlain,
                                /*kMayCoast=*/!kReportsMaxScores && !C::kKeyMask>;
  // A search runs under P V, where there are registers for that.
  static constexpr bool kSearchesEarly = !C::kDropout;
  // A function's loads start between the products, unless the others would wait for that turn.
  static constexpr bool kPreparesInTurn =
      C::kScores == kFunction && !C::kSparse && C::kWarpgroups == 2 && kFunctionIsBrief;

  // What may hide some of the warp's scores in a tile.
  struct Edges {
    bool of_band;
    bool of_sparse_mask;
    KeepBits<C::kTileKeys> keep;  // By the sparse mask.
  };

  const Params<C>& params_;
  Shared<C>& shared_;
  const int warpgroup_;
  const int tile_row_;  // This warp's first.
  const Turns<C::kWarpgroups> turns_;
  const Dropout dropout_;
  Cursor<C::kQueryStages> query_at_;
  Cursor<C::kKeyStages> key_at_;
  Cursor<C::kKeyStages> value_at_;
  Cursor<C::kBiasStages> bias_at_;
  Cursor<Shared<C>::kWorkSlots> work_at_;

  // The current work. What is rarely needed is read from its slot, to save registers.
  Step step_, next_step_;
  int row_;  // As `first_row()`.
  SparseMask::Strip mask_strip_;
  SparseMask::Words mask_words_;
  typename OwnKeyBias::Source key_bias_source_;
  OwnKeyBias key_bias_;
  Range unmasked_;
  Softmax softmax_;
  PackedFragment<C::kTileKeys> probabilities_;
  Fragment<C::kValueDim> output_;

 public:
  FMHA_DEVICE Consumer(const Params<C>& params, Shared<C>& shared, int warp)
      : params_(params),
        shared_(shared),
        warpgroup_(warp / kWarpgroupWarps),
        tile_row_(warp * kFragmentRows),
        turns_(warpgroup_),
        dropout_(Dropout::load<C::kDropout>(params.problem, params.buffers)) {}

  FMHA_DEVICE void run() {
    if (!receive_work()) return;
    first_step();
    for (bool goes_on = true; goes_on;) {
      FMHA_NO_UNROLL
      while (!step_.last()) step();
      const Work& finished = work();
      const Softmax finished_softmax = softmax_;
      query_at_.advance();
      work_at_.advance();
      goes_on = receive_work();
      goes_on ? step_into_next_work() : last_step();
      write_output(params_, shared_, finished, tile_row_, output_, finished_softmax);
      output_.clear();
    }
    cute::tma_store_wait<0>();  // Shared memory must outlive the copy that reads it.
  }

 private:
  // The warp's own instructions set the pace, and P V cannot start before Q K^T is nearly done. So
  // what does not need the scores comes between the two.
  FMHA_DEVICE void step() {
    Scores scores;
    start_scores(scores);
    SoftmaxWay way;
    const Edges edges = await_scores</*kPending=*/1>(scores, [&] {
      way = softmax_.choose();
      start_output();
      turns_.pass();
    });
    weigh(scores, edges, way);
    value_at_.advance();
    drop();
  }

  // Turns scores into probabilities. The running P V reads those until `await_output`.
  FMHA_DEVICE void weigh(Scores& scores, Edges edges, SoftmaxWay way) {
    if (!mask(scores, edges)) {
      await_output();
      return clear_probabilities();
    }
    const float log2_scale = params_.log2_scale;
    if (way == SoftmaxWay::kCoast) {
      await_output();
      if (softmax_.try_add(scores, log2_scale, probabilities_)) return;
    }
    if constexpr (!kSearchesEarly) await<0>(output_);
    const auto found = search(scores, way);
    await<0>(output_);
    shared_.values.release_if(way != SoftmaxWay::kCoast, value_at_);
    output_.scale_rows(found.factors);
    softmax_.add(scores, found, log2_scale, probabilities_);
  }

  FMHA_DEVICE void step_into_next_work() {
    Scores scores;
    start_scores(scores);
    start_output();
    turns_.pass();

    weigh_first</*kPending=*/1>(scores, [&] { await_output(); });
    value_at_.advance();
  }

  FMHA_DEVICE void first_step() {
    Scores scores;
    start_scores(scores);
    turns_.pass();

    weigh_first</*kPending=*/0>(scores, [] {});
    output_.clear();
  }

  // Probabilities are not written before `make_room()` has returned.
  template <int kPending, class MakeRoom>
  FMHA_DEVICE void weigh_first(Scores& scores, MakeRoom make_room) {
    const Edges edges = await_scores<kPending, /*kFirst=*/true>(scores, [] {});
    softmax_.reset(own_rows());
    if (!mask(scores, edges)) {
      make_room();
      return clear_probabilities();
    }
    const auto found = search(scores);
    make_room();
    softmax_.add(scores, found, params_.log2_scale, probabilities_);
    drop();
  }

  FMHA_DEVICE void last_step() {
    start_output();
    await_output();
  }

  FMHA_DEVICE const Work& work() const { return shared_.work[work_at_.stage()]; }

  FMHA_DEVICE const Seat& seat() const { return shared_.seats[tile_row_ / kFragmentRows]; }
  FMHA_DEVICE Site site() const { return seat().site(params_.problem, work()); }
  // Few branches of the modifiers need it, so they read it from shared memory.
  FMHA_DEVICE const Site& posted_site() const {
    if constexpr (C::kPostsSites) return shared_.sites[tile_row_ / kFragmentRows];
    return work().site;
  }
  FMHA_DEVICE int first_row() const { return work().rows.begin + seat().row; }
  FMHA_DEVICE int own_rows() const { return seat().rows(params_.problem, work()); }
  // Heads share a tile only if they share this mask.
  FMHA_DEVICE SparseMask sparse() const { return {params_.call(), work().site}; }

  FMHA_DEVICE bool receive_work() {
    shared_.queries.wait(query_at_);
    if constexpr (C::kPostsSites) {
      __syncwarp();
      if (cute::elect_one_sync()) shared_.sites[tile_row_ / kFragmentRows] = site();
      __syncwarp();
    }
    Range unmasked = work().mask.template unmasked<C::kTileKeys>(first_row());
    if constexpr (C::kCache) unmasked.begin = max(unmasked.begin, work().first_key);
    unmasked_ = {warp_uniform(unmasked.begin), warp_uniform(own_rows() > 0 ? unmasked.end : 0)};
    return warp_uniform(work().site.sequence.index) >= 0;
  }

  FMHA_DEVICE void start_scores(Scores& scores) {
    shared_.keys.wait(key_at_);
    turns_.wait();
    multiply<Element, C::kKeyDim, Into::kNew>(
        scores, rows_of(shared_.q[query_at_.stage()], warpgroup_ * kWarpgroupRows),
        rows_of(shared_.k[key_at_.stage()]));
    if constexpr (C::kKeyMask) {
      const auto& mask = shared_.key_mask;
      multiply<Element, kKeyMaskTerms, Into::kSum>(scores, rows_of(mask.ones),
                                                   rows_of(mask.by_key[key_at_.stage()]));
    }
    step_ = Step(shared_.steps[key_at_.stage()]);
    if constexpr (C::kFetchesAhead) next_step_ = Step(shared_.steps[key_at_.stage()] + 1);
  }

  // Modifies the scores, but masks none. What they need from memory is fetched while they run.
  template <int kPending, bool kFirst = false, class EndTurn>
  FMHA_DEVICE Edges await_scores(Scores& scores, EndTurn end_turn) {
    if constexpr (!kPreparesInTurn) end_turn();
    if (kFirst || !C::kFetchesAhead) start_fetching();
    const int key = step_.key();
    const bool partial = C::kSparse && step_.partial();
    Modifiers<Element, C::kScores, C::kTileKeys> modifiers(params_.call(), posted_site(), row_, key,
                                                           key_bias_);
    if constexpr (kPreparesInTurn) end_turn();
    auto keep = KeepBits<C::kTileKeys>::all();
    if constexpr (C::kFetchesAhead) {
      if (partial) keep = sparse().template keep_bits<C::kTileKeys>(mask_strip_, key, mask_words_);
      fetch(next_step_);
    } else if (partial) {
      keep = sparse().template keep_bits<C::kTileKeys>(row_, key);
    }
    if constexpr (C::kStagesBias) shared_.biases.wait(bias_at_);

    await<kPending>(scores);
    shared_.keys.release(key_at_);
    key_at_.advance();
    shared_.queries.release_if(step_.last(), query_at_);
    if constexpr (C::kStagesBias) {
      shared_.bias[bias_at_.stage()].load(modifiers.staged_bias, tile_row_);
      shared_.biases.release(bias_at_, modifiers.staged_bias);
      bias_at_.advance();
    }
    modifiers.apply(scores);
    return {!unmasked_.contains(key), partial, keep};
  }

  FMHA_DEVICE auto search(Scores& scores, SoftmaxWay way = SoftmaxWay::kSearch) {
    if constexpr (C::kKeyMask) {
      return softmax_.search_or_hide(scores, params_.log2_scale, [&] {
        KeptKeys<C::kTileKeys>::of(params_.call(), work().site, step_.key()).hide(scores);
      });
    } else {
      return softmax_.search(scores, params_.log2_scale, way);
    }
  }

  // Returns false, and leaves the scores, if the warp sees none of them.
  FMHA_DEVICE bool mask(Scores& scores, Edges edges) {
    if (!FMHA_RARELY(edges.of_band | edges.of_sparse_mask)) return true;
    if (edges.of_band) {
      // A warp without rows has no tile that is clear of the band.
      if (C::kFetchesAhead && warp_uniform(own_rows()) <= 0) return false;
      edges.keep &= work().mask.template keep_bits<C::kTileKeys>(first_row(), step_.key());
      if constexpr (C::kCache) {
        const int first = work().first_key - step_.key();
        edges.keep &= keep_columns<C::kTileKeys>({first, C::kTileKeys}, {first, C::kTileKeys});
      }
    }
    if constexpr (C::kFetchesAhead) {  // More warpgroups hide a search, but not this count.
      if (!edges.keep.any()) return false;
      softmax_.discount(edges.keep.count_hidden());
    } else if (warp_uniform(own_rows()) <= 0 || !edges.keep.any()) {
      return false;
    }
    hide(scores, edges.keep, -kInfinity);
    return true;
  }

  // The compiler must not know this zero: it would write it early, and so serialise the products.
  FMHA_DEVICE void clear_probabilities() {
    const uint32_t zero = params_.dealing.tile_rows < 0;
    FMHA_UNROLL
    for (uint32_t& word : probabilities_.words) word = zero;
  }

  // Finds where the warp's bias and mask lie, and starts the loads for this step.
  FMHA_DEVICE void start_fetching() {
    row_ = first_row();
    if constexpr (has_terms(C::kScores)) {
      key_bias_source_ = OwnKeyBias::Source::of(params_.call(), posted_site());
    }
    if constexpr (C::kFetchesAhead) {
      mask_strip_ = sparse().strip(row_);
      mask_words_ = sparse().fetch_first(mask_strip_);
    }
    fetch(step_);
  }

  // A step after the last loads nothing outside the tensors.
  FMHA_DEVICE void fetch(Step step) {
    if constexpr (has_terms(C::kScores)) key_bias_ = {params_.call(), key_bias_source_, step.key()};
    if constexpr (C::kFetchesAhead) {
      sparse().template fetch_next<C::kTileKeys>(mask_words_, mask_strip_, step.key(),
                                                 step.partial());
    }
  }

  FMHA_DEVICE void drop() {
    if constexpr (C::kDropout) {
      const ScorePosition at{site().sequence.index, site().flat_head(params_.problem), first_row(),
                             step_.key()};
      dropout_.draw<C::kTileKeys>(at).for_each([&](int i, bool kept) {
        if (!kept) probabilities_.words[i / 2] &= i % 2 ? 0x0000ffff : 0xffff0000;
      });
    }
  }

  FMHA_DEVICE void start_output() {
    shared_.values.wait(value_at_);
    multiply<Element, C::kTileKeys, Into::kSum>(output_, probabilities_,
                                                columns_of(shared_.v[value_at_.stage()]));
  }

  FMHA_DEVICE void await_output() {
    await<0>(output_);
    shared_.values.release(value_at_);
  }
};

}  // namespace fmha::sm90::forward
