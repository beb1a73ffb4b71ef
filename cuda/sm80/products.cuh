// A warp's products with tiles in shared memory.
//
// A warp holds FRAGMENTS fragments of 16 rows. Each load of a right operand serves all of
// them: with one fragment, shared memory is as busy as the tensor cores.
#pragma once

#include "sm80/tile.cuh"

// Among the TILE_ROWS that four warps share.
DEVICE int first_warp_row() { return threadIdx.x % 128 / 32 * 16; }

// scores = left right^T, where `load_left(registers, column)` gives 16 columns of each fragment.
template <class Element, int FRAGMENTS, int N, int ROWS, int DIM, class LoadLeft>
DEVICE void set_dots(float (&scores)[FRAGMENTS][N], LoadLeft load_left, Tile<ROWS, DIM> tile) {
  constexpr int COLUMNS = 2 * N;
  // These zeros become operands of the first products, and cost nothing.
#pragma unroll
  for (int i = 0; i < FRAGMENTS * N; ++i) scores[i / N][i % N] = 0;
#pragma unroll
  for (int column = 0; column < DIM; column += 16) {
    u32 addresses[COLUMNS / 16], left[4 * FRAGMENTS], right[COLUMNS / 4];
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) addresses[i] = tile.across(16 * i, column);
    load_left(left, column);
    ldmatrices<false>(right, addresses);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      mma<Element, COLUMNS>(scores[fragment], left + 4 * fragment, right);
    }
  }
}

// A left operand that is read from a tile, whose fragments begin APART rows from each other.
template <int FRAGMENTS, int APART, int ROWS, int DIM>
struct FragmentsOfTile {
  Tile<ROWS, DIM> tile;
  int first_row;

  DEVICE void operator()(u32* to, int column) const {
    u32 addresses[FRAGMENTS];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      addresses[fragment] = tile.downwards(first_row, fragment * APART, column);
    }
    ldmatrices<false>(to, addresses);
  }
};

template <int FRAGMENTS, int APART = TILE_ROWS, int ROWS, int DIM>
DEVICE FragmentsOfTile<FRAGMENTS, APART, ROWS, DIM> fragments_of(Tile<ROWS, DIM> tile,
                                                                 int first_row) {
  return {tile, first_row};
}

// sums += left tile, for the tile's first DEPTH rows. `load_left(registers, row)` gives each
// fragment's weights of 16 of them. Of SHARERS warps, each sums its own strips of columns.
template <class Element, int DEPTH, int SHARERS, int FRAGMENTS, int N, int ROWS, int DIM,
          class LoadLeft>
DEVICE void add_rows(float (&sums)[FRAGMENTS][N], LoadLeft load_left, Tile<ROWS, DIM> tile,
                     int share) {
  static_assert(2 * N * SHARERS == DIM, "the sharers' sums must cover the tile's columns");
  constexpr int STRIPS = N / 8, AT_ONCE = STRIPS % 4 == 0 ? 4 : STRIPS % 2 == 0 ? 2 : 1;
#pragma unroll
  for (int row = 0; row < DEPTH; row += 16) {
    u32 left[4 * FRAGMENTS];
    load_left(left, row);
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip += AT_ONCE) {
      u32 addresses[AT_ONCE], right[4 * AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        addresses[i] = tile.downwards_in_strip(share, row, 16 * SHARERS * (strip + i));
      }
      ldmatrices<true>(right, addresses);
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        mma<Element, 16 * AT_ONCE>(sums[fragment] + 8 * strip, left + 4 * fragment, right);
      }
    }
  }
}

// sums += weights tile, with the weights rounded to Element.
template <class Element, int FRAGMENTS, int N, int ROWS, int DIM>
DEVICE void add_weighted(float (&sums)[FRAGMENTS][DIM / 2], const float (&weights)[FRAGMENTS][N],
                         Tile<ROWS, DIM> tile) {
  u32 rounded[FRAGMENTS][N / 2];
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
    to_operand<Element>(rounded[fragment], weights[fragment]);
  const auto load_left = [&](u32* to, int row) {
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS; ++i) to[i] = rounded[i / 4][row / 4 + i % 4];
  };
  add_rows<Element, 2 * N, 1>(sums, load_left, tile, 0);
}
