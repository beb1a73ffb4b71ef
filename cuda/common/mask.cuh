// The only mask that kernels know: one interval of columns for each row.
#pragma once

#include "common/work.cuh"

// Hides the scores outside each row's interval. Its ends lie between 0 and the tile's width.
template <int N>
DEVICE void mask(float (&scores)[N], const Interval (&seen)[2]) {
  static_assert(N <= 64, "a row's registers must fit in one word of flags");
  // With a flag for each register, one instruction loads several predicates.
  const auto flags_before = [](int column) {
    const int past_first = column - column_of(0);
    return u32((u64(1) << (((past_first + 7) >> 3) + ((past_first + 6) >> 3))) - 1);
  };
  const u32 visible[2] = {flags_before(seen[0].end) & ~flags_before(seen[0].start),
                          flags_before(seen[1].end) & ~flags_before(seen[1].start)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int flag = 0; flag < N / 2; ++flag) {
      if (!(visible[half] & 1u << flag)) scores[flag / 2 * 4 + half * 2 + flag % 2] = -INFINITY;
    }
  }
}
