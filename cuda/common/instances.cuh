// Entry points for the rows of a family's table.
//
// A kernel's file defines `template <class Element, int QK_DIM, int V_DIM, Variant, const
// Instance&> struct Kernel`, makes its own kind of row expand to INSTANCE, and includes its
// family's `instances.inc` last.
#pragma once

#include "common/scores.cuh"

#define VARIANT_plain Variant::Plain
#define VARIANT_narrow Variant::Plain
#define VARIANT_general Variant::General

#define ENTRY_POINT(name, Params, row, ...) \
  KERNEL(name, Params, 32 * row.warps, 1) { Kernel<__VA_ARGS__, row>::run(params); }

// The names are those that src/device/cuda/family.rs looks for.
#define INSTANCE(name, Params, qk_dim, v_dim, variant, ...)                                       \
  constexpr Instance ROW_##qk_dim##_##variant = {__VA_ARGS__};                                    \
  ENTRY_POINT(name##_bf16_##qk_dim##_##variant, Params, ROW_##qk_dim##_##variant, BFloat16,       \
              qk_dim, v_dim, VARIANT_##variant)                                                   \
  ENTRY_POINT(name##_f16_##qk_dim##_##variant, Params, ROW_##qk_dim##_##variant, Float16, qk_dim, \
              v_dim, VARIANT_##variant)

#define FORWARD(...)
#define BACKWARD_QUERIES(...)
#define BACKWARD_FUSED(...)
#define BACKWARD_ROOMY(...)
