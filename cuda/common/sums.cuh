// Epilogues that pass an accumulator through f32 scratch: out and dQ from one block of keys to the
// next, and dK and dV from one piece of a cut item to the next.
#pragma once

#include "common/softmax.cuh"
#include "common/work.cuh"

// Scratch holds accumulators as registers do, so that every access is coalesced. This is the
// offset, in floats, of the thread's registers from `i` on in the sums of 64 rows.
//
// A warp's first 16 registers lie where its rows would in a 16-bit tile of 64 columns, which lets
// the fused backward pass round a tile in place.
DEVICE int sum_offset(int i) {
  return i / 16 * 2048 + i % 16 * 32 + int(threadIdx.x % 128 / 32 * 512) + lane() * 4;
}

// The same in global memory, as one address and a constant.
template <class Float4, class Float>
DEVICE Float4* sums_of(Float* sums, int i) {
  return reinterpret_cast<Float4*>(sums + sum_offset(0)) + (sum_offset(i) - sum_offset(0)) / 4;
}

template <int N>
DEVICE void add_four(float (&values)[N], int i, float4 sum, float upper = 1, float lower = 1) {
  values[i] = fmaf(sum.x, upper, values[i]);
  values[i + 1] = fmaf(sum.y, upper, values[i + 1]);
  values[i + 2] = fmaf(sum.z, lower, values[i + 2]);
  values[i + 3] = fmaf(sum.w, lower, values[i + 3]);
}

template <int N>
DEVICE float4 four_from(const float (&values)[N], int i) {
  return {values[i], values[i + 1], values[i + 2], values[i + 3]};
}

// `upper` and `lower` weigh the sums of the thread's two rows.
template <int N>
DEVICE void add_sums(float (&values)[N], const float* sums, float upper = 1, float lower = 1) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 sum = load_global(sums_of<const float4>(sums, i));
    add_four(values, i, sum, upper, lower);
  }
}

template <int N>
DEVICE void store_sums(float* sums, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    store_global(sums_of<float4>(sums, i), four_from(values, i));
  }
}

template <int DIM>
DEVICE float* query_sums(const AttentionParams& params, QueryTile tile) {
  return params.query_sums + tile.slot(params.packing) * (TILE_ROWS * DIM);
}

// Whether a later block of keys may need the tile's sums.
DEVICE bool continues(const AttentionParams& params, QueryTile tile) {
  return params.first_continued <= tile.index && tile.index < params.end_continued;
}

// Finishes the softmax of the thread's rows, counting the sink or the earlier blocks.
template <class Softmax>
DEVICE void blend_rows(const AttentionParams& params, QueryTile tile, const Softmax& softmax,
                       Blend (&blends)[2]) {
  float others[2] = {-INFINITY, -INFINITY};
  if (params.resumes || params.sinks) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = tile.query(params.packing, params.queries, row_of(half));
      const float* lse = address_of<float>(params.lse, query.token, query.head);
      if (query.real) others[half] = load_global(params.resumes ? lse : params.sinks + query.head);
    }
  }
  blends[0] = softmax.finish(0, others[0]), blends[1] = softmax.finish(1, others[1]);
}

// Two threads of a quad write a row each.
DEVICE void store_lse(const AttentionParams& params, QueryTile tile, const Blend (&blends)[2]) {
  const int half = lane() % 2;
  const Query query = tile.query(params.packing, params.queries, row_of(half));
  if (query.real && lane() % 4 < 2) {
    store_global(address_of<float>(params.lse, query.token, query.head),
                 half ? blends[1].lse : blends[0].lse);
  }
}

// Normalises `out`, and merges it with the other blocks'.
template <int N>
DEVICE void finish_out(const AttentionParams& params, QueryTile tile, const Blend (&blends)[2],
                       float gain, float (&out)[N]) {
  scale_rows(out, blends[0].first * gain, blends[1].first * gain);
  if (params.resumes) {
    add_sums(out, query_sums<2 * N>(params, tile), blends[0].second, blends[1].second);
  }
  if (continues(params, tile)) store_sums(query_sums<2 * N>(params, tile), out);
}

// Adds the other blocks' dQ, and applies the scale.
template <int N>
DEVICE void finish_d_q(const AttentionParams& params, QueryTile tile, float (&d_q)[N]) {
  if (params.resumes) add_sums(d_q, query_sums<2 * N>(params, tile));
  if (continues(params, tile)) store_sums(query_sums<2 * N>(params, tile), d_q);
  scale_rows(d_q, params.scoring.scale, params.scoring.scale);
}

// One warp's part in adding up the pieces of an item whose dK and dV have FLOATS elements.
template <int FLOATS>
struct Pieces {
  int piece, pieces;
  float* sums;
  int* turn;

  DEVICE Pieces(const AttentionParams& params, Claim claim, int warp) {
    const Item item = load_global(params.work.items + claim.item);
    const u64 slot = u64(item.sum) * params.work.heads + claim.head;
    piece = item.piece, pieces = item.pieces;
    sums = params.key_sums + slot * FLOATS;
    turn = params.key_turns + slot * KEY_WARPS + warp;
  }

  DEVICE bool is_last() const { return piece == pieces - 1; }

  // The previous piece was claimed earlier, so it is running or done.
  DEVICE void await_previous() const {
    while (__any_sync(ALL_LANES, load_acquire(turn) != piece)) {
    }
  }

  // `offset` sets apart the accumulators of different rows, and dK from dV.
  template <int N>
  DEVICE void add(float (&values)[N], int offset) const {
    if (piece > 0) add_sums(values, sums + offset);
    if (!is_last()) store_sums(sums + offset, values);
  }

  DEVICE void hand_on() const {
    __syncwarp();
    if (!is_last() && lane() == 0) store_release(turn, piece + 1);
  }
};

// Writes dK or dV in f32. `key` is the thread's upper row.
template <int N>
DEVICE void store_keys_f32(const Tensor& tensor, int key, int end_key, int head,
                           const float (&values)[N]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float2* row = address_of<float2>(tensor, key + 8 * half, head) + lane() % 4;
    const int columns = key + 8 * half < end_key ? tensor.dim : 0;
#pragma unroll
    for (int i = 2 * half; i < N; i += 4) {
      if (i / 4 * 8 < columns) store_global(row + i / 4 * 4, float2{values[i], values[i + 1]});
    }
  }
}

// The same in 16 bits, without shared memory. A quad trades pairs until each of its threads has
// eight neighbouring columns.
template <class Element, int N>
DEVICE void store_keys(const Tensor& tensor, int key, int end_key, int head,
                       const float (&values)[N]) {
  // Threads `distance` apart swap `low` of the one with `high` of the other.
  const auto trade = [](u32& low, u32& high, int distance) {
    const bool is_later = lane() & distance;
    const u32 received = __shfl_xor_sync(ALL_LANES, is_later ? low : high, distance);
    low = is_later ? received : low;
    high = is_later ? high : received;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4* row = address_of<uint4>(tensor, key + 8 * half, head) + lane() % 4;
    const int columns = key + 8 * half < end_key ? int(tensor.dim) - lane() % 4 * 8 : 0;
#pragma unroll
    for (int i = 2 * half; i < N; i += 16) {
      const auto pair = [&](int at) { return pack<Element>(values[i + at], values[i + at + 1]); };
      uint4 pairs = {pair(0), pair(4), pair(8), pair(12)};
      trade(pairs.x, pairs.y, 1), trade(pairs.z, pairs.w, 1);
      trade(pairs.x, pairs.z, 2), trade(pairs.y, pairs.w, 2);
      if (i / 16 * 32 < columns) store_global(row + i / 16 * 4, pairs);
    }
  }
}
