// The item of a kernel that owns queries: where its rows lie, and how they and its keys move.
#pragma once

#include "common/scores.cuh"
#include "sm80/view.cuh"

template <int TILES>
struct OwnedQueries {
  static constexpr int THREADS = 128, ROWS = TILES * TILE_ROWS;

  const AttentionParams& params;
  QueryItem item;
  int pack;

  // No item waits for another, so blocks need not claim theirs.
  DEVICE explicit OwnedQueries(const AttentionParams& params) : params(params) {
    const Claim claim = claim_at(params.work, blockIdx.x);
    item = entry_of<QueryItem>(params.work.items, claim.item);
    pack = claim.head;
  }

  DEVICE QueryTile tile(int index) const {
    return QueryTile::among(params.packing, pack, item.first_row, item.end_row, item.sums.unit,
                            index);
  }

  // The first step's wait covers this copy too.
  template <int DIM>
  DEVICE void load_queries(Tile<ROWS, DIM> to, const Tensor& tensor) const {
    if (item.first_segment == item.end_segment) return;
    to.template load<THREADS>(tensor.dim, [&](int row) { return row_at(tensor, row); });
  }

  template <class Element, int DIM>
  DEVICE void store_queries(const Tensor& tensor, Tile<ROWS, DIM> through, int index,
                            const float (&values)[DIM / 2]) const {
    through.template store<Element>(index * TILE_ROWS + first_warp_row(), values, tensor.dim,
                                    [&](int row) { return row_at(tensor, row); });
  }

  // Starts to copy a step's keys or values, with zeros from `end` on.
  template <int KEYS, int DIM>
  DEVICE void load_keys(Tile<KEYS, DIM> to, const Tensor& tensor, int first, int end) const {
    // Hidden from the compiler, or it keeps the head's address in registers through the loop.
    u32 head[] = {u32(pack) / params.packing.parts};
    pin(head);
    to.template load_keys<THREADS>(tensor, head[0], first, end);
    cp_async_commit();
  }

  // The token whose interval this lane keeps for its `View`. Spare rows take the tile's last.
  DEVICE int lane_token() const {
    static_assert(TILES <= 2, "a warp has a lane for each of at most 32 rows");
    const Packing& packing = params.packing;
    const int index = lane() / 16 % TILES, row = first_warp_row() + lane() % 16;
    return item.first_row + index * packing.tokens +
           min(row * packing.reciprocal >> 16, packing.tokens - 1);
  }

 private:
  DEVICE Row row_at(const Tensor& tensor, u32 row) const {
    return query_row(params, tensor, tile(row / TILE_ROWS), row % TILE_ROWS);
  }
};

// Waits for the block's copies. No warp gets past before all are done with the previous tile.
DEVICE void await_loads() {
  cp_async_wait<0>();
  __syncthreads();
}
