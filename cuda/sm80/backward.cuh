// dQ, dK and dV in five products. A block owns KEYS keys of one KV head, and the query tiles of its
// whole group stream past, ROWS rows to a step:
//
//   S = K Q^T, dP = V dO^T -> P, dS | dV += P dO, dK += dS Q | dQ += dS^T K
//            KEYS × ROWS            |       KEYS × dim       |  ROWS × dim
//                          sharers meet            the block meets
//
// Each 16 or 32 keys belong to SHARERS warps. Those split the columns of S, trade P and dS through
// shared memory, and then split the columns of dK and dV. A warp that has its keys to itself needs
// no trade. All warps split dQ.
//
// With one slot for Q and dO, the next step's rows load during dQ. With two, the block's halves run
// up to a product apart, so that one multiplies while the other loads or takes exponentials.
//
// Without an address for dQ it computes only dK and dV, as the second half of the split pass.
#pragma once

#include "common/finish_keys.cuh"
#include "common/scores.cuh"
#include "sm80/query_steps.cuh"
#include "sm80/step_gradient.cuh"
#include "sm80/view.cuh"

// Each half of a block of eight warps tells the other that it is past one point, and later waits to
// hear the same. It takes the named barriers FIRST and FIRST + 1.
//
// A half must not arrive again before the other has waited. Another barrier has to see to that, by
// an arrival that follows the wait.
template <int FIRST>
struct SplitBarrier {
  static DEVICE void arrive() { bar_arrive(FIRST + 1 - threadIdx.x / 128, 256); }
  // The half's own warps meet here as well.
  static DEVICE void await() { bar_sync(FIRST + threadIdx.x / 128, 256); }
};

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
struct WarpBackward {
  static constexpr int WARPS = SIZES.warps, THREADS = 32 * WARPS, SHARERS = SIZES.key_sharers;
  static constexpr int KEYS = SIZES.keys, ROWS = SIZES.step_rows, SLOTS = SIZES.query_slots;
  static constexpr int COLUMNS = SIZES.score_columns;
  // A warp's fragments of 16 keys.
  static constexpr int FRAGMENTS = KEYS * SHARERS / WARPS / 16;
  static constexpr bool OVERLAPS = SLOTS == 2;
  static_assert(!OVERLAPS || (WARPS == 8 && SHARERS * COLUMNS == ROWS),
                "split barriers need eight warps, each of which posts once in a step");
  static_assert(WARPS <= KEY_WARPS, "each warp needs a counter for its part of dK and dV");
  static_assert(COLUMNS == 16 || COLUMNS == 32, "a slot has one flag for each 32 rows");

  using Step = QueryStep<ROWS>;
  using Slot = QuerySlot<ROWS, QK_DIM, V_DIM, THREADS, OVERLAPS ? THREADS / 2 : THREADS>;
  using Scores = ScoreTile<VARIANT, Rows::Keys>;
  using Products = float[FRAGMENTS][COLUMNS / 2];
  using KeyGradient = float[FRAGMENTS][QK_DIM / SHARERS / 2];
  using ValueGradient = float[FRAGMENTS][V_DIM / SHARERS / 2];
  using QueryGradient = StepGradient<Element, QK_DIM, KEYS, ROWS, WARPS>;

  // Offsets in shared memory. It begins with the claim, which the destinations then overwrite.
  static constexpr u32 K = 128, V = K + Tile<KEYS, QK_DIM>::BYTES;
  static constexpr u32 FIRST_SLOT = V + Tile<KEYS, V_DIM>::BYTES;
  static constexpr u32 D_S = FIRST_SLOT + SLOTS * Slot::BYTES,
                       P = D_S + Exchange<KEYS, ROWS>::BYTES;
  static_assert(Destinations::BYTES <= K, "the destinations overlap the keys");
  static_assert(P + (SHARERS > 1 ? P - D_S : 0) <= SIZES.kib << 10, "`kib` is too small");

  static DEVICE Tile<KEYS, QK_DIM> k() { return {shared_base() + K}; }
  static DEVICE Tile<KEYS, V_DIM> v() { return {shared_base() + V}; }
  static DEVICE Exchange<KEYS, ROWS> p() { return {shared_base() + P}; }
  static DEVICE Exchange<KEYS, ROWS> d_s() { return {shared_base() + D_S}; }
  static DEVICE Slot slot_of(u32 count) {
    return {shared_base() + FIRST_SLOT + count % SLOTS * Slot::BYTES};
  }
  static DEVICE Destinations destinations() { return {shared_base()}; }

  // Sharers are neighbours, so that a short document's warps have a scheduler each.
  static DEVICE int warp() { return threadIdx.x / 32; }
  static DEVICE int share() { return warp() % SHARERS; }
  static DEVICE int first_key() { return warp() / SHARERS * FRAGMENTS * 16; }

  static DEVICE void run(const AttentionParams& params) {
    const Packing& packing = params.packing;
    const Claim claim = claim_for_block(params.work);
    const KeyItem item = entry_of<KeyItem>(params.work.items, claim.item);
    k().template load_keys<THREADS>(params.k, claim.head, item.first_row, item.end_row);
    v().template load_keys<THREADS>(params.v, claim.head, item.first_row, item.end_row);
    Step next = Step::first_of(params, claim, item.first_segment);
    slot_of(0).start_load(params, next);
    if (OVERLAPS) {
      slot_of(0).finish_load(params, next);
      bar_sync(WHOLE_BLOCK, THREADS);
      StepDone::arrive();
    }

    // One thread waits for each tile's ticket and another hands it on. Both wait for global memory,
    // so they are in different warps, which copy no rows if there are two slots.
    const bool has_d_q = params.d_q.address != nullptr;
    const bool awaits = has_d_q && threadIdx.x == 64, hands_on = has_d_q && threadIdx.x == 96;
    KeyGradient d_k = {};
    ValueGradient d_v = {};
    u32 count = 0;  // Of steps.
#pragma unroll 1
    while (next.visit >= 0) {
      const int visit = next.visit, key = item.first_row + first_key() + lane() % (16 * FRAGMENTS);
      const Interval seen =
          find_interval(params.work, entry_of<Visit>(params.work.segments, visit).segment, key);
#pragma unroll 1
      for (; next.visit == visit; ++count) {
        const Step step = next;
        const Slot slot = slot_of(count), next_slot = slot_of(count + 1);
        const Interval columns = step.rows_of(packing, seen);
        if (!OVERLAPS) {
          slot.finish_load(params, step);
          bar_sync(WHOLE_BLOCK, THREADS);  // The slot is full, and the last step is over.
          if (hands_on && count > 0) destinations().close(params, count - 1);
        }
        next = step.next(params, claim);
        if (!OVERLAPS && awaits) destinations().template open<QK_DIM>(params, step, count);

#pragma unroll 1
        for (int column = share() * COLUMNS; column < ROWS; column += SHARERS * COLUMNS) {
          const View<COLUMNS> view(columns.start - column, columns.end - column);
          Products weights = {}, gradients = {};
          const auto post = [&] {
            if (OVERLAPS) StepDone::await();  // The last step's dQ has read dS.
#pragma unroll
            for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
              const int row = first_key() + 16 * fragment;
              if (SHARERS > 1) p().template write<Element>(row, column, weights[fragment]);
              d_s().template write<Element>(row, column, gradients[fragment]);
            }
          };
          if (view.meets()) {
            const Scores tile = {params, step.tile(packing), item.first_row,
                                 first_key() + lane() / 4, step.row + column};
            score(weights, gradients, tile, slot, column, view);
            post();
            if constexpr (SHARERS == 1) {
              add_weighted<Element>(d_v, weights, slot.d_out().from_row(column));
              add_weighted<Element>(d_k, gradients, slot.q().from_row(column));
            }
          } else {
            post();
          }
        }
        if constexpr (OVERLAPS) {
          // The later a block asks for its ticket, the closer it can follow the previous one.
          if (hands_on && count > 0) destinations().close(params, count - 1);
          if (awaits) destinations().template open<QK_DIM>(params, step, count);
          if (next.visit >= 0) next_slot.start_load(params, next);
          Posted::arrive();
        }

        if constexpr (SHARERS > 1) {
          bar_sync(FIRST_SHARERS + warp() / SHARERS, 32 * SHARERS);  // Their P and dS are whole.
          if (View<ROWS>(columns.start, columns.end).meets()) {
            add_for_keys(d_v, p(), slot.d_out());
            add_for_keys(d_k, d_s(), slot.q());
          }
        }

        // dQ needs all of dS, and the ticket that one thread has waited for.
        if constexpr (OVERLAPS) {
          if (next.visit >= 0) next_slot.finish_load(params, next);
          SlotsReady::arrive();
          Posted::await();
        } else {
          bar_sync(WHOLE_BLOCK, THREADS);
          if (next.visit >= 0) next_slot.start_load(params, next);
        }
        if (has_d_q) QueryGradient::add(params, d_s(), k(), destinations(), count);
        if constexpr (OVERLAPS) {
          SlotsReady::await();  // The next slot is full, and no warp still reads this one.
          StepDone::arrive();
        }
      }
    }

    OVERLAPS ? StepDone::await() : bar_sync(WHOLE_BLOCK, THREADS);  // The last sums are stored.
    if (hands_on) destinations().close(params, count - 1);
    finish_keys(params, claim, d_k, d_v);
  }

 private:
  // Named barriers.
  static constexpr int WHOLE_BLOCK = 1, FIRST_SHARERS = 8;
  using Posted = SplitBarrier<2>;
  using SlotsReady = SplitBarrier<4>;
  using StepDone = SplitBarrier<6>;

  // Computes P and dS for the warp's keys and the slot's rows from `column` on.
  static DEVICE void score(Products& weights, Products& gradients, Scores tile, Slot slot,
                           int column, View<COLUMNS> view) {
    const auto statistics = [&](int i) { return slot.statistics(column, i); };
    set_dots<Element>(weights, fragments_of<FRAGMENTS, 16>(k(), first_key()),
                      slot.q().from_row(column));
    typename Scores::template Shaping<COLUMNS / 2> shapings[FRAGMENTS];
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment, tile.row += 16)
      shapings[fragment] = tile.shape(weights[fragment]);
    float factor = shapings[0].scale * LOG2_E;
    if (const bool extreme = slot.has_extreme_lse(column); extreme | view.hides_any()) {
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        view.hide(weights[fragment], fragment);
        factor = prepare_exponents(weights[fragment], shapings[0].scale, extreme, statistics);
      }
    }

    // No branch lies between the exponentials and dP, so ptxas interleaves them.
#pragma unroll
    for (auto& fragment : weights) to_probabilities(fragment, factor, statistics);
    set_dots<Element>(gradients, fragments_of<FRAGMENTS, 16>(v(), first_key()),
                      slot.d_out().from_row(column));
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      tile.differentiate(weights[fragment], gradients[fragment], shapings[fragment], statistics);
    }
  }

  static DEVICE Claim claim_for_block(const Work& work) {
    if (warp() == 0) {
      const Claim claim = Claims().next(work);
      if (lane() == 0) store_shared(shared_base(), claim);
    }
    __syncthreads();
    return load_shared<Claim>(shared_base());
  }

  template <int DIM>
  static DEVICE void add_for_keys(float (&sums)[FRAGMENTS][DIM / SHARERS / 2],
                                  Exchange<KEYS, ROWS> weights, Tile<ROWS, DIM> tile) {
    const auto load_weights = [&](u32* to, int column) {
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        weights.read_by_keys(to + 4 * fragment, first_key() + 16 * fragment, column);
      }
    };
    add_rows<Element, ROWS, SHARERS>(sums, load_weights, tile, share());
  }

  // Adds the item's other pieces, and writes dK and dV if this one is the last.
  static DEVICE void finish_keys(const AttentionParams& params, Claim claim, KeyGradient& d_k,
                                 ValueGradient& d_v) {
    constexpr int GROUP_FLOATS = KEYS * (QK_DIM + V_DIM) / (WARPS / 4);
    const Pieces<KEYS*(QK_DIM + V_DIM)> pieces(params, claim, warp());
    pieces.await_previous();
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const int offset = warp() / 4 * GROUP_FLOATS + fragment * (GROUP_FLOATS / FRAGMENTS);
      pieces.add(d_k[fragment], offset);
      pieces.add(d_v[fragment], offset + 64 * QK_DIM / SHARERS);
    }
    pieces.hand_on();
    // A vote shows ptxas that the warp stays together, which spares each shuffle a check.
    if (!__all_sync(ALL_LANES, pieces.is_last())) return;

    const KeyItem item = entry_of<KeyItem>(params.work.items, claim.item);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      const int key = item.first_row + first_key() + 16 * fragment + lane() / 4;
      const auto store = [&](const Tensor& to, float factor, auto& values) {
        store_keys<Element, SHARERS>(to, key, item.end_row, claim.head, 16 * share(), factor,
                                     values);
      };
      store(params.d_k, params.scoring.scale, d_k[fragment]);
      store(params.d_v, Scores::gain(params), d_v[fragment]);
    }
  }
};
