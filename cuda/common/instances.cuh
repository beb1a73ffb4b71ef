// Entry points for a file's `template <class Element, int QK_DIM, int V_DIM, Variant> struct
// Kernel`, under the names that src/device/cuda/family.rs looks for.
#pragma once

#include "common/scores.cuh"

#define DEFINE_INSTANCE(name, Params, ...) \
  KERNEL(name, Params, (Kernel<__VA_ARGS__>::THREADS), 1) { Kernel<__VA_ARGS__>::run(params); }

#define DEFINE_VARIANT(name, Params, qk_dim, v_dim, variant, VARIANT)                         \
  DEFINE_INSTANCE(name##_bf16_##qk_dim##_##variant, Params, BFloat16, qk_dim, v_dim, VARIANT) \
  DEFINE_INSTANCE(name##_f16_##qk_dim##_##variant, Params, Float16, qk_dim, v_dim, VARIANT)

#define DEFINE_VARIANTS(name, Params, qk_dim, v_dim)                 \
  DEFINE_VARIANT(name, Params, qk_dim, v_dim, plain, Variant::Plain) \
  DEFINE_VARIANT(name, Params, qk_dim, v_dim, general, Variant::General)

#define DEFINE_ALL_INSTANCES(name, Params) \
  DEFINE_VARIANTS(name, Params, 64, 64)    \
  DEFINE_VARIANTS(name, Params, 128, 128)  \
  DEFINE_VARIANTS(name, Params, 192, 128)  \
  DEFINE_VARIANTS(name, Params, 256, 256)
