// An accumulator whose columns several warps share. They are dealt out in strips of 16, so that a
// warp's addresses in a swizzled tile differ from each other by constants.
#pragma once

#include "sm80/tile.cuh"

// The first column of the strip that holds register `i`.
template <int SHARERS>
DEVICE int strip_column(int first_strip, int i) {
  return 16 * (first_strip + i / 8 * SHARERS);
}

// A warp rounds its 16 rows and writes them to `row_at(row)`, as far as column `dim`.
template <class Element, int SHARERS, int N, class RowAt>
DEVICE void store_strips(const float (&values)[N], int first_strip, u32 dim, RowAt row_at) {
  // A quad trades pairs until each of its threads has eight neighbouring columns of one row.
  // All trades come first, since ptxas moves none ahead of a store.
  uint4 eights[N / 8];
#pragma unroll
  for (int i = 0; i < N; i += 8) {
    const auto pair = [&](int at) { return pack<Element>(values[i + at], values[i + at + 1]); };
    eights[i / 8] = transposed_in_quad({pair(0), pair(2), pair(4), pair(6)});
  }
  const Row row = row_at(lane() / 4 + lane() % 2 * 8);
#pragma unroll
  for (int i = 0; i < N; i += 8) {
    const u32 column = strip_column<SHARERS>(first_strip, i) + lane() / 2 % 2 * 8;
    uint4* to = reinterpret_cast<uint4*>(row.address + 2 * column);
    if (row.real && column < dim) store_global(to, eights[i / 8]);
  }
}

template <int SHARERS, int N, class RowAt>
DEVICE void store_strips_f32(const float (&values)[N], int first_strip, u32 dim, RowAt row_at) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_at(lane() / 4 + 8 * half);
#pragma unroll
    for (int i = 2 * half; i < N; i += 4) {
      const u32 column = strip_column<SHARERS>(first_strip, i) + column_of(i % 8);
      if (row.real && column < dim) {
        store_global(reinterpret_cast<float2*>(row.address + 4 * column),
                     float2{values[i], values[i + 1]});
      }
    }
  }
}
