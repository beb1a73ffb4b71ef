// The sizes that both the kernels and their launch code depend on.
#pragma once

/// A byte for each native head dim: 64, 128, 192 (over 128) and 256.
#define BY_DIM(a, b, c, d) (a##u | b##u << 8 | c##u << 16 | d##u << 24)

enum Sizes {
  /// In an item of the forward and dQ kernels, one for each math warpgroup. Head dim 64 is bound
  /// by exponentials and their latency, and has the registers for a third.
  SM90_QUERY_TILES = BY_DIM(3, 2, 2, 2),
  /// In a step.
  SM90_FORWARD_KEYS = BY_DIM(128, 128, 96, 80),
  SM90_D_Q_KEYS = BY_DIM(64, 64, 80, 48),
  /// In an item of the dK/dV and fused kernels. Where dK and dV do not both fit one warpgroup's
  /// registers, an item has 64 keys, and each warpgroup takes one gradient of all of them.
  SM90_PLAIN_ITEM_KEYS = BY_DIM(128, 128, 128, 64),
  SM90_GENERAL_ITEM_KEYS = BY_DIM(128, 128, 64, 64),
  /// Query tiles in a step, which make two panels of dQ. With 0 there is no fused kernel.
  SM90_FUSED_TILES = BY_DIM(2, 1, 0, 0),

  /// Query tiles in an item.
  SM80_FORWARD_TILES = BY_DIM(2, 2, 2, 1),
  SM80_D_Q_TILES = BY_DIM(2, 2, 1, 1),
  /// Of the dK/dV and fused kernels.
  SM80_ITEM_KEYS = BY_DIM(128, 128, 64, 64),
  SM80_ITEM_WARPS = BY_DIM(4, 8, 4, 8),
  /// Shared memory. Up to 99 KiB fits every GPU, and with up to 81 an A100 runs two blocks at once.
  SM80_FORWARD_KIB = BY_DIM(32, 64, 78, 80),
  SM80_D_Q_KIB = BY_DIM(44, 80, 80, 96),
  SM80_D_KV_KIB = BY_DIM(49, 97, 81, 97),
  /// With 0 there is no fused kernel.
  SM80_FUSED_KIB = BY_DIM(81, 97, 0, 0),
};

#ifdef __cplusplus
constexpr int at_dim(unsigned sizes, int qk_dim) { return sizes >> (qk_dim / 8 - 8) & 0xFF; }
#endif
