// What the host tells the kernels. scripts/bindings.sh makes the Rust side from this file.
#pragma once

#ifdef __cplusplus
#include <stdint.h>
#define ADDRESS(Type) Type*
#define ALIGNED(bytes) alignas(bytes)
#else  // bindgen reads C, without system headers, and the host holds device addresses as integers.
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
#define ADDRESS(Type) uint64_t
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#endif

#include "instance.h"

/// Rows of a query tile: some tokens, times some query heads of one KV head.
#define TILE_ROWS 64
/// Rows of a unit of `query_sums`: those that one warp holds.
#define UNIT_ROWS 16
/// The most warps that share an item's keys.
#define KEY_WARPS 8
/// The most columns of out that a forward launch has the registers for. Wider values run in slices.
#define SLICE_COLUMNS 256
/// A tensor map's extent in rows. `Tile::corner` in sm90/tile.cuh explains it.
#define MAP_ROWS 0x40000000
/// The block of each kernel in cuda/common but `sink_gradient`.
#define SMALL_KERNEL_THREADS 256
#define SINK_GRADIENT_THREADS 1024
/// A launch takes longer than most copies between ranks, so it makes up to this many.
#define COPIES_IN_LAUNCH 8
/// Marks an edge of a `Span` that grows by one with each row.
#define EDGE_MOVES 0x80000000u

#define TYPE_BF16 0
#define TYPE_F16 1
#define TYPE_F32 2

/// Rows of heads of `dim` contiguous elements. A null address means that it is absent.
struct Tensor {
  ADDRESS(char) address;
  uint64_t row_bytes, head_bytes;
  uint32_t dim, element_type;
};

// An item's rows stay in a block while its columns stream past. Rows are queries and columns keys,
// or the reverse. Both count tokens.

/// Consecutive rows, each of which meets one interval of columns: the first meets `start..end`.
struct ALIGNED(16) Span {
  int first_row, end_row;
  uint32_t start, end;
};

/// Columns `start..end` of an item, among which each row meets at most one interval. They lie in
/// one document or sample, and `start` is a whole number of steps from where that begins.
struct ALIGNED(8) Segment {
  /// The spans that give those intervals. They ascend and share no row.
  int first_span, end_span;
  int start, end;
  /// The columns that every row meets, which need no mask.
  int unmasked_start, unmasked_end;
};

/// Where some query tiles of one sample keep out or dQ while it is incomplete.
struct ALIGNED(8) SumsPlace {
  /// Of the first tile, in `query_sums`. Meaningless if no tile of the sample needs sums.
  int unit;
  /// The last block of keys that the sample meets.
  uint16_t last_key_block;
  /// The last one that all its rows meet, or 0. Those before it need write only the sums.
  uint16_t last_whole_block;
};

/// Query tiles of one sample. A block claims it together with a pack.
struct ALIGNED(16) QueryItem {
  int first_row, end_row;
  int first_segment, end_segment;
  struct SumsPlace sums;
  /// The backward pass will read the remainder of no row before this one.
  int first_remainder;
  /// After the first block of keys, Hopper's long items may be cut along their keys. The pieces
  /// merge as blocks do, so all but the last claim that a whole block follows. They take turns as
  /// `Visit`s do, at the item's first tile.
  uint16_t after, ticket;
};

/// Keys of one document. A block claims it together with a KV head. It has at least one segment.
struct ALIGNED(16) KeyItem {
  int first_row, end_row;
  int first_segment, end_segment;
  /// The query tiles of all its segments, for one pack.
  int tiles;
  /// Keys with many queries are cut into pieces, which add up in order in slot `sum` of `key_sums`.
  int piece, pieces, sum;
};

/// A segment of a `KeyItem`. Each of its queries meets one interval of the item's keys.
struct ALIGNED(16) Visit {
  struct Segment segment;
  struct SumsPlace sums;
  /// Its place in the order of a fused pass's sums into dQ. `after` is the ticket that the previous
  /// contributor leaves, or 0 if there is none. The last leaves a `ticket` of 0, and writes dQ.
  int after, ticket;
};

/// Consecutive items of a list. All of them run for the first `heads` heads, then for the next.
struct Section {
  uint32_t items, heads;
};

struct Work {
  /// `QueryItem`s and `Segment`s, or `KeyItem`s and `Visit`s.
  ADDRESS(const void) items;
  ADDRESS(const void) segments;
  ADDRESS(const struct Span) spans;
  /// Counts draws. Like the tickets it is 0 between launches, so none needs a fill.
  ADDRESS(uint32_t) draws;
  uint32_t last_draw;
  /// A draw gives a block this many claims in a row: a power of two.
  uint32_t claims_in_draw;
  struct Section sections[2];
  /// KV heads where rows are keys, and packs where they are queries.
  uint32_t heads;
  uint32_t unused;
};

/// A pack is `heads` query heads of one KV head. Row `token * heads + head` of a query tile holds
/// that token and head; rows from `tokens * heads` on are spare.
struct Packing {
  int heads, tokens;
  /// Packs for each KV head.
  int parts;
  /// Units of `query_sums` for each pack.
  int units;
  /// `row / heads` is `row * reciprocal >> 16`.
  int reciprocal;
};

/// A row's identity in the batch.
struct ALIGNED(8) Token {
  uint32_t index;
  int position;
};

struct Scoring {
  ADDRESS(const struct Token) query_tokens;
  ADDRESS(const struct Token) key_tokens;
  /// Null without ALiBi.
  ADDRESS(const float) slopes;
  float scale;
  /// Both 0 without a cap.
  float softcap, scale_over_softcap;
  /// A threshold of 0 keeps every score.
  uint32_t dropout_salt, dropout_threshold;
  float dropout_gain;
  uint32_t first_head;
  /// The base-2 logarithm of the largest weight before a rescale. With 0, a row's offset is always
  /// its largest score, which `max_logits` needs.
  float most_lag;
};

/// The parameter of every attention kernel. Each reads the part that its pass needs.
/// The alignment leaves padding only of sizes that bytemuck takes, here and in `Sm90Params`.
struct ALIGNED(32) AttentionParams {
  struct Tensor q, k, v, out, remainder, lse, d_out, d_lse, delta, d_q, d_k, d_v;
  struct Work work;
  struct Packing packing;
  struct Scoring scoring;
  ADDRESS(const float) sinks;
  /// `[pack, unit, UNIT_ROWS, the instance's dim]`: out or dQ so far.
  ADDRESS(float) query_sums;
  /// `[pack, unit]`: the last ticket left at the tile that begins there.
  ADDRESS(int) tickets;
  /// `[sum, KV head, an item's keys, both of the instance's dims]`: dK and dV so far.
  ADDRESS(float) key_sums;
  /// `[sum, KV head, KEY_WARPS]`: the pieces added so far.
  ADDRESS(int) piece_tickets;
  int queries, keys;
  /// After the first block of keys, `query_sums` holds the earlier ones' result.
  int key_block;
  /// Not 0 if a tile whose keys all lie in one step takes its delta from there, and not `delta`.
  uint32_t sums_deltas;
  /// Each slice of the values reads the earlier blocks' LSE, so only the last may replace it.
  uint32_t is_last_slice;
  /// The largest score so far, for each head of q. Null unless it is asked for.
  ADDRESS(float) max_logits;
};

/// A `CUtensorMap`.
struct ALIGNED(128) TensorMap {
  uint64_t opaque[16];
};

struct Sm90Params {
  struct TensorMap q, k, v, out, d_out, d_q;
  struct AttentionParams attention;
};

/// What a small kernel walks over: each head of each row, `width` elements to a thread.
struct Extent {
  uint64_t rows;
  uint32_t heads;
  /// 8 if every tensor allows 16-byte accesses, else 1.
  uint32_t width;
};

/// Selected rows from `first_selected` on are rows `first_row` and up.
struct Run {
  uint32_t first_selected, first_row;
};

/// With a count of 0, every row is selected.
struct Runs {
  ADDRESS(const struct Run) address;
  uint64_t count;
};

struct Selection {
  struct Tensor tensor;
  struct Runs runs;
};

struct RowCopy {
  /// The addend may be absent.
  struct Selection from, to, addend;
  struct Extent extent;
  /// The blocks of the launch that make this copy.
  uint32_t first_block, end_block;
};

struct CopyParams {
  struct RowCopy copies[COPIES_IN_LAUNCH];
};

struct FillParams {
  struct Selection to;
  struct Extent extent;
  float value;
};

struct MergeParams {
  struct Tensor outs[2], lses[2], out, lse;
  struct Extent extent;
};

struct DeltaParams {
  struct Tensor out, remainder, d_out, d_lse, delta;
  struct Runs runs;
  struct Extent extent;
  /// Dropout's, or 1.
  float gain, inverse_gain;
};

struct MaximaParams {
  ADDRESS(const float) table;
  ADDRESS(float) maxima;
  uint32_t rows, columns;
};

struct SinkParams {
  struct Tensor lse, delta;
  ADDRESS(const float) sinks;
  ADDRESS(float) d_sinks;
  uint64_t rows;
};
