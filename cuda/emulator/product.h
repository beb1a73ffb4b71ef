// The arithmetic and register layouts that mma and wgmma share. A warp computes 16 rows.
#pragma once

#include "emulator/machine.h"

namespace emulator {

// Widens `count` 16-bit elements, a multiple of 16.
void widen(float* to, const void* from, int count, bool bfloat16);

void widen(Column (&to)[16], const PackedA& from, bool bfloat16);

// d = a b, plus d if `accumulate`. b is 16 × `columns`, with the `major` axis contiguous.
void multiply(Column* d, const Column (&a)[16], const float* b, int columns, Major major,
              bool accumulate);

// The registers in which a lane holds its part of eight columns.
using Quad = float __attribute__((vector_size(16), aligned(4)));

// Reorders eight columns in place so that each lane's registers lie together, and back.
void deal_to_lanes(Column* eight);
void collect_from_lanes(Column* eight);

inline Quad& dealt_registers(Column* eight, int lane) {
  return reinterpret_cast<Quad*>(eight)[lane % 4 * 8 + lane / 4];
}

}  // namespace emulator
