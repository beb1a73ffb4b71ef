// Kernels that reduce rows: to delta, to the sinks' gradient, and to each head's largest score.
#include "common/elements.cuh"
#include "common/remainder.cuh"
#include "common/softmax.cuh"

namespace {

static_assert(SMALL_KERNEL_THREADS == 4 * TILE_ROWS, "a quad for each row");

// This thread's share of a row of out times d_out.
//
// Where one key has all the weight, out is its value, and delta must equal dP to the last bit. So
// the 16-bit part goes through the tensor cores in dP's order, since they round in a way of their
// own. Constants leave the loop without branches, so that all its loads are in flight at once.
template <class Element, bool HAS_REMAINDER, bool HAS_GAIN>
DEVICE float share_of_dot(const DeltaParams& params, u64 row, u64 head) {
  const char* out = address_of<char>(params.out, row, head);
  const char* remainder = address_of<char>(params.remainder, row, head);
  const char* d_out = address_of<char>(params.d_out, row, head);
  float products[4] = {}, rest = 0;
#pragma unroll 4
  for (u32 first = 0; first < params.out.dim; first += 32) {
    const u32 wanted = first + lane() % 4 * 8, column = min(wanted, u32(params.out.dim) - 8);
    uint4 left = read_as<uint4>(out + 2 * column), right = read_as<uint4>(d_out + 2 * column);
    if (column != wanted) right = {};
    if constexpr (HAS_REMAINDER) {
      const uint2 bytes = read_as<uint2>(remainder + column);
      // Adds what 16 bits cannot hold of two elements to `rest`, and returns those bits.
      const auto split = [&](u32 pair, u32 two_bytes, u32 gradients) {
        const float2 rounded = unpack<Element>(pair), gradient = unpack<Element>(gradients);
        const float x = with_remainder<Element>(rounded.x, two_bytes);
        const float y = with_remainder<Element>(rounded.y, two_bytes >> 8);
        if (HAS_GAIN) pair = pack<Element>(x * params.inverse_gain, y * params.inverse_gain);
        const float2 part = unpack<Element>(pair);
        const auto excess = [&](float whole, float held) {
          return HAS_GAIN ? excess_over<Element>(whole, params.gain * held) : whole - held;
        };
        rest = fmaf(excess(x, part.x), gradient.x, fmaf(excess(y, part.y), gradient.y, rest));
        return pair;
      };
      left = {split(left.x, bytes.x, right.x), split(left.y, bytes.x >> 16, right.y),
              split(left.z, bytes.y, right.z), split(left.w, bytes.y >> 16, right.w)};
    }
    left = transposed_in_quad(left), right = transposed_in_quad(right);
    const u32 a[8] = {left.x, 0, left.y, 0, left.z, 0, left.w, 0};
    const u32 b[4] = {right.x, right.y, right.z, right.w};
    mma<Element, 8>(products, a, b);
    mma<Element, 8>(products, a + 4, b + 2);
  }
  // Every quad's out met every quad's d_out, and only the diagonal counts.
  const int quad = lane() / 4;
  const float diagonal = lane() % 4 != quad / 2 ? 0 : quad % 2 ? products[1] : products[0];
  return (HAS_GAIN ? params.gain * diagonal : diagonal) + rest;
}

template <class Element>
DEVICE float share_of_dot(const DeltaParams& params, u64 row, u64 head) {
  if (!params.remainder.address) return share_of_dot<Element, false, false>(params, row, head);
  return params.gain == 1 ? share_of_dot<Element, true, false>(params, row, head)
                          : share_of_dot<Element, true, true>(params, row, head);
}

DEVICE float warp_sum(float x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

}  // namespace

// A block for each TILE_ROWS pairs of a selected row and a head. Its tensors are attention's
// operands, so they have 16-bit elements and allow 16-byte accesses.
KERNEL(deltas, DeltaParams, SMALL_KERNEL_THREADS, 4) {
  const u64 index = u64(blockIdx.x) * TILE_ROWS + threadIdx.x / 4;
  const u64 selected = index / params.extent.heads, head = index % params.extent.heads;
  const bool real = selected < params.extent.rows;
  // Spare quads repeat the last row, since a product needs the whole warp.
  const u64 row = selected_row(params.runs, real ? selected : params.extent.rows - 1);
  float delta =
      quad_sum(params.out.element_type == TYPE_BF16 ? share_of_dot<BFloat16>(params, row, head)
                                                    : share_of_dot<Float16>(params, row, head));
  if (!real || lane() % 4 != 0) return;
  if (params.d_lse.address) delta -= load_global(address_of<float>(params.d_lse, row, head));
  store_global(address_of<float>(params.delta, row, head), delta);
}

// A block for each head, with a float of shared memory for each warp.
KERNEL(sink_gradient, SinkParams, SINK_GRADIENT_THREADS, 1) {
  static_assert(SINK_GRADIENT_THREADS == 32 * 32, "one warp adds up the sums of all");
  const u32 head = blockIdx.x;
  const float sink = load_global(params.sinks + head);
  float sum = 0;
  // There are few blocks, so each thread must have many loads in flight.
  constexpr int AT_ONCE = 16;
  for (u32 first = threadIdx.x; first < params.rows; first += AT_ONCE * SINK_GRADIENT_THREADS) {
    float lses[AT_ONCE], deltas[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 row = first + i * SINK_GRADIENT_THREADS;
      const Query query = {int(row), int(head), row < params.rows};
      lses[i] = read_statistic(params.lse, query, -INFINITY);
      deltas[i] = read_statistic(params.delta, query, 0);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (lses[i] != -INFINITY) sum -= ex2((sink - lses[i]) * LOG2_E) * deltas[i];
    }
  }
  sum = warp_sum(sum);
  if (lane() == 0) store_shared(shared_base() + threadIdx.x / 32 * 4, sum);
  __syncthreads();
  sum = warp_sum(load_shared<float>(shared_base() + lane() * 4));
  if (threadIdx.x == 0) store_global(params.d_sinks + head, sum);
}

// A thread for each column.
KERNEL(column_maxima, MaximaParams, SMALL_KERNEL_THREADS, 1) {
  const u32 column = blockIdx.x * SMALL_KERNEL_THREADS + threadIdx.x;
  if (column >= params.columns) return;
  float largest = -INFINITY;
  for (u32 row = 0; row < params.rows; ++row) {
    largest = fmaxf(largest, load_global(params.table + row * params.columns + column));
  }
  store_global(params.maxima + column, largest);
}
