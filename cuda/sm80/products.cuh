// A warp's products with tiles in shared memory.
//
// A warp holds BANDS bands of 16 rows, TILE_ROWS apart. Each load of a right operand serves all of
// them: with one band, shared memory is as busy as the tensor cores.
#pragma once

#include "sm80/tile.cuh"

// Among the TILE_ROWS that four warps share.
DEVICE int first_warp_row() { return threadIdx.x % 128 / 32 * 16; }

// scores += left right^T, where `load_left(registers, column)` gives 16 columns of each band.
template <class Element, int BANDS, int COLUMNS, int DIM, class LoadLeft>
DEVICE void add_dots(float (&scores)[BANDS][COLUMNS / 2], LoadLeft load_left,
                     Tile<COLUMNS, DIM> tile) {
#pragma unroll
  for (int column = 0; column < DIM; column += 16) {
    u32 addresses[COLUMNS / 16], left[4 * BANDS], right[COLUMNS / 4];
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) addresses[i] = tile.across(0, 16 * i, column);
    load_left(left, column);
    ldmatrices<false>(right, addresses);
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      mma<Element, COLUMNS>(scores[band], left + 4 * band, right);
    }
  }
}

// A left operand that is read from a tile each time.
template <int BANDS, int ROWS, int DIM>
struct BandsOfTile {
  Tile<ROWS, DIM> tile;
  int first_row;

  DEVICE void operator()(u32* to, int column) const {
    u32 addresses[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
      addresses[band] = tile.downwards(first_row, band * TILE_ROWS, column);
    }
    ldmatrices<false>(to, addresses);
  }
};

// A left operand of one band that is read once, and kept in registers.
template <int DIM>
struct KeptBand {
  u32 registers[DIM / 4];

  template <int ROWS>
  DEVICE KeptBand(BandsOfTile<1, ROWS, DIM> band) {
#pragma unroll
    for (int column = 0; column < DIM; column += 16) band(registers + column / 4, column);
  }

  DEVICE void operator()(u32* to, int column) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = registers[column / 4 + i];
  }
};

template <int BANDS, int ROWS, int DIM>
DEVICE BandsOfTile<BANDS, ROWS, DIM> bands_of(Tile<ROWS, DIM> tile, int first_row) {
  return {tile, first_row};
}

// sums += left tile, where `load_left(registers, row)` gives each band's weights of 16 rows.
template <class Element, int BANDS, int ROWS, int DIM, class LoadLeft>
DEVICE void add_rows(float (&sums)[BANDS][DIM / 2], LoadLeft load_left, Tile<ROWS, DIM> tile) {
#pragma unroll
  for (int row = 0; row < ROWS; row += 16) {
    u32 left[4 * BANDS];
    load_left(left, row);
#pragma unroll
    for (int column = 0; column < DIM; column += 64) {
      u32 addresses[4], right[16];
#pragma unroll
      for (int i = 0; i < 4; ++i) addresses[i] = tile.downwards(0, row, column + 16 * i);
      ldmatrices<true>(right, addresses);
#pragma unroll
      for (int band = 0; band < BANDS; ++band) {
        mma<Element, 64>(sums[band] + column / 2, left + 4 * band, right);
      }
    }
  }
}

// sums += weights tile, with the weights rounded to Element.
template <class Element, int BANDS, int ROWS, int DIM>
DEVICE void add_weighted(float (&sums)[BANDS][DIM / 2], const float (&weights)[BANDS][ROWS / 2],
                         Tile<ROWS, DIM> tile) {
  u32 rounded[BANDS][ROWS / 4];
#pragma unroll
  for (int band = 0; band < BANDS; ++band) to_operand<Element>(rounded[band], weights[band]);
  const auto load_left = [&](u32* to, int row) {
#pragma unroll
    for (int i = 0; i < 4 * BANDS; ++i) to[i] = rounded[i / 4][row / 4 + i % 4];
  };
  add_rows<Element>(sums, load_left, tile);
}
