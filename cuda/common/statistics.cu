// Kernels that reduce rows for the backward pass.
#include "common/elements.cuh"
#include "common/softmax.cuh"

namespace {

static_assert(SMALL_KERNEL_THREADS == 4 * TILE_ROWS, "a quad for each row");

// This thread's quarter of a row of out times d_out. A constant TYPE leaves the loop without
// branches, so that all its loads are in flight at once.
template <int WIDTH, u32 TYPE>
DEVICE float quarter_dot(const DeltaParams& params, u64 row, u64 head) {
  constexpr int BYTES = TYPE == TYPE_F32 ? 4 : 2;
  const char* out = address_of<char>(params.out, row, head);
  const char* d_out = address_of<char>(params.d_out, row, head);
  float sum = 0;
#pragma unroll 4
  for (u32 column = threadIdx.x % 4 * WIDTH; column < params.out.dim; column += 4 * WIDTH) {
    const auto left = read_elements<WIDTH>(TYPE, out + column * BYTES);
    const auto right = read_elements<WIDTH>(TYPE, d_out + column * BYTES);
    for (int i = 0; i < WIDTH; ++i) sum = fmaf(left.values[i], right.values[i], sum);
  }
  return sum;
}

template <int WIDTH>
DEVICE float quarter_dot(const DeltaParams& params, u64 row, u64 head) {
  switch (params.out.element_type) {
    case TYPE_BF16:
      return quarter_dot<WIDTH, TYPE_BF16>(params, row, head);
    case TYPE_F16:
      return quarter_dot<WIDTH, TYPE_F16>(params, row, head);
    default:
      return quarter_dot<WIDTH, TYPE_F32>(params, row, head);
  }
}

// Writes and returns a row's delta. Whole warps call it, a quad for each row.
DEVICE float write_delta(const DeltaParams& params, u64 row, u64 head, bool real) {
  float delta = 0;
  if (real) {
    delta = params.extent.width == 8 ? quarter_dot<8>(params, row, head)
                                     : quarter_dot<1>(params, row, head);
  }
  delta = quad_sum(delta);
  if (real && params.d_lse.address) {
    delta -= load_global(address_of<float>(params.d_lse, row, head));
  }
  if (real && lane() % 4 == 0) store_global(address_of<float>(params.delta, row, head), delta);
  return delta;
}

DEVICE float warp_sum(float x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

}  // namespace

// A block for each TILE_ROWS pairs of a row and a head.
KERNEL(deltas, DeltaParams, SMALL_KERNEL_THREADS, 4) {
  const u64 index = u64(blockIdx.x) * TILE_ROWS + threadIdx.x / 4;
  const u64 row = index / params.extent.heads;
  write_delta(params, row, index % params.extent.heads, row < params.extent.rows);
}

// A block for each query tile of each pack.
KERNEL(tile_statistics, StatisticsParams, SMALL_KERNEL_THREADS, 4) {
  const DeltaParams& deltas = params.deltas;
  const u32 packs = deltas.extent.heads / params.packing.heads;
  const QueryTile tile = {int(blockIdx.x % packs), int(blockIdx.x / packs)};
  const int row = threadIdx.x / 4;
  const Query query = tile.query(params.packing, deltas.extent.rows, row);
  const auto read = [&](const Tensor& statistic, float otherwise) {
    return query.real ? load_global(address_of<float>(statistic, query.token, query.head))
                      : otherwise;
  };

  const float lse = to_base_2(read(params.lse, -INFINITY));
  const float delta = deltas.out.address ? write_delta(deltas, query.token, query.head, query.real)
                                         : read(deltas.delta, 0);
  const bool sees_keys = lse != -INFINITY;
  const bool extreme = __any_sync(ALL_LANES, sees_keys && is_extreme(lse));

  TileStatistics* statistics = params.statistics + tile.slot(params.packing);
  if (lane() % 4 == 0) {
    store_global(statistics->lse + place_of_row(row), sees_keys ? lse : INFINITY);
    store_global(statistics->delta + place_of_row(row), sees_keys ? delta : 0);
  }
  if (lane() == 0) store_global(statistics->extreme + row / 8, uint8_t(extreme));
}

// A block for each head, with a float of shared memory for each warp.
KERNEL(sink_gradient, SinkParams, SINK_GRADIENT_THREADS, 1) {
  static_assert(SINK_GRADIENT_THREADS == 32 * 32, "one warp adds up the sums of all");
  const u32 head = blockIdx.x;
  const float sink = load_global(params.sinks + head);
  float sum = 0;
#pragma unroll 4
  for (u64 row = threadIdx.x; row < params.rows; row += SINK_GRADIENT_THREADS) {
    const float lse = load_global(address_of<float>(params.lse, row, head));
    const float delta = load_global(address_of<float>(params.delta, row, head));
    if (lse != -INFINITY) sum -= ex2((sink - lse) * LOG2_E) * delta;
  }
  sum = warp_sum(sum);
  if (lane() == 0) store_shared(shared_base() + threadIdx.x / 32 * 4, sum);
  __syncthreads();
  sum = warp_sum(load_shared<float>(shared_base() + lane() * 4));
  if (threadIdx.x == 0) store_global(params.d_sinks + head, sum);
}
