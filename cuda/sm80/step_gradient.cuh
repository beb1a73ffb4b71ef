// A backward step's share of dQ, and its way into the tile's sums or the result.
#pragma once

#include "common/sums.cuh"
#include "common/tickets.cuh"
#include "sm80/exchange.cuh"
#include "sm80/products.cuh"
#include "sm80/query_steps.cuh"

// Where a step's dQ goes.
struct alignas(16) Destination {
  Sums sums;
  QueryTile tile;
  int row, after, ticket, last_key_block;
  int visit, ends_tile;
};

// Those of this step and the last, which are in shared memory to spare registers.
struct Destinations {
  static constexpr u32 BYTES = 2 * sizeof(Destination);

  u32 address;

  DEVICE Destination of(u32 count) const { return load_shared<Destination>(address_of(count)); }

  // One thread writes that of step number `count`, and waits for the tile's previous contributor.
  template <int DIM, int ROWS>
  DEVICE void open(const AttentionParams& params, QueryStep<ROWS> step, u32 count) const {
    constexpr int UNITS = TILE_ROWS / UNIT_ROWS;
    Destination next = count > 0 ? of(count - 1) : Destination{{}, {}, 0, 0, 0, 0, -1};
    QueryTile tile = step.tile(params.packing);
    if (next.visit == step.visit) {
      tile.unit = next.tile.unit - (tile.first < next.tile.first ? UNITS : 0);
    } else {
      const Visit visit = entry_of<Visit>(params.work.segments, step.visit);
      tile.unit = visit.sums.unit + u32(tile.first - step.start) / params.packing.tokens * UNITS;
      next = {{}, {}, 0, visit.after, visit.ticket, visit.sums.last_key_block, step.visit};
    }
    next.sums = query_sums<DIM>(params, tile);
    next.tile = tile, next.row = step.row, next.ends_tile = step.ends_tile(params.packing);
    store_shared(address_of(count), next);
    if (step.row == 0) await_ticket(params, tile, next.after, next.ticket);
  }

  // One thread lets the next contributor in, once the whole block has stored the step's sums.
  DEVICE void close(const AttentionParams& params, u32 count) const {
    const Destination done = of(count);
    if (done.ends_tile && done.ticket != 0) leave_ticket(params, done.tile, done.ticket);
  }

 private:
  DEVICE u32 address_of(u32 count) const { return address + count % 2 * sizeof(Destination); }
};

// dS^T K for ROWS rows. A warp takes FRAGMENTS fragments of 16, whose columns it shares with other
// warps.
template <class Element, int DIM, int KEYS, int ROWS, int WARPS>
struct StepGradient {
  static constexpr int FRAGMENTS = ROWS == TILE_ROWS ? 2 : 1,
                       SHARERS = WARPS * FRAGMENTS * 16 / ROWS;
  // The columns of one pass. dK and dV leave a thread the registers for 32 sums.
  static constexpr int WIDEST = 64 * SHARERS / FRAGMENTS;
  static constexpr int WIDTH = DIM <= WIDEST ? DIM : DIM % WIDEST == 0 ? WIDEST : 64;
  static constexpr int N = WIDTH / SHARERS / 2;
  static_assert(N % 8 == 0, "the sharers must get whole strips");

  static DEVICE void add(const AttentionParams& params, Exchange<KEYS, ROWS> d_s, Tile<KEYS, DIM> k,
                         Destinations destinations, u32 count) {
#pragma unroll 1
    for (u32 column = 0; column < DIM; column += WIDTH) {
      Destination to = destinations.of(count);
      float d_q[FRAGMENTS][N] = {};
      if (to.after != 0 || params.key_block > 0) {
        for_each_sum(to, column, [&](bool real, const float4* sum, int fragment, int i) {
          if (real) set_four(d_q[fragment], i, load_global(sum));
        });
      }

      const auto load_gradients = [&](u32* registers, int key) {
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
          d_s.read_by_columns(registers + 4 * fragment, key, first_row(fragment));
        }
      };
      add_rows<Element, KEYS, SHARERS>(d_q, load_gradients, k.template columns<WIDTH>(column),
                                       share());

      to = destinations.of(count);
      const bool keeps_sums = to.ticket != 0 || params.key_block < to.last_key_block;
      for_each_sum(to, column, [&](bool real, float4* sum, int fragment, int i) {
        if (keeps_sums && real) store_global(sum, four_from(d_q[fragment], i));
      });
      if (to.ticket != 0) continue;
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
        scale_rows(d_q[fragment], params.scoring.scale, params.scoring.scale);
        const auto row_at = [&](int half) {
          const int row = to.row + first_row(fragment) + lane() / 4 + 8 * half;
          return query_row(params, params.d_q, to.tile, row);
        };
        store_rounded<Element, SHARERS>(params.d_q, row_at, column + 16 * share(), d_q[fragment]);
      }
    }
  }

 private:
  static DEVICE int share() { return threadIdx.x / 32 % SHARERS; }
  static DEVICE int first_row(int fragment) {
    return (threadIdx.x / 32 / SHARERS * FRAGMENTS + fragment) * 16;
  }

  // Runs `body(whether its rows are real, address in the sums, fragment, register)` for each four
  // of the thread's registers.
  template <class Body>
  static DEVICE void for_each_sum(const Destination& to, u32 column, Body body) {
    const int first_unit = u32(to.row + first_row(0)) / UNIT_ROWS;
    const Sums own = to.sums.from(first_unit, column + 16 * share());
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const Sums eight = own.from(fragment, strip_offset<SHARERS>(i));
        body(first_unit + fragment < own.units, reinterpret_cast<float4*>(eight.address) + lane(),
             fragment, i);
      }
    }
  }
};
