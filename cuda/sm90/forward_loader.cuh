// The forward kernel's shared memory, and the three warps that serve its math warpgroups.
#pragma once

#include "common/tickets.cuh"
#include "sm90/pipeline.cuh"

// The note that comes with an item's queries.
struct alignas(16) Job {
  int pack;  // Negative once no items are left.
  int first_row, end_row;
  // The warpgroup that takes the first tile. It moves on with each item, so that items of a single
  // tile run side by side.
  int first_group;
  SumsPlace sums;
  int first_remainder;
  uint16_t has_steps;
  uint8_t after, ticket;

  DEVICE QueryTile first_tile() const { return {pack, first_row, end_row, sums.unit}; }
};

// The note that comes with a step's keys. If it is masked, the table of the item's tokens follows.
struct alignas(16) Step {
  int first_key;
  int keys;  // No query meets any more than these.
  int is_masked, is_last;
};

// What the scout has fetched of an item.
struct alignas(16) Found {
  QueryItem item;
  Segment first_segment;
  int pack;            // Negative once no items are left.
  int first_span_row;  // Never read. Loading it leaves the span in L1, for `fill_table`.
};

template <int QK_DIM, int V_DIM, const Instance& SIZES>
struct ForwardLoader {
  static constexpr int GROUPS = SIZES.tiles, KEYS = SIZES.keys;
  static_assert(SIZES.warps == 4 + 4 * GROUPS, "each query tile has a warpgroup");

  using QTile = Tile<TILE_ROWS, QK_DIM>;
  using OutTile = Tile<TILE_ROWS, V_DIM>;
  using KTile = Tile<KEYS, QK_DIM>;
  using VTile = Tile<KEYS, V_DIM>;
  static_assert(OutTile::BYTES <= QTile::BYTES, "out leaves from where its queries were");

  using Queries =
      SlotQueue<EmptyMemory<SIZES.kib>, SIZES.query_slots, GROUPS * QTile::BYTES, sizeof(Job)>;
  using Keys = SlotQueue<Queries, SIZES.key_slots, KTile::BYTES,
                         sizeof(Step) + GROUPS * TILE_ROWS * TABLE_ENTRY_BYTES>;
  using Values = SlotQueue<Keys, SIZES.value_slots, VTile::BYTES>;
  using Finds = SlotQueue<Values, 1, 0, sizeof(Found)>;
  using QuerySlot = typename Queries::Slot;

  static DEVICE void initialize() {
    Queries::initialize(1, 1, 4 * GROUPS);
    Keys::initialize(2, 4 * GROUPS);  // Filled by the copy and by its note.
    Values::initialize(1, 4 * GROUPS);
    Finds::initialize(1, 1);
  }

  static DEVICE QTile q_tile(QuerySlot slot, int index) {
    return {slot.tiles() + index * QTile::BYTES};
  }

  // One warp claims items and fetches their entries, which takes longer than a short item's math.
  static DEVICE void scout(const AttentionParams& params) {
    const Work& work = params.work;
    Claims claims;
    for (Finds finds;;) {
      const auto slot = finds.next_empty();
      const Claim claim = claims.next(work);
      Found found = {{}, {}, -1};
      if (claim.item >= 0) {
        found = {entry_of<QueryItem>(work.items, claim.item), {}, claim.head};
      }
      if (found.item.first_segment < found.item.end_segment) {
        found.first_segment = entry_of<Segment>(work.segments, found.item.first_segment);
        found.first_span_row = load_global(&work.spans[found.first_segment.first_span].first_row);
      }
      if (params.key_block < found.item.sums.last_whole_block)
        found.item.first_remainder = found.item.end_row;
      if (lane() == 0) store_shared(slot.note(), found);
      warp_arrive(slot.full());
      if (claim.item < 0) return;
    }
  }

  // One warp loads each item's tiles, from the last keys to the first.
  static DEVICE void load(const Sm90Params& params) {
    const Work& work = params.attention.work;
    const Packing& packing = params.attention.packing;
    Queries queries;
    Keys keys;
    Values values;
    Finds finds;
    for (int first_group = 0;;) {
      const auto find = finds.next_full();
      const Found found = load_shared<Found>(find.note());
      const QueryItem& item = found.item;
      if (uniform(found.pack) < 0) break;
      const Job job = {found.pack,
                       item.first_row,
                       item.end_row,
                       first_group,
                       item.sums,
                       item.first_remainder,
                       item.first_segment < item.end_segment,
                       uint8_t(item.after),
                       uint8_t(item.ticket)};
      Segment segment = found.first_segment;
      // The next item is claimed only near this one's end, when no other block could begin it
      // sooner.
      const bool is_short =
          item.end_segment - item.first_segment <= 1 && segment.end - segment.start <= KEYS;
      if (is_short) find.release();
      int tiles = 0;
      for_each_tile(packing, job, [&](int, int, int) { ++tiles; });
      first_group += tiles - (first_group + tiles < GROUPS ? 0 : GROUPS);

      // A single slot frees only when the math warps are already idle. Have the rows in L2 by then.
      if (Queries::SLOTS == 1 && elect()) {
        for_each_tile(packing, job, [&](int, int head, int token) {
          QTile::prefetch(params.q, head, token, job.end_row);
        });
      }
      const QuerySlot owned = queries.next_empty();
      if (elect()) {
        store_shared(owned.note(), job);
        const u32 rows = tiles * packing.tokens * packing.heads;
        mbar_arrive_expect(owned.full(), rows * (QTile::BYTES / TILE_ROWS));
        for_each_tile(packing, job, [&](int index, int head, int token) {
          q_tile(owned, index).load(params.q, head, token, job.end_row, owned.full());
        });
      }

      // A step's values are used after the next step's keys, and are loaded in that order.
      const int kv_head = u32(job.pack) / packing.parts;
      Interval delayed = {0, 0};
      const auto load_values = [&] {
        if (delayed.start == delayed.end) return;
        const auto slot = values.next_empty();
        if (elect()) {
          mbar_arrive_expect(slot.full(), VTile::BYTES);
          VTile{slot.tiles()}.load(params.v, kv_head, delayed.start, delayed.end, slot.full());
        }
        __syncwarp();  // Or ptxas takes the loader's loops for divergent, and they spill.
      };
#pragma unroll 1
      for (int index = item.first_segment; index < item.end_segment; ++index) {
        if (index > item.first_segment) segment = entry_of<Segment>(work.segments, index);
        const int top = segment.end - 1 - u32(segment.end - 1 - segment.start) % KEYS;
#pragma unroll 1
        for (int first = top; first >= segment.start; first -= KEYS) {
          const auto slot = keys.next_empty();
          if (elect()) {
            mbar_arrive_expect(slot.full(), KTile::BYTES);
            KTile{slot.tiles()}.load(params.k, kv_head, first, segment.end, slot.full());
          }
          const Step step = {first, segment.end - first,
                             first < segment.unmasked_start || first + KEYS > segment.unmasked_end,
                             first == segment.start && index == item.end_segment - 1};
          if (step.is_last && !is_short) find.release();
          if (step.is_masked) fill_table(slot.note() + sizeof(Step), work, segment, job, first);
          if (lane() == 0) store_shared(slot.note(), step);
          warp_arrive(slot.full());
          load_values();
          delayed = {first, segment.end};
        }
      }
      // Math warps merge once they have the last values, so those wait for the previous piece.
      if (params.attention.key_block > 0) await_previous_piece(params.attention, owned);
      load_values();
    }
    const QuerySlot owned = queries.next_empty();
    if (elect()) store_shared(owned.note(), Job{-1}), mbar_arrive(owned.full());
  }

  // One thread sends out's tiles, so that math warps can start the next item at once. It also
  // passes the turn on to an item's next piece.
  static DEVICE void store(const Sm90Params& params) {
    for (Queries queries;;) {
      const QuerySlot slot = queries.next_full();
      const Job job = load_shared<Job>(slot.note());
      if (job.pack < 0) return;
      slot.await_staged();
      if (job.after != 0 || job.ticket != 0)
        leave_ticket(params.attention, job.first_tile(), job.ticket);
      if (params.attention.key_block >= job.sums.last_whole_block) {
        for_each_tile(params.attention.packing, job, [&](int index, int head, int token) {
          OutTile{q_tile(slot, index).address}.store(params.out, head, token, job.end_row);
        });
        bulk_commit();
        bulk_wait_read<0>();
      }
      mbar_arrive(slot.empty());
    }
  }

 private:
  // The job is read again, since the loader has no registers to keep it in.
  static DEVICE void await_previous_piece(const AttentionParams& params, QuerySlot owned) {
    __syncwarp();
    const Job job = load_shared<Job>(owned.note());
    const int* ticket = ticket_of(params, job.first_tile());
    while (__any_sync(ALL_LANES, job.after != 0 && load_acquire(ticket) != job.after)) {
    }
  }

  // Runs `body(index, first head, first token)` for each of the item's tiles.
  template <class Body>
  static DEVICE void for_each_tile(const Packing& packing, const Job& job, Body body) {
#pragma unroll
    for (int index = 0; index < GROUPS; ++index) {
      const int token = job.first_row + index * packing.tokens;
      if (token < job.end_row) body(index, job.pack * packing.heads, token);
    }
  }

  static DEVICE void fill_table(u32 table, const Work& work, const Segment& segment, const Job& job,
                                int first_key) {
    if (8 * lane() < GROUPS * TILE_ROWS) store_shared(table + 16 * lane(), uint4{});
    __syncwarp();
    for_each_span(work, segment, first_key, first_key + KEYS, [&](const Span& span) {
      const int end = min(span.end_row, job.end_row);
#pragma unroll 1
      for (int row = max(span.first_row, job.first_row) + lane(); row < end; row += 32) {
        store_interval(table, row - job.first_row, within(interval_of(span, row), first_key, KEYS));
      }
    });
  }
};
