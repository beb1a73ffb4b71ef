// The split backward pass's dQ = dS K, with dP and S computed again: three products.
#include "common/finish_queries.cuh"
#include "common/instances.cuh"
#include "sm80/stream_keys.cuh"

namespace {

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
struct Kernel {
  static constexpr int BANDS = SIZES.tiles, KEYS = SIZES.keys;
  using Pipeline = StreamKeys<BANDS, KEYS>;
  using Scores = ScoreTile<VARIANT, Rows::Queries>;

  static DEVICE void run(const AttentionParams& params) {
    const Tile<Pipeline::ROWS, QK_DIM> q = {shared_base()};
    const Tile<Pipeline::ROWS, V_DIM> d_out = {q.address + q.BYTES};
    const Tile<KEYS, QK_DIM> k = {d_out.address + d_out.BYTES};
    const Tile<KEYS, V_DIM> v = {k.address + k.BYTES};
    static_assert(q.BYTES + d_out.BYTES + k.BYTES + v.BYTES <= SIZES.kib << 10);
    const Pipeline pipeline(params);
    pipeline.load_queries(d_out, params.d_out);
    pipeline.load_queries(q, params.q);

    float2 statistics[BANDS][2];
    bool extreme = false;
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Query query = pipeline.tile(band).query(params.packing, row_of(half));
        statistics[band][half] = backward_statistics(read_statistic(params.lse, query, -INFINITY),
                                                     read_statistic(params.delta, query, 0));
        extreme |= is_extreme(statistics[band][half]);
      }
    }
    extreme = __any_sync(ALL_LANES, extreme);

    float d_q[BANDS][QK_DIM / 2] = {};
    pipeline.run(
        v, params.v, k, params.k,
        [&](auto& d_scores) {
          add_dots<Element>(d_scores, bands_of<BANDS>(d_out, first_warp_row()), v);
        },
        [&](auto& d_scores, int first_key, View<KEYS> view) {
          float scores[BANDS][KEYS / 2] = {};
          add_dots<Element>(scores, bands_of<BANDS>(q, first_warp_row()), k);
#pragma unroll
          for (int band = 0; band < BANDS; ++band) {
            const auto own = [&](int i) { return statistics[band][half_of(i)]; };
            const Scores tile = {params, pipeline.tile(band), first_key, row_of(0)};
            const auto shaping = tile.shape(scores[band]);
            view.hide(scores[band], band);
            const float factor = prepare_exponents(scores[band], shaping.scale, extreme, own);
            to_probabilities(scores[band], factor, own);
            tile.differentiate(scores[band], d_scores[band], shaping, own);
          }
          add_weighted<Element>(d_q, d_scores, k);
        });

#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      finish_d_q(params, pipeline.tile(band), pipeline.item.sums.last_block, d_q[band]);
      pipeline.template store_queries<Element>(params.d_q, q, band, d_q[band]);
    }
  }
};

}  // namespace

#undef BACKWARD_QUERIES
#define BACKWARD_QUERIES(...) INSTANCE(sm80_backward_queries, AttentionParams, __VA_ARGS__)
#include "sm80/instances.inc"
