// A fragment: a warp's accumulator of 16 rows, as both mma.sync and wgmma lay it out.
//
// Each thread holds parts of two rows, eight apart, and a quad of threads holds all of both.
// N registers a thread make 2 N columns.
#pragma once

#include "params.h"
#include "ptx/ptx.cuh"

constexpr u32 ALL_LANES = ~0u;

DEVICE int lane() { return threadIdx.x % 32; }

// Which of the thread's two rows register `i` belongs to.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }

DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// The thread's row among the 64 that four consecutive warps hold.
DEVICE int row_of(int half) { return threadIdx.x % 128 / 32 * 16 + lane() / 4 + 8 * half; }

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

// Word j of a quad's thread i changes places with word i of its thread j.
DEVICE uint4 transposed_in_quad(uint4 words) {
  // Threads `distance` apart swap `low` of the one with `high` of the other.
  const auto trade = [](u32& low, u32& high, int distance) {
    const bool is_later = lane() & distance;
    const u32 received = __shfl_xor_sync(ALL_LANES, is_later ? low : high, distance);
    low = is_later ? received : low;
    high = is_later ? high : received;
  };
  trade(words.x, words.y, 1), trade(words.z, words.w, 1);
  trade(words.x, words.z, 2), trade(words.y, words.w, 2);
  return words;
}

template <int N>
DEVICE void scale_rows(float (&values)[N], float upper, float lower) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= half_of(i) ? lower : upper;
}

// Rounds an accumulator to the left operand of the next product. Further columns become 0.
template <class Element, int PAIRS, int N>
DEVICE void to_operand(u32 (&operand)[PAIRS], const float (&values)[N]) {
  static_assert(N <= 2 * PAIRS, "the operand is too narrow for the accumulator");
#pragma unroll
  for (int i = 0; i < N / 2; ++i) operand[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
#pragma unroll
  for (int i = N / 2; i < PAIRS; ++i) operand[i] = 0;
}
