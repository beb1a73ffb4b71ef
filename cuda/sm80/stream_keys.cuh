// The pipeline of the forward and dQ kernels: four warps own one or two query tiles, and keys and
// values stream past.
//
// A step uses one of those early and the other late, so each is loaded while the other is in use
// and neither needs a second buffer. That leaves room for two blocks on a multiprocessor, which
// fill each other's gaps.
#pragma once

#include "common/scores.cuh"
#include "sm80/view.cuh"

template <int BANDS, int KEYS>
struct StreamKeys {
  static constexpr int THREADS = 128, ROWS = BANDS * TILE_ROWS;

  const AttentionParams& params;
  QueryItem item;
  int pack;

  // No item waits for another, so blocks need not claim theirs.
  DEVICE explicit StreamKeys(const AttentionParams& params) : params(params) {
    const Claim claim = claim_at(params.work, blockIdx.x);
    item = entry_of<QueryItem>(params.work.items, claim.item);
    pack = claim.head;
  }

  DEVICE QueryTile tile(int band) const {
    return QueryTile::among(params.packing, pack, item.first_row, item.end_row, item.sums.unit,
                            band);
  }

  // They have arrived by the first step.
  template <int DIM>
  DEVICE void load_queries(Tile<ROWS, DIM> to, const Tensor& tensor) const {
    if (item.first_segment == item.end_segment) return;
    to.template load<THREADS>(tensor.dim, [&](int row) { return row_at(tensor, row); });
  }

  template <class Element, int DIM>
  DEVICE void store_queries(const Tensor& tensor, Tile<ROWS, DIM> through, int band,
                            const float (&values)[DIM / 2]) const {
    through.template store<Element>(band * TILE_ROWS + first_warp_row(), values, tensor.dim,
                                    [&](int row) { return row_at(tensor, row); });
  }

  // For each step that the warp meets, runs `start(products)` once `early` holds the step's rows of
  // `early_tensor`, and then `finish(products, first_key, view)` once `late` is ready too.
  template <class Early, class Late, class Start, class Finish>
  DEVICE void run(Early early, const Tensor& early_tensor, Late late, const Tensor& late_tensor,
                  Start start, Finish finish) const {
    const Packing& packing = params.packing;
    const int kv_head = u32(pack) / packing.parts;
    const auto load = [&](auto to, const Tensor& tensor, int first, int end) {
      // Hidden, so that the head's address is not kept in registers through the loop.
      u32 head[] = {u32(kv_head)};
      pin(head);
      to.template load_keys<THREADS>(tensor, head[0], first, end);
      cp_async_commit();
    };
    const auto await_load = [] {
      cp_async_wait<0>();
      __syncthreads();
    };
    // Spare rows take the last token's interval.
    const int token = item.first_row + lane_band<BANDS>() * packing.tokens +
                      min(lane_row() * packing.reciprocal >> 16, packing.tokens - 1);

#pragma unroll 1
    for (int index = item.first_segment; index < item.end_segment; ++index) {
      const Segment segment = entry_of<Segment>(params.work.segments, index);
      load(early, early_tensor, segment.start, segment.end);
      const Interval seen = find_interval(params.work, segment, token);
#pragma unroll 1
      for (int first = segment.start; first < segment.end; first += KEYS) {
        const View<KEYS> view(seen.start - first, seen.end - first);
        const bool meets = view.meets();
        float products[BANDS][KEYS / 2];
        await_load();
        load(late, late_tensor, first, segment.end);
        if (meets) {
          // Only here do the zeros become operands of the first products, and cost nothing.
#pragma unroll
          for (int i = 0; i < BANDS * KEYS / 2; ++i) products[i / (KEYS / 2)][i % (KEYS / 2)] = 0;
          start(products);
        }
        await_load();
        if (first + KEYS < segment.end) load(early, early_tensor, first + KEYS, segment.end);
        if (meets) finish(products, first, view);
      }
    }
  }

 private:
  DEVICE Row row_at(const Tensor& tensor, u32 row) const {
    return query_row(params, tensor, tile(row / TILE_ROWS), row % TILE_ROWS);
  }
};
