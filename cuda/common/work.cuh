// Reads the host's work list, and finds the tokens and heads of a query tile's rows.
#pragma once

#include "common/fragment.cuh"

struct Claim {
  int item;  // Negative once the list is exhausted.
  int head;
};

// The item and head of the claim with this number.
DEVICE Claim claim_at(const Work& work, u32 number) {
  const u32 in_first_section = work.sections[0].items * work.heads;
  const bool second = number >= in_first_section;
  const Section section = second ? work.sections[1] : work.sections[0];
  if (second) number -= in_first_section;
  if (number >= section.items * work.heads) return {-1, 0};

  // Short items run for all heads at once, and have no time for a division that they do not need.
  u32 first_head = 0;
  if (number >= section.items * section.heads)
    first_head = number / (section.items * section.heads) * section.heads;
  const u32 heads = min(section.heads, work.heads - first_head);
  number -= first_head * section.items;
  return {int((second ? work.sections[0].items : 0) + number / heads),
          int(first_head + number % heads)};
}

// A whole warp claims items, and may do other work while an answer is on its way.
//
// Even a block's first item is claimed, never implied by its index: items wait for earlier ones,
// which must therefore belong to blocks that are running.
struct Claims {
  u32 number = ~0u, drawn = 0;

  DEVICE void ask(const Work& work) {
    if (needs_draw(work) && lane() == 0) drawn = atomicAdd(work.draws, 1u);
  }

  DEVICE Claim await(const Work& work) {
    if (!needs_draw(work)) return claim_at(work, ++number);
    if (lane() == 0 && drawn == work.last_draw) store_global(work.draws, 0u);
    number = __shfl_sync(ALL_LANES, drawn, 0) * work.claims_in_draw;
    return claim_at(work, number);
  }

  DEVICE Claim next(const Work& work) { return ask(work), await(work); }

 private:
  DEVICE bool needs_draw(const Work& work) const {
    return !((number + 1) & (work.claims_in_draw - 1));
  }
};

template <class Entry>
DEVICE Entry entry_of(const void* table, int index) {
  return load_global(static_cast<const Entry*>(table) + index);
}

struct Interval {
  int start, end;
};

// The part of `columns` among the `width` from `first` on, counted from there.
DEVICE Interval within(Interval columns, int first, int width) {
  return {min(max(columns.start - first, 0), width), min(max(columns.end - first, 0), width)};
}

// The columns that `row`, one of the span's, meets.
DEVICE Interval interval_of(const Span& span, int row) {
  const auto edge = [&](u32 first) {
    return int(first & ~EDGE_MOVES) + (first & EDGE_MOVES ? row - span.first_row : 0);
  };
  return {edge(span.start), edge(span.end)};
}

// The reverse: the span's rows that meet `column`.
DEVICE Interval rows_meeting(const Span& span, int column) {
  // The first row whose edge lies past the column.
  const auto first_past = [&](u32 edge) {
    const int behind = column + 1 - int(edge & ~EDGE_MOVES);
    if (behind <= 0) return span.first_row;
    return edge & EDGE_MOVES ? min(span.first_row + behind, span.end_row) : span.end_row;
  };
  return {first_past(span.end), first_past(span.start)};
}

template <class T>
DEVICE T* address_of(const Tensor& tensor, u64 row, u64 head) {
  return reinterpret_cast<T*>(tensor.address + row * tensor.row_bytes + head * tensor.head_bytes);
}

struct Query {
  int token, head;
  bool real;  // Neither a spare row nor past the tile's last token.
};

// Tokens `first..end` of one pack. They lie in one sample, and may be none.
struct QueryTile {
  int pack, first, end;
  int unit;  // Its first, in the sums.

  // The `index`-th of the tiles that hold tokens `first..end`.
  static DEVICE QueryTile among(const Packing& packing, int pack, int first, int end, int unit,
                                int index) {
    first += index * packing.tokens;
    return {pack, first, min(first + packing.tokens, end), unit + index * (TILE_ROWS / UNIT_ROWS)};
  }

  DEVICE Query query(const Packing& packing, int row) const {
    const int later = row * packing.reciprocal >> 16;
    return {first + later, (pack - later) * packing.heads + row, first + later < end};
  }

  // Its place in the sums and the tickets, and how many units it has there.
  DEVICE u64 slot(const Packing& packing) const { return u64(pack) * packing.units + unit; }
  DEVICE int units(const Packing& packing) const {
    return ((end - first) * packing.heads + UNIT_ROWS - 1) >> 4;
  }
  static_assert(UNIT_ROWS == 1 << 4, "`units` shifts, which unlike a division rounds down");
};

// A query's entry in LSE, delta or the like.
DEVICE float* statistic_of(const Tensor& tensor, Query query) {
  return address_of<float>(tensor, 0, u32(query.head)) + u32(query.token);
}

DEVICE float read_statistic(const Tensor& tensor, Query query, float if_not_real) {
  return load_global_if(query.real, statistic_of(tensor, query), if_not_real);
}
