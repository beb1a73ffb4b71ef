// The warps that serve the backward kernel's math warpgroups. The scout claims items and describes
// their steps, the copier loads tiles and statistics, and the adders send dQ away.
#pragma once

#include "common/tickets.cuh"
#include "sm90/backward_statistics.cuh"

template <class Memory>
struct BackwardService {
  static constexpr int QK_DIM = Memory::QK_DIM, HALVES = Memory::HALVES, PANELS = Memory::PANELS;
  static constexpr int SCORE_GROUPS = Memory::SCORE_GROUPS;
  // Two take alternate steps, since one's round trip to L2 outlasts a step. One that ran ahead
  // through more panels than there are slots would mistake the phases of their barriers.
  static constexpr int ADDERS = Memory::HOLDS_ALL_PANELS ? 2 : 1;

  static DEVICE void serve(const Sm90Params& params) {
    const int warp = warp_index();
    if (warp < ADDERS) {
      if (elect()) add(params, warp);
    } else if (warp < 3) {
      if (warp == 2) copy(params);
    } else {
      scout(params);
    }
  }

 private:
  // Walks each item's tiles from the last to the first, a few steps ahead of the math.
  static DEVICE void scout(const Sm90Params& params) {
    const AttentionParams& attention = params.attention;
    const Work& work = attention.work;
    const Packing& packing = attention.packing;
    typename Memory::Steps steps;
    Claims claims;
    claims.ask(work);
    for (u32 items_before = 0;; ++items_before) {
      const Claim claim = claims.await(work);
      if (claim.item < 0) break;
      const KeyItem item = entry_of<KeyItem>(work.items, claim.item);
      int steps_left = item.tiles * packing.parts;
      u32 of_item = Step::IS_FIRST | Step::AWAITS_KEYS | (item.pieces > 1 ? Step::IS_PIECE : 0u);
#pragma unroll 1
      for (int index = item.first_segment; index < item.end_segment; ++index) {
        const Visit visit = entry_of<Visit>(work.segments, index);
        const Segment& segment = visit.segment;
        const bool is_alone =
            visit.after == 0 && visit.ticket == 0 && visit.sums.last_key_block == 0;
        const bool closes = visit.ticket == 0 && attention.key_block >= visit.sums.last_whole_block;
        const u32 of_visit =
            (is_alone && attention.sums_deltas ? Step::SUMS_DELTA : 0u) |
            (closes ? Step::CLOSES : 0u) |
            (visit.after != 0 || attention.key_block > 0 ? Step::HAS_SUMS : 0u) |
            (attention.key_block < visit.sums.last_key_block ? Step::KEEPS_SUMS : 0u);
        int pack = claim.head * packing.parts;
#pragma unroll 1
        for (int later = u32(segment.end - 1 - segment.start) / packing.tokens; later >= 0;) {
          const QueryTile tile =
              QueryTile::among(packing, pack, segment.start, segment.end, visit.sums.unit, later);
          const auto slot = steps.next_empty();
          u32 flags = of_item | of_visit | (--steps_left == 0 ? Step::IS_LAST : 0u) |
                      (steps_left < SCORE_GROUPS ? Step::RELEASES_KEYS : 0u);
          if (steps_left == 0) claims.ask(work);
          if (tile.first < segment.unmasked_start || tile.end > segment.unmasked_end) {
            flags |= Step::IS_MASKED |
                     fill_table(slot.note() + sizeof(Step), attention, segment, item, tile);
          } else {
            flags |= (1 << HALVES) - 1;
          }
          if (lane() == 0) {
            store_shared(slot.note(),
                         Step{tile, flags | items_before << Step::FLAG_BITS, visit.after,
                              visit.ticket, claim, item.first_row, item.end_row});
          }
          warp_arrive(slot.full());
          if (SCORE_GROUPS == 1 || !(of_item & Step::IS_FIRST)) of_item &= ~Step::AWAITS_KEYS;
          of_item &= ~Step::IS_FIRST;
          if (++pack == (claim.head + 1) * packing.parts) pack -= packing.parts, --later;
        }
      }
    }
    // Two end marks, since each score group and adder reads only every other step.
    for (int end = 0; end < 2; ++end) {
      const auto slot = steps.next_empty();
      if (lane() == 0) store_shared(slot.note(), Step{{}, Step::IS_END});
      warp_arrive(slot.full());
    }
  }

  // Spans give each key its queries, and the table gives each query its keys. Returns the halves
  // that they meet, or the first if there is none: the step must still take its turn.
  static DEVICE u32 fill_table(u32 table, const AttentionParams& params, const Segment& segment,
                               const KeyItem& item, QueryTile tile) {
    Interval hulls[2] = {{item.end_row, item.first_row}, {item.end_row, item.first_row}};
    for_each_span(params.work, segment, tile.first, tile.end, [&](const Span& span) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Interval keys = rows_meeting(span, tile.first + 2 * lane() + i);
        if (keys.start < keys.end)
          hulls[i] = {min(hulls[i].start, keys.start), max(hulls[i].end, keys.end)};
      }
    });
    bool meets[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Interval keys = within(hulls[i], item.first_row, item.end_row - item.first_row);
      store_interval(table, 2 * lane() + i, keys);
      const bool is_real = keys.start < keys.end && tile.first + 2 * lane() + i < tile.end;
      meets[0] |= is_real && keys.start < 64, meets[1] |= is_real && keys.end > 64;
    }
    const u32 halves = __any_sync(ALL_LANES, meets[0]) | __any_sync(ALL_LANES, meets[1]) << 1;
    return max(halves, 1u);
  }

  // Reads a step's note and releases it, in a single thread.
  static DEVICE Step take_step(u32 count) {
    const auto slot = Memory::Steps::at(count);
    slot.await_full();
    const Step step = load_shared<Step>(slot.note());
    mbar_arrive(slot.empty());
    return step;
  }

  static DEVICE void copy(const Sm90Params& params) {
    for (u32 count = 0;; ++count) {
      Memory::Steps::at(count).await_full();
      const Step step = Memory::step_at(count);
      Memory::Steps::at(count).release();
      if (step.flags & Step::IS_END) return;
      const Statistics read = read_statistics(params.attention, step);
      if (elect()) load_tiles(params, step, count);

      const auto notes = Memory::RowNotes::at(count);
      notes.await_empty();
      const auto prepared = [&](int half) {
        return backward_statistics(read.rows[half].x, read.rows[half].y);
      };
      store_shared(notes.note() + sizeof(Statistics) * lane(),
                   Statistics{prepared(0), prepared(1)});
      warp_arrive(notes.full());
    }
  }

  static DEVICE void load_tiles(const Sm90Params& params, const Step& step, u32 count) {
    const Packing& packing = params.attention.packing;
    const auto load_halves = [&](auto slot, auto tile, const TensorMap& map) {
      const int halves = HALVES == 2 && step.end_key - step.first_key > 64 ? 2 : 1;
      slot.await_empty();
      mbar_arrive_expect(slot.full(), halves * (tile.BYTES / HALVES));
#pragma unroll 1
      for (int row = 0; row < 64 * halves; row += 64) {
        tile.from_row(row).load(map, step.claim.head, step.first_key + row, step.end_key,
                                slot.full());
      }
    };
    const auto k = Memory::Keys::at(step.flags >> Step::FLAG_BITS);
    const auto v = Memory::Values::at(step.flags >> Step::FLAG_BITS);
    const auto load_keys = [&] { load_halves(k, typename Memory::KTile{k.tiles()}, params.k); };
    const auto load_values = [&] { load_halves(v, typename Memory::VTile{v.tiles()}, params.v); };
    // A single slot frees late, so it waits until the queries are on their way.
    const bool is_first = step.flags & Step::IS_FIRST;
    if (is_first && Memory::Keys::SLOTS > 1) load_keys();
    if (is_first && Memory::Values::SLOTS > 1) load_values();

    const auto load_rows = [&](auto slot, auto tile, const TensorMap& map) {
      slot.await_empty();
      mbar_arrive_expect(slot.full(), packing.tokens * packing.heads * (tile.BYTES / TILE_ROWS));
      tile.load(map, step.tile.pack * packing.heads, step.tile.first, step.tile.end, slot.full());
    };
    load_rows(Memory::Queries::at(count), Memory::q_at(count), params.q);
    load_rows(Memory::DOuts::at(count), Memory::d_out_at(count), params.d_out);

    if (is_first && Memory::Values::SLOTS == 1) load_values();
    if (is_first && Memory::Keys::SLOTS == 1) load_keys();
  }
  // A score group that skips an item knows from its queries that the slots' last phase is over.
  static_assert(SCORE_GROUPS == 1 || (Memory::Keys::SLOTS > 1 && Memory::Values::SLOTS > 1),
                "several score groups need an item's keys and values loaded before its queries");

  // Sends each step's dQ to the sums or, if its turn is the last, to dQ itself.
  static DEVICE void add(const Sm90Params& params, u32 adder) {
    const AttentionParams& attention = params.attention;
    constexpr int AT_ONCE = PANELS < Memory::DQPanels::SLOTS ? PANELS : Memory::DQPanels::SLOTS;
    static_assert(AT_ONCE > 1 || PANELS == 1,
                  "a slot is offered again only after the next is sent");
    for (u32 count = adder;; count += ADDERS) {
      const Step step = take_step(count);
      if (step.flags & Step::IS_END) return;
      const QueryTile tile = step.tile;
      const Sums sums = query_sums<QK_DIM>(attention, tile);
      const u32 bytes = sums.units * UNIT_PANEL_FLOATS * sizeof(float);
      const bool closes = step.flags & Step::CLOSES, has_sums = step.flags & Step::HAS_SUMS;

      const auto await_turn = [&] {
        if (!has_sums) return;
        await_ticket(attention, tile, step.after, step.ticket);
        fence_async_global();
      };
      const auto offer = [&](int panel) {
        const auto slot = Memory::d_q_slot(count, panel);
        slot.await_empty();
        if (closes && has_sums) {
          mbar_arrive_expect(slot.full(), bytes);
          bulk_load(slot.tiles(), sums.panel(panel).address, bytes, slot.full());
        } else {
          mbar_arrive(slot.full());
        }
      };

      if (closes) await_turn();
#pragma unroll
      for (int panel = 0; panel < AT_ONCE; ++panel) offer(panel);
      if (!closes) await_turn();
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        const auto slot = Memory::d_q_slot(count, panel);
        slot.await_staged();
        if (closes) {
          const int head = tile.pack * attention.packing.heads;
          Tile<TILE_ROWS, 64>{slot.tiles()}.store(params.d_q, head, tile.first, tile.end, panel);
        } else if (has_sums) {
          bulk_add_f32(sums.panel(panel).address, slot.tiles(), bytes);
        } else {
          bulk_store(sums.panel(panel).address, slot.tiles(), bytes);
        }
        bulk_commit();
        if (panel > 0 && panel - 1 + AT_ONCE < PANELS) {
          bulk_wait_read<1>();
          mbar_arrive(Memory::d_q_slot(count, panel - 1).empty());
          offer(panel - 1 + AT_ONCE);
        }
      }
      bulk_wait_read<0>();
#pragma unroll
      for (int panel = PANELS - AT_ONCE; panel < PANELS; ++panel) {
        mbar_arrive(Memory::d_q_slot(count, panel).empty());
      }
      if (!closes) {
        bulk_wait_done();
        fence_async_global();
        leave_ticket(attention, tile, step.ticket);
      }
    }
  }
};
