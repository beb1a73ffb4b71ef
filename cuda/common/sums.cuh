// Accumulators in f32 scratch.
//
// Scratch holds them as registers do, so that every access is coalesced. A panel is 64 columns, and
// in it each warp's 16 rows follow the previous warp's.
#pragma once

#include "common/work.cuh"

constexpr int UNIT_PANEL_FLOATS = UNIT_ROWS * 64, PANEL_FLOATS = TILE_ROWS * 64;

// Where the thread's registers `i` to `i + 3` of a panel lie in it, in floats.
DEVICE int sum_offset(int i) {
  return int(threadIdx.x % 128 / 32 * UNIT_PANEL_FLOATS) + i * 32 + lane() * 4;
}

template <int N>
DEVICE void add_four(float (&values)[N], int i, float4 sum, float upper = 1, float lower = 1) {
  values[i] = fmaf(sum.x, upper, values[i]);
  values[i + 1] = fmaf(sum.y, upper, values[i + 1]);
  values[i + 2] = fmaf(sum.z, lower, values[i + 2]);
  values[i + 3] = fmaf(sum.w, lower, values[i + 3]);
}

template <int N>
DEVICE void set_four(float (&values)[N], int i, float4 four) {
  values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
}

template <int N>
DEVICE float4 four_from(const float (&values)[N], int i) {
  return {values[i], values[i + 1], values[i + 2], values[i + 3]};
}

// The sums of up to 64 rows. Warps past the last unit have none.
struct Sums {
  float* address;
  int units;

  DEVICE Sums panel(int index) const {
    return {address + index * units * UNIT_PANEL_FLOATS, units};
  }

  // From a unit and a multiple of 8 columns on. A warp's accumulator of those is 32 float4.
  DEVICE Sums from(u32 unit, u32 column) const {
    const u32 later = (column / 64 * units + unit) * UNIT_PANEL_FLOATS + column % 64 * UNIT_ROWS;
    return {address + later, units};
  }

  // `upper` and `lower` weigh the sums of the thread's two rows.
  template <int N>
  DEVICE void add_to(float (&values)[N], float upper = 1, float lower = 1) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      // With a branch around the loop, ptxas spills at head dim 256.
      add_four(values, i, has_own_unit() ? load_global(at(i)) : float4{}, upper, lower);
    }
  }

  template <int N>
  DEVICE void store(const float (&values)[N]) const {
    if (!has_own_unit()) return;
#pragma unroll
    for (int i = 0; i < N; i += 4) store_global(at(i), four_from(values, i));
  }

 private:
  DEVICE bool has_own_unit() const { return int(threadIdx.x % 128 / 32) < units; }

  // Written so that the compiler keeps one address for each panel, and adds constants.
  DEVICE float4* at(int i) const {
    return reinterpret_cast<float4*>(panel(i / 32).address + sum_offset(0)) + i % 32 * 8;
  }
};

template <int DIM>
DEVICE Sums query_sums(const AttentionParams& params, QueryTile tile) {
  return {params.query_sums + tile.slot(params.packing) * (UNIT_ROWS * DIM),
          tile.units(params.packing)};
}
