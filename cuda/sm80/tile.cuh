// A tile of 16-bit rows in shared memory: how it is filled, addressed and written out.
#pragma once

#include "common/store.cuh"

DEVICE Row query_row(const AttentionParams& params, const Tensor& tensor, QueryTile tile, int row) {
  const Query query = tile.query(params.packing, row);
  return {address_of<char>(tensor, u32(query.token), u32(query.head)), query.real};
}

// Panels of 64 columns follow each other, so a narrower tile can take the place of a wider one row
// for row. Within a panel the 16-byte chunks of eight rows are permuted to lie in different banks.
template <int ROWS, int DIM>
struct Tile {
  static_assert(ROWS % 16 == 0 && DIM % 64 == 0, "a tile is whole fragments by whole panels");
  static constexpr u32 BYTES = 2 * ROWS * DIM;

  u32 address;  // A multiple of 128.

  // The rows from a multiple of 8 on.
  DEVICE Tile from_row(int row) const { return {address + row * 128}; }

  // WIDTH columns from a multiple of 64 on.
  template <int WIDTH>
  DEVICE Tile<ROWS, WIDTH> columns(u32 first) const {
    return {address + first * (2 * ROWS)};
  }

  // Chunk `chunk + offset` of a row, for `chunk < 8` and an offset that shares no bit with it. With
  // a constant offset, all of a thread's addresses are a few registers plus constants.
  DEVICE u32 at(int row, int chunk, int offset) const {
    return ((address + row * 128 + (chunk ^ row % 8) * 16) ^ offset % 8 * 16) +
           offset / 8 * (ROWS * 128);
  }

  // THREADS threads start to copy the rows that `row_at(index)` gives, with zeros past `dim`.
  template <int THREADS, class RowAt>
  DEVICE void load(u32 dim, RowAt row_at) const {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    static_assert(ROWS % ROWS_AT_ONCE == 0 || ROWS < ROWS_AT_ONCE,
                  "the threads must cover the rows evenly");
    const int row = threadIdx.x % THREADS / 8, chunk = threadIdx.x % 8;
    if (ROWS < ROWS_AT_ONCE && row >= ROWS) return;
#pragma unroll
    for (int later = 0; later < ROWS; later += ROWS_AT_ONCE) {
      const Row from = row_at(row + later);
      const uint4* own = reinterpret_cast<const uint4*>(from.address) + chunk;
#pragma unroll
      for (int offset = 0; offset < DIM / 8; offset += 8) {
        cp_async<16>(at(row, chunk, offset) + later * 128, own + offset,
                     from.real && 8 * u32(chunk + offset) < dim);
      }
    }
  }

  // The same for the keys or values of one head from `first` on, with zeros from `end` on.
  template <int THREADS>
  DEVICE void load_keys(const Tensor& tensor, u32 head, int first, int end) const {
    // Stepping from one of the thread's rows to the next takes fewer registers than indexing.
    const int own = threadIdx.x % THREADS / 8;
    char* next = address_of<char>(tensor, u32(first + own), head);
    load<THREADS>(tensor.dim, [&](int row) {
      const Row found = {next, row - own < end - (first + own)};
      next += THREADS / 8 * tensor.row_bytes;
      return found;
    });
  }

  // A warp rounds its accumulator into the 16 rows from `first`, from a multiple of its width on.
  template <class Element, int N>
  DEVICE void write(int first, int column, const float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const u32 chunk = at(first + lane() / 4, column / 8, i / 4) + half_of(i) * (8 * 128);
      store_shared(chunk + lane() % 4 * 4, pack<Element>(values[i], values[i + 1]));
    }
  }

  // The same for whole rows, which no other warp may be using. From there they go to global
  // memory in whole lines.
  template <class Element, class RowAt>
  DEVICE void store(int first, const float (&values)[DIM / 2], u32 dim, RowAt row_at) const {
    __syncwarp();
    write<Element>(first, 0, values);
    __syncwarp();
#pragma unroll
    for (int later = 0; later < 16; later += 4) {
      const int row = first + later + lane() / 8, chunk = lane() % 8;
      const Row to = row_at(row);
#pragma unroll
      for (int offset = 0; offset < DIM / 8; offset += 8) {
        if (to.real && 8 * u32(chunk + offset) < dim) {
          store_global(reinterpret_cast<uint4*>(to.address) + chunk + offset,
                       load_shared<uint4>(at(row, chunk, offset)));
        }
      }
    }
  }

  // Where this lane points ldmatrix for 16 rows and 16 columns. The four matrices go down and then
  // across, or the reverse. The first argument may vary, and the others should be constants.
  DEVICE u32 downwards(int first, int row, int column) const {
    return at(first + lane() % 16, lane() / 16, column / 8) + row * 128;
  }
  // `column` counts from the strip's first, and shares no bit with it.
  DEVICE u32 downwards_in_strip(int strip, int row, int column) const {
    const u32 earlier_panels = strip / 4 * (ROWS * 128);
    return at(lane() % 16, strip % 4 * 2 + lane() / 16, column / 8) + earlier_panels + row * 128;
  }
  DEVICE u32 across(int row, int column) const {
    return at(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2, column / 8) + row * 128;
  }
};
