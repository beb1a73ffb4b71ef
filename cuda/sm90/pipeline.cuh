// How a block's warps divide the work and hand each other shared memory.
//
// Warpgroup 0 serves the others, which do the math: it claims items, describes each step and moves
// the tiles.
#pragma once

#include "common/mask.cuh"
#include "sm90/tile.cuh"

// Tells the compiler that all lanes have this value, so that it can use uniform registers.
template <class T>
DEVICE T uniform(T value) {
  return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
DEVICE int math_group() { return uniform(threadIdx.x / 128) - 1; }

// Of the backward kernel's math warpgroup `group`.
DEVICE void sync_group(int group) { bar_sync(1 + group, 128); }

// One arrival for a whole warp. Without the sync one lane could lap the rest.
DEVICE void warp_arrive(u32 barrier) {
  __syncwarp();
  if (lane() == 0) mbar_arrive(barrier);
}

// A wait that is asked for early. Even a barrier that is ready takes some 80 clocks to say so
// while products keep shared memory busy. One that is not may hold the warp up, so asking comes
// after whatever other warps are waiting for.
struct EarlyWait {
  u32 barrier, parity;
  bool is_over;

  DEVICE EarlyWait(u32 barrier, u32 parity)
      : barrier(barrier), parity(parity), is_over(mbar_try(barrier, parity)) {}
};

template <class... Waits>
DEVICE void await_all(Waits... waits) {
  if (__builtin_expect(!(waits.is_over & ...), 0)) (mbar_wait(waits.barrier, waits.parity), ...);
}

// Shared memory is dealt out at compile time: tiles from the bottom, notes from the top.
template <int KIB>
struct EmptyMemory {
  static constexpr u32 TILES_END = 0, NOTES = KIB << 10;
};

// Slots that are used one after another, around and around. Each has tiles, a note about them, and
// three barriers.
template <class Previous, int SLOTS_, u32 TILE_BYTES, u32 NOTE_BYTES = 0>
struct SlotQueue {
  static constexpr int SLOTS = SLOTS_;
  static constexpr u32 NOTE_STRIDE = 32 + NOTE_BYTES;
  static constexpr u32 TILES = Previous::TILES_END, TILES_END = TILES + SLOTS * TILE_BYTES;
  static constexpr u32 NOTES = Previous::NOTES - SLOTS * NOTE_STRIDE;
  static_assert(TILE_BYTES % 1024 == 0, "the swizzle needs tiles aligned to 1024 bytes");
  static_assert(NOTE_BYTES % 16 == 0, "notes are read 16 bytes at a time");
  static_assert(TILES_END <= NOTES, "shared memory is full");

  struct Slot {
    u32 index, phase;

    DEVICE u32 tiles() const { return shared_base() + TILES + index * TILE_BYTES; }
    DEVICE u32 full() const { return shared_base() + NOTES + index * NOTE_STRIDE; }
    DEVICE u32 staged() const { return full() + 8; }  // Math warps have left results in it.
    DEVICE u32 empty() const { return full() + 16; }
    DEVICE u32 note() const { return full() + 32; }

    DEVICE void await_empty() const { mbar_wait(empty(), phase ^ 1); }
    DEVICE void await_full() const { mbar_wait(full(), phase); }
    DEVICE void await_staged() const { mbar_wait(staged(), phase); }
    DEVICE EarlyWait ask_empty() const { return {empty(), phase ^ 1}; }
    DEVICE EarlyWait ask_full() const { return {full(), phase}; }
    DEVICE void release() const { warp_arrive(empty()); }

    DEVICE void hand_over_results() const {
      fence_async_proxy();
      warp_arrive(staged());
    }
  };

  Slot upcoming = {0, 0};

  // The numbers of arrivals that each barrier waits for.
  static DEVICE void initialize(int to_fill, int to_empty, int to_stage = 1) {
    for (u32 index = 0; index < SLOTS; ++index) {
      const Slot slot = {index, 0};
      mbar_init(slot.full(), to_fill);
      mbar_init(slot.staged(), to_stage);
      mbar_init(slot.empty(), to_empty);
    }
  }

  // The slot's use number `count`, from 0.
  static DEVICE Slot at(u32 count) { return {count % SLOTS, count / SLOTS % 2}; }

  static DEVICE Slot full_at(u32 count) {
    const Slot slot = at(count);
    slot.await_full();
    return slot;
  }

  DEVICE Slot next() {
    const Slot slot = upcoming;
    if (SLOTS == 1 || ++upcoming.index == SLOTS) upcoming = {0, slot.phase ^ 1};
    return slot;
  }

  DEVICE Slot next_empty() {
    const Slot slot = next();
    slot.await_empty();
    return slot;
  }

  DEVICE Slot next_full() {
    const Slot slot = next();
    slot.await_full();
    return slot;
  }
};

// Thread 0 runs `initialize`. Then every thread may use the barriers.
template <class Initialize>
DEVICE void start_block(Initialize initialize) {
  if (threadIdx.x == 0) initialize();
  fence_async_proxy();
  __syncthreads();
}

// A whole warp runs `visit(span)` for the segment's spans. It may skip those that miss columns
// `first..end`.
template <class VisitSpan>
DEVICE void for_each_span(const Work& work, const Segment& segment, int first, int end,
                          VisitSpan visit) {
#pragma unroll 1
  for (int batch = segment.first_span; batch < segment.end_span; batch += 32) {
    // Each lane fetches a span, so that many of them cost one round trip. Most segments have only
    // one, which all lanes then have already.
    const Span mine = load_global(work.spans + min(batch + lane(), segment.end_span - 1));
    if (batch + 1 == segment.end_span) return visit(mine);
    const bool matters = batch + lane() < segment.end_span &&
                         interval_of(mine, mine.first_row).start < end &&
                         interval_of(mine, mine.end_row - 1).end > first;
    for (u32 lanes = __ballot_sync(ALL_LANES, matters); lanes; lanes &= lanes - 1) {
      const auto from_owner = [&](auto x) { return __shfl_sync(ALL_LANES, x, __ffs(lanes) - 1); };
      visit(Span{from_owner(mine.first_row), from_owner(mine.end_row), from_owner(mine.start),
                 from_owner(mine.end)});
    }
  }
}

// A masked step's note has a table, which gives each token an interval of the step's keys.
constexpr u32 TABLE_ENTRY_BYTES = 2;

DEVICE void store_interval(u32 table, int token, Interval keys) {
  store_shared(table + TABLE_ENTRY_BYTES * token, u16(keys.start | keys.end << 8));
}

// The interval of the thread's upper or lower row, in the table of one query tile.
DEVICE Interval load_interval(u32 table, const Packing& packing, int half) {
  // Spare rows take the last token's.
  const int token = min(row_of(half) * packing.reciprocal >> 16, packing.tokens - 1);
  const int bytes = load_shared<u16>(table + TABLE_ENTRY_BYTES * token);
  return {bytes & 0xFF, bytes >> 8};
}
