// A score group of the backward kernel: P and dS with queries as rows, and then dQ.
#pragma once

#include "common/scores.cuh"
#include "sm90/backward_statistics.cuh"

template <class Element, Variant VARIANT, class Memory, const Instance& SIZES>
struct ScoreGroup {
  static constexpr int KEYS = Memory::KEYS, PANELS = Memory::PANELS, GROUPS = Memory::SCORE_GROUPS;
  static constexpr bool DELAYS_D_V = Memory::DELAYS_D_V;
  // Such a group keeps neither the first half of dS nor a second panel of dQ in registers.
  static constexpr bool IS_TIGHT = SIZES.score_registers < 128;

  const AttentionParams& params;
  u32 count;  // The block's steps before this one.
  // This step's flags, and whether its queries had arrived. The previous step looks both up.
  u32 flags;
  bool has_queries;
  bool owes_d_q;  // Its previous step has staged dQ, but not posted it.
  Statistics own;

  // The groups take alternate steps.
  static DEVICE void run(const AttentionParams& params, int group) {
    Memory::Steps::at(group).await_full();
    ScoreGroup self = {params, u32(group), uniform(Memory::step_at(group).flags)};
    for (; !(self.flags & Step::IS_END); self.count += GROUPS) {
      const u32 halves = self.flags & Step::MEETS_BOTH_HALVES;
      if (KEYS == 128 && halves == Step::MEETS_BOTH_HALVES) {
        self.template step<KEYS>(0);
      } else {
        self.template step<64>(KEYS == 64 || halves == 1 ? 0 : 64);
      }
      Memory::Steps::at(self.count).release();
      __syncwarp();  // Or ptxas takes this loop for divergent, and uses no uniform registers in it.
    }
    if (self.owes_d_q) post_d_q(self.count - GROUPS);
  }

  // One step, on WIDTH of the item's keys from `first_row` on.
  template <int WIDTH>
  DEVICE void step(int first_row) {
    if (!has_queries || flags & Step::AWAITS_KEYS) {
      Memory::Queries::at(count).await_full();
      if (flags & Step::AWAITS_KEYS) keys().await_full();
    }
    u32 p[WIDTH / 4], d_s[WIDTH / 4];
    if constexpr (WIDTH <= SIZES.score_keys) {
      differentiate<WIDTH, true, true>(first_row, p, d_s);
    } else {
      differentiate<64, true, false>(0, p, d_s);
      differentiate<64, false, true>(64, p, d_s + 16);
      if constexpr (IS_TIGHT) __syncwarp(), Memory::d_s_at(count).template read<16>(d_s);
    }
    // A lone gradient group cannot leave out the first half.
    if (WIDTH < KEYS && Memory::GRADIENT_GROUPS == 1 && first_row > 0) {
      const u32 zeros[16] = {};
      Memory::p_at(count).template write_rounded<16>(zeros);
      Memory::d_s_at(count).template write_rounded<16>(zeros);
    }
    pin(d_s);
    if constexpr (!Memory::BY_PANELS) {
      multiply_at_once(first_row, p, d_s);
    } else {
      multiply_by_panels(first_row, d_s);
    }
  }

  // Computes and stages dQ. Meanwhile it posts dS, and writes it and P if that is still to do.
  template <int PAIRS>
  DEVICE void multiply_at_once(int first_row, u32 (&p)[PAIRS], u32 (&d_s)[PAIRS]) {
    const auto k = typename Memory::KTile{keys().tiles()}.from_row(first_row);
    const auto weights = Memory::Weights::at(count);
    float d_q[32 * PANELS];
    start_product<Element>(d_q, d_s, k, 0, 4);
    if (DELAYS_D_V) weights.await_empty(), write<PAIRS>(Memory::d_s_at(count), first_row, d_s);
    if (PAIRS > 16) start_product<Element>(d_q, d_s, k, 4, PAIRS / 4);
    if (DELAYS_D_V) write<PAIRS>(Memory::p_at(count), first_row, p);
    u32 next_flags = Memory::step_at(count + GROUPS).flags;
    weights.hand_over_results();
    next_flags = uniform(next_flags);
    has_queries = ask_for_next_queries();
    const auto first_slot = Memory::d_q_slot(count, 0).ask_full();
    const auto last_slot =
        PANELS == 1 ? first_slot : Memory::d_q_slot(count, PANELS - 1).ask_full();
    await_products<0>(d_q, d_s);
    release_if_done(keys());
    await_all(first_slot, last_slot);
    stage(0, d_q);
    // The next step posts it, where the fence costs nothing. But after a tile's last turn the next
    // tile's sums are waiting for the same slots.
    owes_d_q = !(flags & Step::CLOSES);
    if (!owes_d_q) post_d_q(count);
    flags = next_flags;
  }

  // Computes dQ, and stages each panel while the next is computed.
  template <int PAIRS>
  DEVICE void multiply_by_panels(int first_row, u32 (&d_s)[PAIRS]) {
    constexpr int AHEAD = IS_TIGHT ? 0 : 1;
    const auto k = typename Memory::KTile{keys().tiles()}.from_row(first_row);
    float d_q[2][32];
    u32 next_flags;
    const auto start_panel = [&](int panel) {
      start_product<Element>(d_q[panel % 2], d_s, k.panel(panel), 0, PAIRS / 4);
      if (panel > 0) return;
      fence_async_proxy();
      warp_arrive(Memory::Weights::at(count).full());
      next_flags = Memory::step_at(count + GROUPS).flags;
    };
    if (AHEAD) start_panel(0);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      if (panel + AHEAD < PANELS) start_panel(panel + AHEAD);
      // dK comes after the last of these products, and so covers the staging.
      if (panel == PANELS - 1 - AHEAD) warp_arrive(Memory::Weights::at(count).staged());
      const auto slot = Memory::d_q_slot(count, panel);
      slot.await_full();
      if (panel + 1 < PANELS) {
        await_products<AHEAD>(d_q[panel % 2]);
      } else {
        await_products<0>(d_q[panel % 2], d_s);
        release_if_done(keys());
      }
      stage(panel, d_q[panel % 2]);
      if (!Memory::HOLDS_ALL_PANELS) slot.hand_over_results();
    }
    has_queries = ask_for_next_queries();
    if (Memory::HOLDS_ALL_PANELS) post_d_q(count);
    flags = uniform(next_flags);
  }

  // At an item's end this asks about the present slot instead. The next item's queries may be far
  // off, and its first step waits for them whatever the answer.
  DEVICE bool ask_for_next_queries() const {
    const u32 next = flags & Step::RELEASES_KEYS ? count : count + GROUPS;
    return Memory::Queries::at(next).ask_full().is_over;
  }

  // Computes P and dS of WIDTH keys from `row` on, and writes them unless that is left for later.
  // It is the step's FIRST such part, or its LAST, or both.
  template <int WIDTH, bool FIRST, bool LAST>
  DEVICE void differentiate(int row, u32* p, u32* d_s) {
    // A warp stalls while more than a few of its products wait. So a lone group starts only some
    // steps of dP at once, and the others between its exponentials.
    constexpr int D_P_STEPS = Memory::V_DIM / 16;
    constexpr int EARLY_STEPS = GROUPS > 1 ? D_P_STEPS : WIDTH == 128 ? 3 : 5;
    float scores[WIDTH / 2], d_scores[WIDTH / 2];
    const auto weights = Memory::Weights::at(count);
    const auto k = typename Memory::KTile{keys().tiles()}.from_row(row);
    const auto v = typename Memory::VTile{values().tiles()}.from_row(row);
    const auto start_d_scores = [&](int first, int end) {
      if (first < end) start_dots<Element>(d_scores, Memory::d_out_at(count), v, first, end);
    };

    // Waits, loads and stores cost nothing while products are queued.
    if constexpr (FIRST) {
      const auto notes = Memory::RowNotes::at(count);
      start_dots<Element>(scores, Memory::q_at(count), k, 0, 3);
      const auto next = Memory::Steps::at(count + GROUPS).ask_full();
      const auto d_out = Memory::DOuts::at(count).ask_full();
      const auto rows = notes.ask_full();
      if (GROUPS == 1 && owes_d_q) post_d_q(count - GROUPS);
      start_dots<Element>(scores, Memory::q_at(count), k, 3, 4 * PANELS);
      await_all(next, d_out, rows);
      if (flags & Step::AWAITS_KEYS) values().await_full();
      start_d_scores(0, EARLY_STEPS);
      own = load_shared<Statistics>(notes.note() + sizeof(Statistics) * (threadIdx.x % 128 / 4));
      if (GROUPS > 1 && owes_d_q) post_d_q(count - GROUPS);
      notes.release();
    } else {
      start_dots<Element>(scores, Memory::q_at(count), k);
      start_d_scores(0, EARLY_STEPS);
    }
    const bool extreme = __any_sync(ALL_LANES, is_extreme(own.rows[0]) || is_extreme(own.rows[1]));
    await_products<1>(scores);

    const Step note = Memory::step_at(count);
    const ScoreTile<VARIANT, Rows::Queries> tile = {params, note.tile, note.first_key + row,
                                                    row_of(0)};
    const auto shaping = tile.shape(scores);
    if (flags & Step::IS_MASKED) {
      const auto seen = [&](int half) {
        const Interval keys = load_interval(Memory::table_at(count), params.packing, half);
        return WIDTH == KEYS ? keys : within(keys, row, WIDTH);
      };
      Mask::of(seen(0), seen(1)).hide(scores);
    }
    const auto statistics = [&](int i) { return own.rows[half_of(i)]; };
    const float factor = prepare_exponents(scores, shaping.scale, extreme, statistics);

    // A chunk is 16 keys. The last two are left for dP to end in.
    constexpr int CHUNKS = WIDTH / 16;
    const auto steps_before = [](int chunk) {
      const int late = ((D_P_STEPS - EARLY_STEPS) * chunk + CHUNKS - 3) / (CHUNKS - 2);
      return min(EARLY_STEPS + late, D_P_STEPS);
    };
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
      for (int i = 8 * chunk; i < 8 * chunk + 8; ++i) {
        scores[i] = probability(scores[i], factor, statistics(i));
      }
      start_d_scores(steps_before(chunk), steps_before(chunk + 1));
      if (DELAYS_D_V && chunk == min(2, CHUNKS - 3) && count > 0) warp_arrive(weights.full());
    }
    // It asks only where it writes the slot below, since asking about a busy one may stall the
    // warp.
    const bool is_free = DELAYS_D_V || !FIRST || weights.ask_empty().is_over;
    // ptxas would move the wait for dP above the exponentials, which then overlap nothing. A wait
    // for a slot that is full already stops it.
    if (GROUPS > 1) pin(scores), Memory::Queries::at(count).await_full();
    await_products<0>(d_scores);
    if (LAST) Memory::DOuts::at(count).release(), release_if_done(values());

    tile.drop_gradients(d_scores, shaping.kept);
    if (SIZES.score_keys == KEYS && flags & Step::SUMS_DELTA) {
      sum_deltas(params, Memory::step_at(count).tile, scores, d_scores, own.rows);
    }
    differentiate_softmax(scores, d_scores, statistics);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i += 2) {
      d_s[i / 2] = pack<Element>(shaping.through_cap(d_scores[i], i),
                                 shaping.through_cap(d_scores[i + 1], i + 1));
    }
    if (__builtin_expect(!is_free, 0)) weights.await_empty();
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i += 2) {
      p[i / 2] = pack<Element>(shaping.after_dropout(scores[i], i),
                               shaping.after_dropout(scores[i + 1], i + 1));
    }
    if (DELAYS_D_V) return;
    write<WIDTH / 4>(Memory::p_at(count), row, p);
    write<WIDTH / 4>(Memory::d_s_at(count), row, d_s);
  }

  template <int PAIRS>
  static DEVICE void write(typename Memory::WeightTile to, int first_row, const u32* operand) {
    to.from_panel(first_row / 64).template write_rounded<PAIRS>(operand);
  }

  static DEVICE void post_d_q(u32 count) {
    fence_async_proxy();
#pragma unroll
    for (int i = 0; i < PANELS; ++i) warp_arrive(Memory::d_q_slot(count, i).staged());
  }

  // Leaves some panels of dQ for the adder: in f32, or finished if this is the tile's last turn.
  template <int N>
  DEVICE void stage(int first_panel, float (&d_q)[N]) const {
    const auto slot_of = [&](int i) {
      return Memory::d_q_slot(count, first_panel + i / 32).tiles();
    };
    const auto sum_at = [&](int i) { return slot_of(i) + 4 * sum_offset(i % 32); };
    if (!(flags & Step::CLOSES)) {
#pragma unroll
      for (int i = 0; i < N; i += 4) store_shared(sum_at(i), four_from(d_q, i));
      return;
    }
    if (flags & Step::HAS_SUMS) {
#pragma unroll
      for (int i = 0; i < N; i += 4) add_four(d_q, i, load_shared<float4>(sum_at(i)));
      sync_group(count % GROUPS);  // The rounded rows take the place of other warps' sums.
    }
    if (flags & Step::KEEPS_SUMS) {
      query_sums<Memory::QK_DIM>(params, Memory::step_at(count).tile).panel(first_panel).store(d_q);
    }
    scale_rows(d_q, params.scoring.scale, params.scoring.scale);
    u32 rounded[N / 2];
    to_operand<Element>(rounded, d_q);
#pragma unroll
    for (int i = 0; i < N; i += 32) {
      Tile<TILE_ROWS, 64>{slot_of(i)}.template write_rounded<16>(rounded + i / 2);
    }
  }

  DEVICE auto keys() const { return Memory::Keys::at(flags >> Step::FLAG_BITS); }
  DEVICE auto values() const { return Memory::Values::at(flags >> Step::FLAG_BITS); }

  template <class Slot>
  DEVICE void release_if_done(Slot slot) const {
    if (!(flags & Step::RELEASES_KEYS)) return;
    slot.release();
    // An item of one step has no other group to wait for.
    constexpr u32 IS_ONLY = Step::IS_FIRST | Step::IS_LAST;
    if (GROUPS == 2 && (flags & IS_ONLY) == IS_ONLY) slot.release();
  }
};
