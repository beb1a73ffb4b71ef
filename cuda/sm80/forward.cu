// out = softmax(Q K^T) V, and LSE.
#include "common/finish_queries.cuh"
#include "common/instances.cuh"
#include "common/remainder.cuh"
#include "sm80/stream_keys.cuh"

namespace {

template <class Element, int QK_DIM, int WHOLE_V_DIM, Variant VARIANT, const Instance& SIZES>
struct Kernel {
  static constexpr int V_DIM = WHOLE_V_DIM < SLICE_COLUMNS ? WHOLE_V_DIM : SLICE_COLUMNS;
  static constexpr int BANDS = SIZES.tiles, KEYS = SIZES.keys;
  using Pipeline = StreamKeys<BANDS, KEYS>;
  using Scores = ScoreTile<VARIANT, Rows::Queries>;

  static DEVICE void run(const AttentionParams& params) {
    const Tile<Pipeline::ROWS, QK_DIM> q = {shared_base()};
    const Tile<KEYS, QK_DIM> k = {q.address + q.BYTES};
    const Tile<KEYS, V_DIM> v = {k.address + k.BYTES};
    static_assert(q.BYTES + k.BYTES + v.BYTES <= SIZES.kib << 10);
    const Pipeline pipeline(params);
    pipeline.load_queries(q, params.q);

    Softmax softmax[BANDS];
    float out[BANDS][V_DIM / 2] = {};
    pipeline.run(
        k, params.k, v, params.v,
        [&](auto& scores) { add_dots<Element>(scores, bands_of<BANDS>(q, first_warp_row()), k); },
        [&](auto& scores, int first_key, View<KEYS> view) {
#pragma unroll
          for (int band = 0; band < BANDS; ++band) {
            const Scores tile = {params, pipeline.tile(band), first_key, row_of(0)};
            const float scale = tile.adjust(scores[band]);
            view.hide(scores[band], band);
            softmax[band].look_at(scores[band], scale, params.scoring.most_lag);
            softmax[band].weigh(scores[band]);
            tile.drop_weights(scores[band]);
            softmax[band].rescale(out[band]);
          }
          add_weighted<Element>(out, scores, v);
        });

#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      Blend blends[2];
      const QueryTile tile = pipeline.tile(band);
      blend_rows(params, tile, softmax[band], blends);
      if (V_DIM == WHOLE_V_DIM || params.is_last_slice) {
        store_statistic(params, params.lse, tile, blends[0].lse, blends[1].lse);
      }
      finish_out(params, tile, pipeline.item.sums.last_block, blends, Scores::gain(params),
                 out[band]);
      if (params.remainder.address) store_remainder<Element>(params, tile, out[band]);
      const Tile<Pipeline::ROWS, V_DIM> stage = {q.address};
      pipeline.template store_queries<Element>(params.out, stage, band, out[band]);
    }
  }
};

}  // namespace

#undef FORWARD
#define FORWARD(...) INSTANCE(sm80_forward, AttentionParams, __VA_ARGS__)
#include "sm80/instances.inc"
