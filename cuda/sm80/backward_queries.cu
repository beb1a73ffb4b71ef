// The split backward pass's dQ, in three products. It serves few queries against many keys, where
// the items of the fused kernel would queue up for the same sums.
//
// Its tiles are those of the forward kernel:
//
//   math     dP = dO V^T | S = Q K^T, dS, dQ += dS K | dP = dO V^T ...
//   copies   K           | the next V                | K ...
#include "common/finish_queries.cuh"
#include "common/instances.cuh"
#include "sm80/query_item.cuh"

namespace {

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
struct Kernel {
  static constexpr int TILES = SIZES.tiles, KEYS = SIZES.keys;
  using Owned = OwnedQueries<TILES>;
  using Scores = ScoreTile<VARIANT, Rows::Queries>;

  static DEVICE void run(const AttentionParams& params) {
    const Tile<Owned::ROWS, QK_DIM> q = {shared_base()};
    const Tile<Owned::ROWS, V_DIM> d_out = {q.address + q.BYTES};
    const Tile<KEYS, QK_DIM> k = {d_out.address + d_out.BYTES};
    const Tile<KEYS, V_DIM> v = {k.address + k.BYTES};
    static_assert(q.BYTES + d_out.BYTES + k.BYTES + v.BYTES <= SIZES.kib << 10,
                  "`kib` is too small");
    const Owned owned(params);
    owned.load_queries(d_out, params.d_out);
    owned.load_queries(q, params.q);

    float2 statistics[TILES][2];
    bool extreme = false;
#pragma unroll
    for (int fragment = 0; fragment < TILES; ++fragment) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Query query = owned.tile(fragment).query(params.packing, row_of(half));
        statistics[fragment][half] = backward_statistics(
            read_statistic(params.lse, query, -INFINITY), read_statistic(params.delta, query, 0));
        extreme |= is_extreme(statistics[fragment][half]);
      }
    }
    extreme = __any_sync(ALL_LANES, extreme);

    float d_q[TILES][QK_DIM / 2] = {};
    const int token = owned.lane_token();
#pragma unroll 1
    for (int index = owned.item.first_segment; index < owned.item.end_segment; ++index) {
      const Segment segment = entry_of<Segment>(params.work.segments, index);
      owned.load_keys(v, params.v, segment.start, segment.end);
      const Interval seen = find_interval(params.work, segment, token);
#pragma unroll 1
      for (int first_key = segment.start; first_key < segment.end; first_key += KEYS) {
        const View<KEYS> view(seen.start - first_key, seen.end - first_key);
        const bool meets = view.meets();
        float d_scores[TILES][KEYS / 2];

        await_loads();  // V is there, and K's tile is free.
        owned.load_keys(k, params.k, first_key, segment.end);
        if (meets) set_dots<Element>(d_scores, fragments_of<TILES>(d_out, first_warp_row()), v);

        await_loads();  // K is there, and V's tile is free.
        if (first_key + KEYS < segment.end)
          owned.load_keys(v, params.v, first_key + KEYS, segment.end);
        if (!meets) continue;
        float scores[TILES][KEYS / 2];
        set_dots<Element>(scores, fragments_of<TILES>(q, first_warp_row()), k);
#pragma unroll
        for (int fragment = 0; fragment < TILES; ++fragment) {
          const auto own = [&](int i) { return statistics[fragment][half_of(i)]; };
          const Scores tile = {params, owned.tile(fragment), first_key, row_of(0)};
          const auto shaping = tile.shape(scores[fragment]);
          view.hide(scores[fragment], fragment);
          const float factor = prepare_exponents(scores[fragment], shaping.scale, extreme, own);
          to_probabilities(scores[fragment], factor, own);
          tile.differentiate(scores[fragment], d_scores[fragment], shaping, own);
        }
        add_weighted<Element>(d_q, d_scores, k);
      }
    }

#pragma unroll
    for (int fragment = 0; fragment < TILES; ++fragment) {
      finish_d_q(params, owned.tile(fragment), owned.item.sums.last_key_block, d_q[fragment]);
      owned.template store_queries<Element>(params.d_q, q, fragment, d_q[fragment]);
    }
  }
};

}  // namespace

#undef BACKWARD_QUERIES
#define BACKWARD_QUERIES(...) INSTANCE(sm80_backward_queries, AttentionParams, __VA_ARGS__)
#include "sm80/instances.inc"
