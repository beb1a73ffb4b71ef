// How a block's warps divide the work and hand each other shared memory.
//
// Warpgroup 0 serves the others, which do the math. Its first warp, the loader, claims items,
// fetches their tiles and describes each step, so math warps never wait for global memory.
#pragma once

#include "common/mask.cuh"
#include "sm90/tile.cuh"

constexpr int LOADER = 0;

// The shuffles tell the compiler that these are the same in all lanes.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
DEVICE int math_group() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0) - 1; }

// One arrival for a whole warp. Without the sync one lane could lap the rest.
DEVICE void warp_arrive(u32 barrier) {
  __syncwarp();
  if (lane() == 0) mbar_arrive(barrier);
}

// Shared memory is dealt out at compile time: tiles from the bottom, notes from the top.
struct EmptyMemory {
  static constexpr u32 TILES_END = 0, NOTES = SM90_SHARED_BYTES;
};

// Slots that are used in turn. Each has tiles, a note about them, and three barriers.
template <class Previous, int SLOTS_, u32 TILE_BYTES, u32 NOTE_BYTES = 0>
struct Ring {
  static constexpr int SLOTS = SLOTS_;
  static constexpr u32 NOTE_STRIDE = 32 + NOTE_BYTES;
  static constexpr u32 TILES = Previous::TILES_END, TILES_END = TILES + SLOTS * TILE_BYTES;
  static constexpr u32 NOTES = Previous::NOTES - SLOTS * NOTE_STRIDE;
  static_assert(TILE_BYTES % 1024 == 0 && NOTE_BYTES % 16 == 0);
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
    DEVICE void release() const { warp_arrive(empty()); }

    DEVICE void hand_over_results() const {
      fence_async_proxy();
      warp_arrive(staged());
    }
  };

  Slot upcoming = {0, 0};

  // `staged` waits for every math warp. The others wait for these numbers of arrivals.
  static DEVICE void initialize(int to_fill, int to_empty) {
    for (u32 index = 0; index < SLOTS; ++index) {
      const Slot slot = {index, 0};
      mbar_init(slot.full(), to_fill);
      mbar_init(slot.staged(), blockDim.x / 32 - 4);
      mbar_init(slot.empty(), to_empty);
    }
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

// Waits for the last product, but only once `computed` is ready. ptxas would move the wait above
// that work, which then overlaps nothing. A wait for a slot that is full already stops it.
template <class Slot, int N>
DEVICE void await_product_after(float (&computed)[N], Slot held, float (&product)[N]) {
  pin(computed);
  held.await_full();
  await_products<0>(product);
}

// Thread 0 runs `initialize`. Then every thread may use the barriers.
template <class Initialize>
DEVICE void start_block(Initialize initialize) {
  if (threadIdx.x == 0) initialize();
  fence_async_proxy();
  __syncthreads();
}

// The note that comes with an item's rows.
struct alignas(16) Job {
  enum Flags : u32 { HAS_STEPS = 1, IS_CUT = 2, IS_LAST_PIECE = 4 };

  Claim claim;
  int first_row;
  u16 rows, flags;

  DEVICE bool is_end() const { return claim.item < 0; }
};

// The loader's outer loop. For each item one lane runs `prefetch(job)` and, once a slot is free,
// `load_rows(slot, job)`, which arrives at its barrier. Then the warp runs `stream(job, item)`.
template <class Owned, class Prefetch, class LoadRows, class Stream>
DEVICE void load_jobs(const Work& work, Prefetch prefetch, LoadRows load_rows, Stream stream) {
  Owned owned;
  for (;;) {
    Job job = {claim_next(work), 0, 0, 0};
    if (job.is_end()) {
      const auto slot = owned.next_empty();
      if (elect()) store_shared(slot.note(), job), mbar_arrive(slot.full());
      return;
    }
    const Item item = load_global(work.items + job.claim.item);
    job.first_row = item.first_row;
    job.rows = item.end_row - item.first_row;
    job.flags = (item.first_segment < item.end_segment ? Job::HAS_STEPS : 0u) |
                (item.pieces > 1 ? Job::IS_CUT : 0u) |
                (item.piece == item.pieces - 1 ? Job::IS_LAST_PIECE : 0u);
    // A single slot frees only when the math warps are already idle. Have the rows in L2 by then.
    if (Owned::SLOTS == 1 && elect()) prefetch(job);
    const auto slot = owned.next_empty();
    if (elect()) store_shared(slot.note(), job), load_rows(slot, job);
    stream(job, item);
  }
}

// Runs `work(slot, job)` for each item that the loader claims.
template <class Owned, class Work>
DEVICE void for_each_job(Work work) {
  Owned owned;
  for (;;) {
    const auto slot = owned.next_full();
    const Job job = load_shared<Job>(slot.note());
    if (job.is_end()) return;
    work(slot, job);
  }
}

// The note that comes with a step's columns. If it is masked, a table follows that gives each of
// the item's tokens an interval, in two bytes.
struct alignas(16) Step {
  enum Flags : u32 { IS_LAST = 1, IS_MASKED = 2, FIRST_HALF_MEETS = 4, SECOND_HALF_MEETS = 8 };

  u32 flags;
  int first;    // The first key, or the index of the first query tile.
  int columns;  // Tokens from this many on meet no row.
  int pack;

  static constexpr u32 bytes_with_table(int tokens) { return sizeof(Step) + 2 * tokens; }
};

// The loader warp posts `step` for an item of up to 256 `rows` and the columns from `first_column`.
// `column_of_token` turns a count of those into a column of the scores.
template <class ColumnOfToken>
DEVICE void post_step(u32 note, Step step, const Work& work, const Segment& segment, int first_row,
                      int rows, int first_column, int width, ColumnOfToken column_of_token) {
  u32 meets = Step::FIRST_HALF_MEETS | Step::SECOND_HALF_MEETS;
  if (first_column < segment.unmasked_start || first_column + width > segment.unmasked_end) {
    const u32 table = note + sizeof(Step);
    if (8 * lane() < rows) store_shared(table + 16 * lane(), uint4{});
    __syncwarp();
    meets = 0;
#pragma unroll 1
    for (int batch = segment.first_span; batch < segment.end_span; batch += 32) {
      // Each lane fetches a span. Then all of them fill in the rows of each span that matters.
      const Span mine = load_global(work.spans + min(batch + lane(), segment.end_span - 1));
      const bool matters = batch + lane() < segment.end_span &&
                           interval_of(mine, mine.first_row).start < first_column + width &&
                           interval_of(mine, mine.end_row - 1).end > first_column;
      for (u32 lanes = __ballot_sync(ALL_LANES, matters); lanes; lanes &= lanes - 1) {
        const auto from_owner = [&](auto x) { return __shfl_sync(ALL_LANES, x, __ffs(lanes) - 1); };
        const Span span = {from_owner(mine.first_row), from_owner(mine.end_row),
                           from_owner(mine.start), from_owner(mine.end)};
        const int end = min(span.end_row - first_row, rows);
#pragma unroll 1
        for (int row = max(span.first_row - first_row, 0) + lane(); row < end; row += 32) {
          const Interval seen = interval_of(span, first_row + row);
          const int from = column_of_token(min(max(seen.start - first_column, 0), width));
          const int to = column_of_token(min(max(seen.end - first_column, 0), width));
          store_shared(table + 2 * row, u16(from | to << 8));
          if (from < to) meets |= row < 64 ? Step::FIRST_HALF_MEETS : Step::SECOND_HALF_MEETS;
        }
      }
    }
    const auto in_any_lane = [&](u32 flag) { return __any_sync(ALL_LANES, meets & flag) * flag; };
    meets = in_any_lane(Step::FIRST_HALF_MEETS) | in_any_lane(Step::SECOND_HALF_MEETS);
    step.flags |= Step::IS_MASKED;
  }
  step.flags |= meets;
  if (lane() == 0) store_shared(note, step);
}

// Applies a step's table. `token_of_row(half)` gives the place in it of the thread's rows.
template <int N, class TokenOfRow>
DEVICE void apply_table(float (&scores)[N], const Step& step, u32 note, TokenOfRow token_of_row) {
  if (!(step.flags & Step::IS_MASKED)) return;
  const auto seen = [&](int half) {
    const int bytes = load_shared<u16>(note + sizeof(Step) + 2 * token_of_row(half));
    return Interval{bytes & 0xFF, bytes >> 8};
  };
  mask(scores, {seen(0), seen(1)});
}
