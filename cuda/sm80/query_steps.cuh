// The steps of the backward kernel: which rows of which query tile each takes, and how their
// queries, dO, LSE and delta reach shared memory.
#pragma once

#include "common/softmax.cuh"
#include "sm80/tile.cuh"

// The tiles of a visit run from the last to the first, each for all packs of the KV head.
template <int ROWS>
struct QueryStep {
  int visit;  // Negative after the item's last step.
  int start, end;
  int pack, first;  // The tile's.
  int row;          // The step's first, in the tile.

  static DEVICE QueryStep first_of(const AttentionParams& params, Claim claim, int visit) {
    const KeyItem* item = static_cast<const KeyItem*>(params.work.items) + claim.item;
    if (visit == load_global(&item->end_segment)) return {-1};
    const Segment segment = entry_of<Visit>(params.work.segments, visit).segment;
    const int last = segment.end - 1,
              first = last - u32(last - segment.start) % params.packing.tokens;
    return {visit, segment.start, segment.end, claim.head * params.packing.parts, first, 0};
  }

  DEVICE QueryStep next(const AttentionParams& params, Claim claim) const {
    const Packing& packing = params.packing;
    const int first_pack = claim.head * packing.parts;
    if (!ends_tile(packing)) return {visit, start, end, pack, first, row + ROWS};
    if (pack + 1 < first_pack + packing.parts) return {visit, start, end, pack + 1, first, 0};
    if (first > start) return {visit, start, end, first_pack, first - packing.tokens, 0};
    return first_of(params, claim, visit + 1);
  }

  DEVICE QueryTile tile(const Packing& packing) const {
    return QueryTile::among(packing, pack, first, end, 0, 0);
  }

  DEVICE bool ends_tile(const Packing& packing) const {
    return ROWS == TILE_ROWS || row + ROWS >= min(end - first, packing.tokens) * packing.heads;
  }

  // The rows that hold these tokens, counted from the step's first.
  DEVICE Interval rows_of(const Packing& packing, Interval tokens) const {
    const auto row_of_token = [&](int token) {
      const int later = min(max(token - first, 0), packing.tokens);
      // Spare rows need no mask: their statistics give them no weight.
      return (later == packing.tokens ? TILE_ROWS : later * packing.heads) - row;
    };
    return {row_of_token(tokens.start), row_of_token(tokens.end)};
  }
};

// One step's rows in shared memory. The block's last LOADERS threads copy the tiles.
template <int ROWS, int QK_DIM, int V_DIM, int THREADS, int LOADERS>
struct QuerySlot {
  using QTile = Tile<ROWS, QK_DIM>;
  using OutTile = Tile<ROWS, V_DIM>;
  static constexpr u32 LSES = QTile::BYTES + OutTile::BYTES, DELTAS = LSES + 4 * ROWS;
  // For each 32 rows, whether one has an extreme LSE.
  static constexpr u32 FLAGS = DELTAS + 4 * ROWS, BYTES = FLAGS + 128;

  u32 address;

  DEVICE QTile q() const { return {address}; }
  DEVICE OutTile d_out() const { return {address + QTile::BYTES}; }

  DEVICE void start_load(const AttentionParams& params, QueryStep<ROWS> step) const {
    const QueryTile tile = step.tile(params.packing);
    const auto load = [&](auto to, const Tensor& tensor) {
      to.template load<LOADERS>(
          tensor.dim, [&](int row) { return query_row(params, tensor, tile, step.row + row); });
    };
    if (int(threadIdx.x) >= THREADS - LOADERS) load(q(), params.q), load(d_out(), params.d_out);
    if (threadIdx.x < ROWS) {
      const Query query = tile.query(params.packing, step.row + threadIdx.x);
      cp_async<4>(own_place() + DELTAS, statistic_of(params.delta, query), query.real);
      cp_async<4>(own_place() + LSES, statistic_of(params.lse, query), query.real);
    }
    cp_async_commit();
  }

  // After this and a barrier, every warp can use the slot.
  DEVICE void finish_load(const AttentionParams& params, QueryStep<ROWS> step) const {
    cp_async_wait<0>();
    if (threadIdx.x >= max(ROWS, 32)) return;
    __syncwarp();  // Neighbours' copies share a 16-byte chunk.
    float2 statistics = {};
    if (threadIdx.x < ROWS) {
      const u32 lse = own_place() + LSES, delta = own_place() + DELTAS;
      const Query query = step.tile(params.packing).query(params.packing, step.row + threadIdx.x);
      statistics = backward_statistics(query.real ? load_shared<float>(lse) : -INFINITY,
                                       load_shared<float>(delta));
      store_shared(lse, statistics.x), store_shared(delta, statistics.y);
    }
    const u32 extreme = __any_sync(ALL_LANES, is_extreme(statistics));
    if (lane() == 0) store_shared(address + FLAGS + threadIdx.x / 32 * 4, extreme);
  }

  DEVICE bool has_extreme_lse(int row) const {
    return load_shared<u32>(address + FLAGS + row / 32 * 4) != 0;
  }

  // The LSE and delta for register `i` of scores whose columns are the rows from `first_row` on.
  DEVICE float2 statistics(int first_row, int i) const {
    const auto read = [&](u32 array) {
      const u32 place = first_row + i / 8 * 16 + threadIdx.x % 4 * 4;
      const auto four = load_shared<float4>(address + array + 4 * place);
      return i / 4 % 2 ? (i % 2 ? four.w : four.z) : (i % 2 ? four.y : four.x);
    };
    return {read(LSES), read(DELTAS)};
  }

 private:
  // Where row `threadIdx.x` has its statistics: a thread finds the four columns that it holds of
  // every sixteen side by side.
  DEVICE u32 own_place() const {
    const u32 row = threadIdx.x;
    return address + 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2);
  }
};
