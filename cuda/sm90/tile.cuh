// 16-bit tiles in shared memory, and a warpgroup's products of them.
#pragma once

#include "common/fragment.cuh"

// A tile is a row of panels. A panel has 64 columns, swizzled as TMA and wgmma expect.
template <int ROWS, int COLUMNS>
struct Tile {
  static_assert(ROWS % 16 == 0 && COLUMNS % 64 == 0, "a tile is whole fragments by whole panels");
  static constexpr int PANELS = COLUMNS / 64;
  static constexpr u32 ROW_BYTES = 128, PANEL_BYTES = ROWS * ROW_BYTES;
  static constexpr u32 BYTES = PANELS * PANEL_BYTES;

  u32 address;

  // `row` is a multiple of 8.
  DEVICE Tile from_row(int row) const { return {address + row * ROW_BYTES}; }
  DEVICE Tile from_panel(int index) const { return {address + index * PANEL_BYTES}; }
  DEVICE Tile<ROWS, 64> panel(int index) const { return {address + index * PANEL_BYTES}; }

  // The operand for the `step`-th 16 terms of a product that sums over columns, or over rows.
  DEVICE u64 columns(int step) const { return operand(step / 4 * PANEL_BYTES + step % 4 * 32, 16); }
  DEVICE u64 rows(int step) const { return operand(step * 16 * ROW_BYTES, PANEL_BYTES); }

  // The start never carries into the descriptor's upper half, which thus stays a constant.
  DEVICE u64 operand(u32 offset, u32 leading_bytes) const {
    const u64 at_zero = descriptor(0, leading_bytes, 8 * ROW_BYTES, Swizzle::Bytes128);
    return at_zero >> 32 << 32 | ((address >> 4) + u32(at_zero) + (offset >> 4));
  }

  // One thread copies as many heads and tokens as the map's box has. Tokens from `end` on arrive as
  // zeros, or are dropped.
  DEVICE void load(const TensorMap& map, int head, int first, int end, u32 barrier) const {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      tma_load(panel(i).address, map, corner(i, head, first, end), barrier);
    }
  }
  DEVICE void store(const TensorMap& map, int head, int first, int end, int first_panel = 0) const {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      tma_store(map, corner(first_panel + i, head, first, end), panel(i).address);
    }
  }
  static DEVICE void prefetch(const TensorMap& map, int head, int first, int end) {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) tma_prefetch(map, corner(i, head, first, end));
  }

  // TMA clips only at a map's edge, so the box is placed with token `end` on that edge. The two
  // outer axes move the address back to token `first`: their strides are 2^40 minus a row, and a
  // row. The multiple of 2^64 that is left wraps away.
  static DEVICE Corner corner(int panel, int head, int first, int end) {
    return {64 * panel, head, MAP_ROWS - (end - first), MAP_ROWS, end};
  }

  // A warpgroup writes the first 64 rows, each warp its own 16.
  template <int PAIRS>
  DEVICE void write_rounded(const u32* operand) const {
    static_assert(4 * PAIRS <= COLUMNS, "the operand is wider than the tile");
#pragma unroll
    for (int step = 0; step < PAIRS / 4; ++step) stmatrix(own_row(step), operand + 4 * step);
  }
  template <class Element, int N>
  DEVICE void write(const float (&values)[N]) const {
    u32 operand[N / 2];
    to_operand<Element>(operand, values);
    write_rounded<N / 2>(operand);
  }
  // The warpgroup's rows become the first 64 columns.
  template <class Element>
  DEVICE void write_transposed(const float (&values)[ROWS / 2]) const {
    u32 operand[ROWS / 4];
    to_operand<Element>(operand, values);
    const int row = lane() / 16 * 8 + lane() % 8,
              chunk = threadIdx.x % 128 / 32 * 2 + lane() / 8 % 2;
#pragma unroll
    for (int step = 0; step < ROWS / 16; ++step) {
      stmatrix_trans(from_row(16 * step).chunk_at(row, chunk), operand + 4 * step);
    }
  }
  template <int PAIRS>
  DEVICE void read(u32* operand) const {
#pragma unroll
    for (int step = 0; step < PAIRS / 4; ++step) ldmatrix(operand + 4 * step, own_row(step));
  }

  // Where the `chunk`-th 8 columns of a row lie, in the first panel.
  DEVICE u32 chunk_at(u32 row, u32 chunk) const {
    return address + row * ROW_BYTES + (chunk ^ row % 8) * 16;
  }

 private:
  // Where this lane points for the `step`-th 16 columns of its warp's rows.
  DEVICE u32 own_row(int step) const {
    const u32 row = threadIdx.x % 128 / 32 * 16 + lane() % 16;
    const u32 first = chunk_at(row, lane() / 16);
    return (first ^ step % 4 * 32) + step / 4 * PANEL_BYTES;
  }
};

// Starts `d = a b^T`, for the first 64 rows of `a` and the first 2 N of `b`. With `first..end` it
// starts only those of its steps, each of which sums over 16 columns.
template <class Element, int N, int A_ROWS, int B_ROWS, int COLUMNS>
DEVICE void start_dots(float (&d)[N], Tile<A_ROWS, COLUMNS> a, Tile<B_ROWS, COLUMNS> b,
                       int first = 0, int end = COLUMNS / 16) {
  static_assert(2 * N <= B_ROWS, "`d` has more columns than `b` has rows");
  wgmma_fence();
#pragma unroll
  for (int step = first; step < end; ++step) {
    wgmma<Element, Major::K, Major::K>(d, a.columns(step), b.columns(step), step > 0);
  }
  wgmma_commit();
}

// Starts `d += a b`.
template <class Element, int ROWS, int COLUMNS>
DEVICE void start_sum(float (&d)[COLUMNS / 2], u32 (&a)[ROWS / 4], Tile<ROWS, COLUMNS> b) {
  pin(d), pin(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < ROWS / 16; ++step) {
    wgmma<Element, Major::MN>(d, a + 4 * step, b.rows(step), true);
  }
  wgmma_commit();
}

// Starts steps `first..end` of `d = a b`, each of which sums over 16 rows of `b`.
template <class Element, int PAIRS, int ROWS, int COLUMNS>
DEVICE void start_product(float (&d)[COLUMNS / 2], u32 (&a)[PAIRS], Tile<ROWS, COLUMNS> b,
                          int first, int end) {
  static_assert(4 * PAIRS <= ROWS, "`a` has more columns than `b` has rows");
  wgmma_fence();
#pragma unroll
  for (int step = first; step < end; ++step) {
    wgmma<Element, Major::MN>(d, a + 4 * step, b.rows(step), step > 0);
  }
  wgmma_commit();
}

// Starts `d += a^T b`, for the first 2 N columns of `b`.
template <class Element, int N, int ROWS, int COLUMNS>
DEVICE void start_transposed_sum(float (&d)[N], Tile<ROWS, 64> a, Tile<ROWS, COLUMNS> b) {
  static_assert(2 * N <= COLUMNS, "`d` is wider than `b`");
  pin(d);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < ROWS / 16; ++step) {
    wgmma<Element, Major::MN, Major::MN>(d, a.rows(step), b.rows(step), true);
  }
  wgmma_commit();
}

// Waits for all but the last PENDING products, which frees `registers` for other use.
template <int PENDING, class... Registers>
DEVICE void await_products(Registers&... registers) {
  wgmma_wait<PENDING>();
  (pin(registers), ...);
}
