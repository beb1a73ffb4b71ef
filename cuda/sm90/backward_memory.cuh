// The backward kernel's shared memory, and the notes through which its warps learn of each step.
#pragma once

#include "common/sums.cuh"
#include "sm90/pipeline.cuh"

// One query tile against an item's keys. If it is masked, the table of its tokens follows.
struct alignas(16) Step {
  enum Flags : u32 {
    // Bits 0 and 1 say whether a query meets the first 64 keys, and the second.
    MEETS_BOTH_HALVES = 3,
    IS_MASKED = 1 << 2,
    // It is its item's first step, or the last.
    IS_FIRST = 1 << 3,
    IS_LAST = 1 << 4,
    // It is the first step that its score group takes in this item, or the last.
    AWAITS_KEYS = 1 << 5,
    RELEASES_KEYS = 1 << 6,
    // The item is one of several pieces.
    IS_PIECE = 1 << 7,
    // It has all the keys of its queries, and takes delta from them.
    SUMS_DELTA = 1 << 8,
    // dQ so far is in the sums, or must be left there for a later block of keys.
    HAS_SUMS = 1 << 9,
    KEEPS_SUMS = 1 << 10,
    // Its turn is the tile's last, and it writes dQ.
    CLOSES = 1 << 11,
    IS_END = 1 << 12,
  };
  static constexpr int FLAG_BITS = 16;

  QueryTile tile;
  u32 flags;  // And above them the number of items that the block has had before.
  int after, ticket;
  Claim claim;
  int first_key, end_key;
};

// A block counts its steps, and step `count` uses `at(count)` of each queue but the keys and
// values, which go by the count of items.
template <int QK_DIM_, int V_DIM_, const Instance& SIZES>
struct BackwardMemory {
  static constexpr int QK_DIM = QK_DIM_, V_DIM = V_DIM_;
  static constexpr int KEYS = SIZES.keys, HALVES = KEYS / 64, PANELS = QK_DIM / 64;
  static constexpr int SCORE_GROUPS = SIZES.score_groups;
  static constexpr int GRADIENT_GROUPS = SIZES.warps / 4 - 1 - SCORE_GROUPS;
  // Two score groups fill each other's gaps on the tensor cores. A lone one has the gradient groups
  // fill them, and holds dV back for the next step's exponentials if dO has a slot to spare.
  static constexpr bool DELAYS_D_V =
      SCORE_GROUPS == 1 && SIZES.score_keys == KEYS && SIZES.d_out_slots > 1;
  // A wider dQ does not fit a score group's registers at once.
  static constexpr bool BY_PANELS = PANELS > 2;
  static constexpr bool HOLDS_ALL_PANELS = PANELS <= SIZES.d_q_slots;

  static_assert(SIZES.tiles == 1 && (HALVES == 1 || HALVES == 2),
                "a step is one query tile against 64 or 128 keys");
  static_assert(SIZES.key_slots <= 2 && SIZES.value_slots <= 2,
                "the count of items wraps around at a power of two");
  static_assert(SIZES.query_slots % SCORE_GROUPS == 0 && SIZES.d_out_slots % SCORE_GROUPS == 0 &&
                    SIZES.d_q_slots % SCORE_GROUPS == 0,
                "a score group must see every phase of the slots that it uses");

  using KTile = Tile<KEYS, QK_DIM>;
  using VTile = Tile<KEYS, V_DIM>;
  using QTile = Tile<TILE_ROWS, QK_DIM>;
  using OutTile = Tile<TILE_ROWS, V_DIM>;
  using WeightTile = Tile<TILE_ROWS, KEYS>;

  // These two lie at the bottom of shared memory, where `start` clears their spare rows.
  using Queries = SlotQueue<EmptyMemory<SIZES.kib>, SIZES.query_slots, QTile::BYTES>;
  using DOuts = SlotQueue<Queries, SIZES.d_out_slots, OutTile::BYTES>;
  using Keys = SlotQueue<DOuts, SIZES.key_slots, KTile::BYTES>;
  using Values = SlotQueue<Keys, SIZES.value_slots, VTile::BYTES>;
  // P and dS. `staged` says that both are written. Where dV runs apart from dK, `full` says when.
  using Weights = SlotQueue<Values, SCORE_GROUPS, 2 * WeightTile::BYTES>;
  // A panel of dQ. An adder makes it full, perhaps with the sums so far, and empties it.
  using DQPanels = SlotQueue<Weights, SIZES.d_q_slots, 4 * PANEL_FLOATS>;
  // The LSE and delta of a step's rows.
  using RowNotes = SlotQueue<DQPanels, 2, 0, TILE_ROWS * sizeof(float2)>;
  using Steps = SlotQueue<RowNotes, 6, 0, sizeof(Step) + TILE_ROWS * TABLE_ENTRY_BYTES>;

  static DEVICE Step step_at(u32 count) { return load_shared<Step>(Steps::at(count).note()); }
  static DEVICE u32 table_at(u32 count) { return Steps::at(count).note() + sizeof(Step); }
  static DEVICE QTile q_at(u32 count) { return {Queries::at(count).tiles()}; }
  static DEVICE OutTile d_out_at(u32 count) { return {DOuts::at(count).tiles()}; }
  static DEVICE WeightTile p_at(u32 count) { return {Weights::at(count).tiles()}; }
  static DEVICE WeightTile d_s_at(u32 count) { return {p_at(count).address + WeightTile::BYTES}; }
  static DEVICE auto d_q_slot(u32 count, int panel) { return DQPanels::at(count * PANELS + panel); }

  static DEVICE void start(const Packing& packing) {
    // Spare rows enter dK and dV with a weight of 0, so they must be finite. No copy writes them.
    const int box_rows = packing.tokens * packing.heads;
    for (u32 row = threadIdx.x; row < DOuts::TILES_END / 128; row += 32 * SIZES.warps) {
      for (u32 at = 0; int(row % TILE_ROWS) >= box_rows && at < 128; at += 16) {
        store_shared(shared_base() + 128 * row + at, uint4{});
      }
    }
    start_block([] {
      Queries::initialize(1, 4 * GRADIENT_GROUPS);
      DOuts::initialize(1, 4 * GRADIENT_GROUPS + 4);
      Keys::initialize(1, 4 * SCORE_GROUPS);
      Values::initialize(1, 4 * SCORE_GROUPS);
      Weights::initialize(4, 4 * GRADIENT_GROUPS, 4);
      RowNotes::initialize(1, 4);
      DQPanels::initialize(1, 1, 4);
      // A step has one score group and one adder, and the copier reads it too.
      Steps::initialize(1, 4 + 4 * GRADIENT_GROUPS + 2);
    });
  }
};
