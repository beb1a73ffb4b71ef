// The arithmetic and register layouts that mma and wgmma share. A warp computes 16 rows.
#pragma once

#include "emulator/machine.h"

namespace emulator {

// Widens `count` 16-bit elements, a multiple of 16.
void widen(float* to, const void* from, int count, bool bfloat16);

void widen(Column (&to)[16], const PackedA& from, bool bfloat16);

// d += a b, for b of 16 × `columns`, stored with the `major` axis contiguous.
void multiply(Column* d, const Column (&a)[16], const float* b, int columns, Major major);

inline void deposit(PackedA& a, int lane, const u32* registers) {
  for (int i = 0; i < 4; ++i) a.pairs[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = registers[i];
}

// Calls `visit(register, cell)` for each of a lane's accumulator registers.
template <class Visit>
void for_each_cell(float* registers, Column* d, int columns, int lane, Visit visit) {
  float* cells = reinterpret_cast<float*>(d + lane % 4 * 2) + lane / 4;
  for (int column = 0; column < columns; column += 8, registers += 4, cells += 8 * 16) {
    visit(registers[0], cells[0]);
    visit(registers[1], cells[16]);
    visit(registers[2], cells[8]);
    visit(registers[3], cells[24]);
  }
}

}  // namespace emulator
