// Writes a warp's accumulator to the rows of a tensor, without shared memory.
#pragma once

#include "common/work.cuh"

// One row of a tensor. A row that is not real is loaded as zeros, and never stored.
struct Row {
  char* address;
  bool real;
};

// Where SHARERS warps share an accumulator's columns, those are dealt out in strips of 16. A warp's
// addresses in a swizzled tile then differ from each other by constants.
//
// This is how far the eight columns that hold register `i` lie from the warp's first.
template <int SHARERS>
DEVICE constexpr int strip_offset(int i) {
  return i / 8 * 16 * SHARERS + i % 8 / 4 * 8;
}

// Rounds `values` and writes them from `first_column` on, as far as the tensor's dim.
// `row_at(half)` gives the thread's upper and lower row.
template <class Element, int SHARERS = 1, int N, class RowAt>
DEVICE void store_rounded(const Tensor& tensor, RowAt row_at, int first_column,
                          const float (&values)[N]) {
  // A quad trades the pairs of two strips until each of its threads has eight neighbouring columns.
  first_column += SHARERS == 1 ? lane() % 4 * 8 : strip_offset<SHARERS>(lane() % 4 * 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_at(half);
    uint4* first = reinterpret_cast<uint4*>(row.address) + first_column / 8;
    const int columns = row.real ? int(tensor.dim) - first_column : 0;
#pragma unroll
    for (int i = 0; i < N; i += 16) {
      const bool has_two_strips = i + 8 < N;
      const auto pair = [&](int later) {
        const int at = i + 2 * half + (has_two_strips ? later : later % 8);
        return pack<Element>(values[at], values[at + 1]);
      };
      const uint4 pairs = transposed_in_quad({pair(0), pair(4), pair(8), pair(12)});
      if (strip_offset<SHARERS>(i) < columns && (has_two_strips || lane() % 4 < 2)) {
        store_global(first + strip_offset<SHARERS>(i) / 8, pairs);
      }
    }
  }
}

// The same for a tensor of f32.
template <int SHARERS, int N, class RowAt>
DEVICE void store_f32(const Tensor& tensor, RowAt row_at, int first_column,
                      const float (&values)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = row_at(half);
    float2* first = reinterpret_cast<float2*>(row.address);
    first += first_column / 2 + lane() % 4;
    const int columns = row.real ? int(tensor.dim) - first_column : 0;
#pragma unroll
    for (int i = 2 * half; i < N; i += 4) {
      if (strip_offset<SHARERS>(i) < columns) {
        store_global(first + strip_offset<SHARERS>(i) / 2, float2{values[i], values[i + 1]});
      }
    }
  }
}
