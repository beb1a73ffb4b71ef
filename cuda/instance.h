// The sizes of one attention kernel. Each family lists its kernels in `instances.inc`, which both
// the kernels and their launch code read.
#pragma once

/// A row of such a table. It leaves out the fields that its kernel does not use.
struct Instance {
  /// Query tiles and keys: the one in an item and the other in a step, or the reverse.
  int tiles, keys;
  /// A block's warps, and its shared memory.
  int warps, kib;
  /// sm_80, backward: the rows of a query tile that a step takes, the warps that have the same
  /// keys, and how many of those rows a warp scores at once.
  int step_rows, key_sharers, score_columns;
  /// How many of each tile shared memory holds.
  int query_slots, key_slots, value_slots;
  /// sm_90, backward: the same for dO, and for panels of dQ on their way out.
  int d_out_slots, d_q_slots;
  /// sm_90, backward: the warpgroups that compute scores, the keys that each takes at once, and
  /// the registers of each thread there and in the warpgroups that hold dK and dV.
  int score_groups, score_keys, score_registers, gradient_registers;
};
