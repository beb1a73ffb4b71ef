// The end of an item's dK and dV, which pass through sums from one piece to the next.
#pragma once

#include "common/store.cuh"
#include "common/sums.cuh"

// One warp's part in adding up the pieces of an item whose dK and dV have FLOATS elements.
template <int FLOATS>
struct Pieces {
  int piece, pieces;
  float* sums;
  int* ticket;  // How many pieces have added this warp's part.

  DEVICE Pieces(const AttentionParams& params, Claim claim, int warp) {
    const KeyItem item = entry_of<KeyItem>(params.work.items, claim.item);
    const u64 slot = u64(item.sum) * params.work.heads + claim.head;
    piece = item.piece, pieces = item.pieces;
    sums = params.key_sums + slot * FLOATS;
    ticket = params.piece_tickets + slot * KEY_WARPS + warp;
  }

  DEVICE bool is_last() const { return piece == pieces - 1; }

  // This cannot hang: the previous piece was claimed earlier, so it is running or done.
  DEVICE void await_previous() const {
    while (piece > 0 && __any_sync(ALL_LANES, load_acquire(ticket) != piece)) {
    }
  }

  // `offset` sets apart the accumulators of different rows, and dK from dV.
  template <int N>
  DEVICE void add(float (&values)[N], int offset) const {
    if (pieces == 1) return;
    float* own = sums + offset + threadIdx.x % 128;
    const auto for_each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < N; ++i) body(own + 128 * i, values[i]);
    };
    // No registers are free to load into, so L2 does the adding.
    if (piece == 0) return for_each([](float* sum, float value) { store_global(sum, value); });
    for_each([](float* sum, float value) { add_global(sum, value); });
    if (is_last()) for_each([](float* sum, float& value) { value = load_global(sum); });
  }

  DEVICE void hand_on() const {
    __syncwarp();
    if (lane() > 0 || pieces == 1) return;
    is_last() ? store_global(ticket, 0) : store_release(ticket, piece + 1);
  }
};

// Scales a warp's part of dK or dV, and writes it in the tensor's type. `key` is the thread's upper
// row.
template <class Element, int SHARERS = 1, int N>
DEVICE void store_keys(const Tensor& tensor, int key, int end_key, int head, int first_column,
                       float factor, float (&values)[N]) {
  const auto row_at = [&](int half) {
    return Row{address_of<char>(tensor, u32(key + 8 * half), u32(head)), key + 8 * half < end_key};
  };
  scale_rows(values, factor, factor);
  if (tensor.element_type == TYPE_F32) {
    store_f32<SHARERS>(tensor, row_at, first_column, values);
  } else {
    store_rounded<Element, SHARERS>(tensor, row_at, first_column, values);
  }
}
