// The end of a query tile's out or dQ, which pass through sums from one block of keys to the next.
#pragma once

#include "common/softmax.cuh"
#include "common/sums.cuh"

// Finishes the softmax of the thread's rows, counting the sink or the earlier blocks.
DEVICE void blend_rows(const AttentionParams& params, QueryTile tile, const Softmax& softmax,
                       Blend (&blends)[2]) {
  float others[2] = {-INFINITY, -INFINITY};
  if (params.key_block > 0 || params.sinks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = tile.query(params.packing, row_of(half));
      const float* other =
          params.key_block > 0 ? statistic_of(params.lse, query) : params.sinks + query.head;
      if (query.real) others[half] = load_global(other);
    }
  }
  blends[0] = softmax.finish(0, others[0]), blends[1] = softmax.finish(1, others[1]);
}

// Writes a value such as LSE for the quad's two rows. Two of its threads take one each.
DEVICE void store_statistic(const AttentionParams& params, const Tensor& to, QueryTile tile,
                            float upper, float lower) {
  const int half = lane() % 2;
  const Query query = tile.query(params.packing, row_of(half));
  if (query.real && lane() % 4 < 2) store_global(statistic_of(to, query), half ? lower : upper);
}

// Raises each head's largest score to those of the quad's two rows, if that is asked for.
DEVICE void raise_max_logits(const AttentionParams& params, QueryTile tile,
                             const Softmax& softmax) {
  if (!params.max_logits) return;
  const int half = lane() % 2;
  const Query query = tile.query(params.packing, row_of(half));
  if (!query.real || lane() % 4 >= 2) return;
  const float score = half ? softmax.offset[1] : softmax.offset[0];
  float* of_head = params.max_logits + query.head;
  // All blocks share a few addresses, and most of them have nothing to add. Adding 0 turns -0 into
  // +0, or the order of blocks could decide the sign.
  if (score > load_relaxed(of_head)) max_global(of_head, score + 0.0f);
}

// Normalises `out`, and merges it with the other blocks'.
template <int N>
DEVICE void finish_out(const AttentionParams& params, QueryTile tile, int last_key_block,
                       const Blend (&blends)[2], float gain, float (&out)[N]) {
  scale_rows(out, blends[0].first * gain, blends[1].first * gain);
  if (params.key_block > 0) {
    query_sums<2 * N>(params, tile).add_to(out, blends[0].second, blends[1].second);
  }
  if (params.key_block < last_key_block) query_sums<2 * N>(params, tile).store(out);
}

// Adds the other blocks' dQ, and applies the scale.
template <int N>
DEVICE void finish_d_q(const AttentionParams& params, QueryTile tile, int last_key_block,
                       float (&d_q)[N]) {
  if (params.key_block > 0) query_sums<2 * N>(params, tile).add_to(d_q);
  if (params.key_block < last_key_block) query_sums<2 * N>(params, tile).store(d_q);
  scale_rows(d_q, params.scoring.scale, params.scoring.scale);
}
