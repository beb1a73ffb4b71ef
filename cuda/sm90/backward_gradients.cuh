// The gradient groups of the backward kernel: dV += P^T dO and dK += dS^T Q, over an item's steps.
#pragma once

#include "common/finish_keys.cuh"
#include "common/scores.cuh"
#include "sm90/backward_memory.cuh"

template <class Element, Variant VARIANT, class Memory>
struct GradientGroup {
  // Two groups share out the keys or, if there are only 64, the columns. A lone group has 64
  // columns and 128 keys. It holds the transposes, whose wider products read less shared memory.
  static constexpr bool TRANSPOSED = Memory::GRADIENT_GROUPS == 1;
  static constexpr bool SHARES_COLUMNS = Memory::HALVES == 1;
  static constexpr int K_COLUMNS = Memory::QK_DIM / (SHARES_COLUMNS ? 2 : 1),
                       V_COLUMNS = Memory::V_DIM / (SHARES_COLUMNS ? 2 : 1);
  static constexpr int OWN_KEYS = TRANSPOSED ? 128 : 64;
  static_assert(K_COLUMNS % 64 == 0 && V_COLUMNS % 64 == 0, "groups share out whole panels");
  static_assert(!TRANSPOSED || (Memory::PANELS == 1 && Memory::HALVES == 2),
                "a lone group needs head dim 64 and 128 keys");

  const AttentionParams& params;
  int group;
  u32 count;
  float d_k[OWN_KEYS * K_COLUMNS / 128] = {}, d_v[OWN_KEYS * V_COLUMNS / 128] = {};

  static DEVICE void run(const AttentionParams& params, int group) {
    u32 flags = uniform(flags_at(0));
    for (u32 count = 0; !(flags & Step::IS_END); ++count) {
      GradientGroup own = {params, group, count};
      for (;; ++own.count) {
        const bool is_last = flags & Step::IS_LAST;
        const u32 met = flags & (TRANSPOSED ? 3 : SHARES_COLUMNS ? 1 : 1 << group);
        if (TRANSPOSED ? met > 1 : met > 0) {
          flags = own.template add<OWN_KEYS>(is_last);
        } else {
          flags = own.template add<OWN_KEYS - 64>(is_last);
        }
        if (is_last) break;
        Memory::Steps::at(own.count).release();
        __syncwarp();  // Or ptxas takes these loops for divergent, and uses no uniform registers.
      }
      count = own.count;
      own.finish();
      __syncwarp();
    }
  }

  static DEVICE u32 flags_at(u32 count) {
    Memory::Steps::at(count).await_full();
    return Memory::step_at(count).flags;
  }

  // Adds a step to the group's first KEYS keys, which may be none, and returns the next one's
  // flags. The score group has waited for Q and dO by the time that it posts anything, and is done
  // with Q once it has posted dS.
  template <int KEYS>
  DEVICE u32 add(bool is_last) {
    const auto weights = Memory::Weights::at(count);
    const auto start = [&](auto& sums, auto of_weights, auto rows, int columns) {
      if constexpr (KEYS == 0) {
      } else if constexpr (TRANSPOSED) {
        auto& met = reinterpret_cast<float (&)[KEYS / 2]>(sums);
        start_transposed_sum<Element>(met, rows, of_weights);
      } else {
        start_transposed_sum<Element>(sums, of_weights.panel(SHARES_COLUMNS ? 0 : group),
                                      rows.from_panel(SHARES_COLUMNS ? group * columns / 64 : 0));
      }
    };
    const auto start_d_v = [&] {
      start(d_v, Memory::p_at(count), Memory::d_out_at(count), V_COLUMNS);
    };
    const auto start_d_k = [&] {
      start(d_k, Memory::d_s_at(count), Memory::q_at(count), K_COLUMNS);
    };
    const auto q = Memory::Queries::at(count);
    const auto d_out = Memory::DOuts::at(count);

    // A score group that computes dQ in panels calls for dV at the first, and for dK at the last.
    mbar_wait(Memory::BY_PANELS ? weights.full() : weights.staged(), weights.phase);
    Memory::DELAYS_D_V ? start_d_k() : start_d_v();
    const u32 next_flags = flags_at(count + 1);
    if (Memory::DELAYS_D_V) {
      await_products<0>();
      q.release();
      if (!is_last) weights.await_full();
      start_d_v();
      await_products<0>(d_k, d_v);
      d_out.release();
    } else {
      if (Memory::BY_PANELS) await_products<0>(), d_out.release(), weights.await_staged();
      start_d_k();
      await_products<0>(d_k, d_v);
      q.release();
      if (!Memory::BY_PANELS) d_out.release();
    }
    if (!TRANSPOSED || !is_last) weights.release();
    return uniform(next_flags);
  }

  // Adds the item's other pieces, and writes the group's share.
  DEVICE void finish() {
    const Step step = Memory::step_at(count);
    Memory::Steps::at(count).release();
    const int first_key = step.first_key + (TRANSPOSED || SHARES_COLUMNS ? 0 : 64 * group);
    if (uniform(step.flags) & Step::IS_PIECE) {
      const Pieces<Memory::KEYS*(Memory::QK_DIM + Memory::V_DIM)> pieces(
          params, step.claim, 4 * group + threadIdx.x / 32 % 4);
      const bool is_last = uniform(int(pieces.is_last()));
      if (TRANSPOSED && !is_last) Memory::Weights::at(count).release();
      pieces.await_previous();
      const int offset = group * OWN_KEYS * (K_COLUMNS + V_COLUMNS);
      if (TRANSPOSED || first_key < step.end_key) {
        pieces.add(d_k, offset), pieces.add(d_v, offset + OWN_KEYS * K_COLUMNS);
      }
      pieces.hand_on();
      if (!is_last) return;
    }
    const float scale = params.scoring.scale,
                gain = ScoreTile<VARIANT, Rows::Queries>::gain(params);
    if constexpr (TRANSPOSED) {
      uniform(step.end_key - step.first_key) > 64 ? write_transposed<128>(step, scale, gain)
                                                  : write_transposed<64>(step, scale, gain);
    } else if (first_key < step.end_key) {
      const auto write = [&](auto& values, const Tensor& to, int columns, float factor) {
        store_keys<Element>(to, first_key + row_of(0), step.end_key, step.claim.head,
                            SHARES_COLUMNS ? group * columns : 0, factor, values);
      };
      write(d_k, params.d_k, K_COLUMNS, scale);
      write(d_v, params.d_v, V_COLUMNS, gain);
    }
  }

  // Writes the first KEYS keys, which it transposes in the last step's slot of weights.
  template <int KEYS>
  DEVICE void write_transposed(const Step& step, float scale, float gain) {
    using Rows = Tile<KEYS, 64>;
    using Values = float[KEYS / 2];
    Values &of_keys = reinterpret_cast<Values&>(d_k), &of_values = reinterpret_cast<Values&>(d_v);
    scale_rows(of_keys, scale, scale), scale_rows(of_values, gain, gain);
    const auto for_each = [&](auto body) {
      body(0, of_keys, params.d_k, Rows{Memory::d_s_at(count).address});
      body(1, of_values, params.d_v, Rows{Memory::p_at(count).address});
    };
    if (params.d_k.element_type == TYPE_F32) {
      Memory::Weights::at(count).release();
      return for_each([&](int, const Values& values, const Tensor& to, Rows) {
        const int key = step.first_key + column_of(0);
        char* row = address_of<char>(to, u32(key), u32(step.claim.head)) + 4 * row_of(0);
        const int keys[2] = {row_of(0) < int(to.dim) ? step.end_key - key : 0,
                             row_of(1) < int(to.dim) ? step.end_key - key : 0};
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) {
          float* own = reinterpret_cast<float*>(row + i % 2 * to.row_bytes) + 8 * half_of(i);
          if (i / 4 * 8 + i % 2 < keys[half_of(i)]) store_global(own, values[i]);
          if (i % 4 == 3) row += 8 * to.row_bytes;
        }
      });
    }
    const int first_row = threadIdx.x % 128 / 8, chunk = lane() % 8;
    uint4 chunks[2][KEYS / 16];
    sync_group(Memory::SCORE_GROUPS);  // All its products have read the slot.
    for_each([](int, const Values& values, const Tensor&, Rows rows) {
      rows.template write_transposed<Element>(values);
    });
    sync_group(Memory::SCORE_GROUPS);
    for_each([&](int index, const Values&, const Tensor&, Rows rows) {
#pragma unroll
      for (int i = 0; i < KEYS / 16; ++i) {
        chunks[index][i] = load_shared<uint4>(rows.from_row(16 * i).chunk_at(first_row, chunk));
      }
    });
    fence_async_proxy();  // Products will read the slot again.
    Memory::Weights::at(count).release();
    for_each([&](int index, const Values&, const Tensor& to, Rows) {
      const int key = step.first_key + first_row;
      char* row = address_of<char>(to, u32(key), u32(step.claim.head)) + 16 * chunk;
      const int rows = 8 * chunk < int(to.dim) ? step.end_key - key : 0;
#pragma unroll
      for (int i = 0; i < KEYS / 16; ++i, row += 16 * to.row_bytes) {
        if (16 * i < rows) store_global(reinterpret_cast<uint4*>(row), chunks[index][i]);
      }
    });
  }
};
