// Which of a step's columns a warp's rows meet. A warp has at most 32 rows, so each lane keeps the
// interval of one, and a vote tells the warp whether to skip the step or to mask it.
#pragma once

#include "common/mask.cuh"
#include "sm80/products.cuh"

// The columns of `segment` that `row` meets.
DEVICE Interval find_interval(const Work& work, const Segment& segment, int row) {
  for (int low = segment.first_span, high = segment.end_span; low < high;) {
    const int middle = low + (high - low) / 2;
    const Span span = load_global(work.spans + middle);
    if (row < span.first_row) {
      high = middle;
    } else if (row >= span.end_row) {
      low = middle + 1;
    } else {
      const Interval seen = interval_of(span, row);
      return {max(seen.start, segment.start), min(seen.end, segment.end)};
    }
  }
  return {0, 0};
}

template <int COLUMNS>
struct View {
  int start, end;  // Of this lane's row, among the step's columns.

  DEVICE View(int from, int to)
      : start(min(max(from, 0), COLUMNS)), end(min(max(to, 0), COLUMNS)) {}

  DEVICE bool meets() const { return __any_sync(ALL_LANES, start < end); }

  DEVICE bool hides_any() const { return !__all_sync(ALL_LANES, end - start == COLUMNS); }

  DEVICE void hide(float (&scores)[COLUMNS / 2], int fragment) const {
    if (!hides_any()) return;
    const auto seen = [&](int half) {
      const int ends =
          __shfl_sync(ALL_LANES, start | end << 8, 16 * fragment + 8 * half + lane() / 4);
      return Interval{ends & 0xFF, ends >> 8};
    };
    Mask::of(seen(0), seen(1)).hide(scores);
  }
};
