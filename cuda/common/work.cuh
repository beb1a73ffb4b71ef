// Reads the host's work list, and finds the tokens and heads of a query tile's rows.
#pragma once

#include "common/fragment.cuh"

struct Claim {
  int item;  // Negative once the list is exhausted.
  int head;
};

// What claim number `turn` stands for. `claims` in tiles/order.rs lists the same order.
DEVICE Claim claim_at(const Work& work, u32 turn) {
  const u32 in_first_wave = work.waves[0].items * work.heads;
  const bool second = turn >= in_first_wave;
  const Wave wave = second ? work.waves[1] : work.waves[0];
  if (second) turn -= in_first_wave;
  if (turn >= wave.items * work.heads) return {-1, 0};

  const u32 first_head = turn / (wave.items * wave.band) * wave.band;
  const u32 band = min(wave.band, work.heads - first_head);
  turn -= first_head * wave.items;
  return {int((second ? work.waves[0].items : 0) + turn / band), int(first_head + turn % band)};
}

// For a whole warp. Even a block's first item is claimed, never implied by its index: items wait
// for earlier ones, which must therefore belong to blocks that are running.
DEVICE Claim claim_next(const Work& work) {
  u32 turn = 0;
  if (lane() == 0) turn = atomicAdd(work.claims, 1u);
  return claim_at(work, __shfl_sync(ALL_LANES, turn, 0));
}

struct Interval {
  int start, end;
};

// The columns that `row`, one of the span's, meets.
DEVICE Interval interval_of(const Span& span, int row) {
  const auto edge = [&](u32 first) {
    return int(first & ~EDGE_MOVES) + (first & EDGE_MOVES ? row - span.first_row : 0);
  };
  return {edge(span.start), edge(span.end)};
}

template <class T>
DEVICE T* address_of(const Tensor& tensor, u64 row, u64 head) {
  return reinterpret_cast<T*>(tensor.address + row * tensor.row_bytes + head * tensor.head_bytes);
}

struct Query {
  int token, head;
  bool real;  // Neither a spare row nor past the last query.
};

struct QueryTile {
  int pack, index;

  // Its place in scratch.
  DEVICE u64 slot(const Packing& packing) const { return u64(pack) * packing.tiles + index; }

  DEVICE Query query(const Packing& packing, int queries, int row) const {
    const int later = row * packing.reciprocal >> 16;
    const int token = index * packing.tokens + later;
    return {token, (pack - later) * packing.heads + row, later < packing.tokens && token < queries};
  }
};
