// out = softmax(Q K^T) V, and LSE.
//
// Each of two to four math warpgroups owns a query tile of 64 rows, and KEYS keys and values stream
// past in each step: S is 64 × KEYS, and out 64 × V_DIM. A baton goes around the groups, and its
// holder starts one step's scores and the previous step's product with V:
//
//   group 0   S1 PV0 | softmax 1       | S2 PV1 | softmax 2 ...
//   group 1          | S1 PV0 | softmax 1       | S2 PV1 ...
//   group 2                   | S1 PV0 | softmax 1 ...
#include "common/finish_queries.cuh"
#include "common/instances.cuh"
#include "common/remainder.cuh"
#include "sm90/forward_loader.cuh"

namespace {

template <class Element, int QK_DIM, int WHOLE_V_DIM, Variant VARIANT, const Instance& SIZES>
struct Kernel {
  static constexpr int V_DIM = WHOLE_V_DIM < SLICE_COLUMNS ? WHOLE_V_DIM : SLICE_COLUMNS;
  using Loader = ForwardLoader<QK_DIM, V_DIM, SIZES>;
  using Keys = typename Loader::Keys;
  using Values = typename Loader::Values;
  using KTile = typename Loader::KTile;
  using VTile = typename Loader::VTile;
  using Scores = ScoreTile<VARIANT, Rows::Queries>;
  static constexpr int GROUPS = Loader::GROUPS, KEYS = Loader::KEYS;

  // At head dim 64 products are too short to space the groups out, and their exponentials would
  // collide. So a group keeps the baton until its scores have arrived.
  static constexpr bool HOLDS_BATON = QK_DIM == 64 && GROUPS == 3;

  static DEVICE void await_baton(int group) { bar_sync(1 + group, 256); }
  static DEVICE void pass_baton(int group) { bar_arrive(group == GROUPS - 1 ? 1 : 2 + group, 256); }

  // A warpgroup without a tile in this item only keeps the others going.
  static DEVICE void sit_out(u32& steps, int group) {
    for (bool more = true; more; ++steps) {
      const auto k = Keys::full_at(steps);
      more = !load_shared<Step>(k.note()).is_last;
      k.release();
      if (more) await_baton(group), pass_baton(group);
      Values::full_at(steps).release();
    }
  }

  static DEVICE void math(const AttentionParams& params, int group) {
    const Packing& packing = params.packing;
    typename Loader::Queries queries;
    u32 steps = 0;  // The steps whose values the group has used, over all its items.
    if (group == GROUPS - 1) pass_baton(group);

    for (;;) {
      const auto owned = queries.next_full();
      const Job job = load_shared<Job>(owned.note());
      if (job.pack < 0) return;
      const int index = uniform(group - job.first_group + (group < job.first_group ? GROUPS : 0));
      const QueryTile tile =
          QueryTile::among(packing, job.pack, job.first_row, job.end_row, job.sums.unit, index);
      if (tile.first >= tile.end) {
        if (job.has_steps) sit_out(steps, group);
        warp_arrive(owned.staged());
        continue;
      }

      const auto q = Loader::q_tile(owned, index);
      Softmax softmax;
      Blend blends[2];
      float out[V_DIM / 2] = {};
      if (job.has_steps) {
        u32 weights[KEYS / 4];
        auto k = Keys::full_at(steps);
        Step step = load_shared<Step>(k.note());
        const auto scores_of = [&] { return Scores{params, tile, step.first_key, row_of(0)}; };
        Mask mask;
        const auto read_mask = [&] {
          if (!step.is_masked) return;
          const u32 table = k.note() + sizeof(Step) + index * packing.tokens * TABLE_ENTRY_BYTES;
          mask = Mask::of(load_interval(table, packing, 0), load_interval(table, packing, 1));
          pin(mask.visible);
        };
        // Returns what the scores have yet to be multiplied by.
        const auto adjust = [&](auto& scores) {
          const float scale = scores_of().adjust(scores);
          if (step.is_masked) mask.hide(scores);
          return scale;
        };
        bool has_keys;
        const auto weigh = [&](auto& scores) {
          // Asks early about the next step's keys, unless they are another item's and so far off.
          k = Keys::at(steps + !step.is_last);
          has_keys = k.ask_full().is_over;
          softmax.weigh(scores);
          scores_of().drop_weights(scores);
          to_operand<Element>(weights, scores);
        };

        // The first step holds what whole steps leave over, so it is only as wide as it must be.
        const auto first_step = [&](auto width) {
          float scores[decltype(width)::value / 2];
          start_dots<Element>(scores, q, KTile{k.tiles()});
          read_mask();
          await_products<0>(scores);
          const float scale = adjust(scores);
          k.release();
          softmax.look_at(scores, scale, params.scoring.most_lag);
          weigh(scores);
        };
        if (KEYS > 32 && step.keys <= 32) {
          first_step(Constant<32>());
        } else if (KEYS > 64 && step.keys <= 64) {
          first_step(Constant<(KEYS > 64 ? 64 : KEYS)>());
        } else {
          first_step(Constant<KEYS>());
        }

        while (!step.is_last) {
          float scores[KEYS / 2];
          if (!has_keys) k.await_full();
          const auto v = Values::at(steps++);
          const auto values = v.ask_full();
          step = load_shared<Step>(k.note());
          read_mask();
          await_baton(group);
          start_dots<Element>(scores, q, KTile{k.tiles()});
          await_all(values);
          start_sum<Element>(out, weights, VTile{v.tiles()});
          if (!HOLDS_BATON) pass_baton(group);
          await_products<1>(scores);
          const float scale = adjust(scores);
          k.release();
          if (HOLDS_BATON) pass_baton(group);
          softmax.look_at(scores, scale, params.scoring.most_lag);
          await_products<0>(out, weights);
          v.release();
          softmax.rescale(out);
          weigh(scores);
        }

        const auto v = Values::full_at(steps++);
        start_sum<Element>(out, weights, VTile{v.tiles()});
        blend_rows(params, tile, softmax, blends);
        await_products<0>(out, weights);
        v.release();
      } else {
        blend_rows(params, tile, softmax, blends);
      }

      finish_out(params, tile, job.sums.last_key_block, blends, Scores::gain(params), out);
      const auto store_lse = [&] {
        if (V_DIM == WHOLE_V_DIM || params.is_last_slice) {
          store_statistic(params, params.lse, tile, blends[0].lse, blends[1].lse);
        }
      };
      // A next piece may read LSE as soon as the results are handed over.
      const bool keeps_sums = params.key_block < job.sums.last_key_block;
      if (keeps_sums) store_lse();
      typename Loader::OutTile{q.address}.template write<Element>(out);
      owned.hand_over_results();
      // These come last, or the fence would wait for them.
      if (!keeps_sums) store_lse();
      if (tile.end > job.first_remainder && params.remainder.address)
        store_remainder<Element>(params, tile, out);
      raise_max_logits(params, tile, softmax);
      __syncwarp();  // Or ptxas takes this loop for divergent, and uses no uniform registers in it.
    }
  }

  static DEVICE void run(const Sm90Params& params) {
    start_block([] { Loader::initialize(); });
    if (const int group = math_group(); group >= 0) {
      grow_registers<GROUPS == 4 ? 112 : GROUPS == 3 ? 160 : 232>();
      return math(params.attention, group);
    }
    shrink_registers<GROUPS == 2 ? 40 : 32>();
    const int warp = warp_index();
    if (warp == 0) {
      Loader::load(params);
    } else if (warp == 1 && elect()) {
      Loader::store(params);
    } else if (warp == 2) {
      Loader::scout(params.attention);
    }
  }
};

}  // namespace

#undef FORWARD
#define FORWARD(...) INSTANCE(sm90_forward, Sm90Params, __VA_ARGS__)
#include "sm90/instances.inc"
