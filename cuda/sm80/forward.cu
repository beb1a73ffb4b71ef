// out = softmax(Q K^T) V, and LSE.
//
// Four warps own one or two query tiles of 64 rows, 16 rows of each to a warp, and KEYS keys and
// values stream past in each step:
//
//   math     S = Q K^T | softmax, out += P V | S = Q K^T ...
//   copies   V         | the next K          | V ...
//
// K and V each load while the other is in use, so neither needs a second buffer. That leaves room
// for two blocks on a multiprocessor, which fill each other's gaps.
#include "common/finish_queries.cuh"
#include "common/instances.cuh"
#include "common/remainder.cuh"
#include "sm80/query_item.cuh"

namespace {

template <class Element, int QK_DIM, int WHOLE_V_DIM, Variant VARIANT, const Instance& SIZES>
struct Kernel {
  static constexpr int V_DIM = WHOLE_V_DIM < SLICE_COLUMNS ? WHOLE_V_DIM : SLICE_COLUMNS;
  static constexpr int TILES = SIZES.tiles, KEYS = SIZES.keys;
  using Owned = OwnedQueries<TILES>;
  using Scores = ScoreTile<VARIANT, Rows::Queries>;

  static DEVICE void run(const AttentionParams& params) {
    const Tile<Owned::ROWS, QK_DIM> q = {shared_base()};
    const Tile<KEYS, QK_DIM> k = {q.address + q.BYTES};
    const Tile<KEYS, V_DIM> v = {k.address + k.BYTES};
    static_assert(q.BYTES + k.BYTES + v.BYTES <= SIZES.kib << 10, "`kib` is too small");
    const Owned owned(params);
    owned.load_queries(q, params.q);

    Softmax softmax[TILES];
    float out[TILES][V_DIM / 2] = {};
    const int token = owned.lane_token();
#pragma unroll 1
    for (int index = owned.item.first_segment; index < owned.item.end_segment; ++index) {
      const Segment segment = entry_of<Segment>(params.work.segments, index);
      owned.load_keys(k, params.k, segment.start, segment.end);
      const Interval seen = find_interval(params.work, segment, token);
#pragma unroll 1
      for (int first_key = segment.start; first_key < segment.end; first_key += KEYS) {
        const View<KEYS> view(seen.start - first_key, seen.end - first_key);
        const bool meets = view.meets();
        float scores[TILES][KEYS / 2];

        await_loads();  // K is there, and V's tile is free.
        owned.load_keys(v, params.v, first_key, segment.end);
        if (meets) set_dots<Element>(scores, fragments_of<TILES>(q, first_warp_row()), k);

        await_loads();  // V is there, and K's tile is free.
        if (first_key + KEYS < segment.end)
          owned.load_keys(k, params.k, first_key + KEYS, segment.end);
        if (!meets) continue;

        // Each part runs for both tiles before the next, so that their latencies overlap.
        const auto scores_of = [&](int tile) {
          return Scores{params, owned.tile(tile), first_key, row_of(0)};
        };
        float scale;
#pragma unroll
        for (int i = 0; i < TILES; ++i) scale = scores_of(i).adjust(scores[i]);
        if (view.hides_any()) {
#pragma unroll
          for (int i = 0; i < TILES; ++i) view.hide(scores[i], i);
        }
#pragma unroll
        for (int i = 0; i < TILES; ++i)
          softmax[i].move_offset(scores[i], scale, params.scoring.most_lag);
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
          softmax[i].round_if_extreme(scores[i], scale);
          softmax[i].rescale(out[i]);
        }
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
          softmax[i].weigh(scores[i]);
          scores_of(i).drop_weights(scores[i]);
        }
        add_weighted<Element>(out, scores, v);
      }
    }

#pragma unroll
    for (int fragment = 0; fragment < TILES; ++fragment) {
      Blend blends[2];
      const QueryTile tile = owned.tile(fragment);
      blend_rows(params, tile, softmax[fragment], blends);
      if (V_DIM == WHOLE_V_DIM || params.is_last_slice) {
        store_statistic(params, params.lse, tile, blends[0].lse, blends[1].lse);
      }
      finish_out(params, tile, owned.item.sums.last_key_block, blends, Scores::gain(params),
                 out[fragment]);
      if (params.remainder.address) store_remainder<Element>(params, tile, out[fragment]);
      const Tile<Owned::ROWS, V_DIM> stage = {q.address};
      owned.template store_queries<Element>(params.out, stage, fragment, out[fragment]);
      raise_max_logits(params, tile, softmax[fragment]);
    }
  }
};

}  // namespace

#undef FORWARD
#define FORWARD(...) INSTANCE(sm80_forward, AttentionParams, __VA_ARGS__)
#include "sm80/instances.inc"
