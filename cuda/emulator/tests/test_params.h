// The parameter of every test kernel. Mirrored in src/device/cuda/emulated/tests/mod.rs.
#pragma once

#include "ptx/ptx.cuh"

struct TestParams {
  alignas(64) u64 map[16];
  u32* data;
  int arguments[14];
};
