// A warp's 8 × 8 matrices of 16-bit elements, four at a time.
//
// Lane l gives the address of row l % 8 of matrix l / 8. Register i of lane l holds columns
// 2 (l % 4) and the next, of row l / 4 of matrix i, or of its transpose.
#pragma once

#include "ptx/types.cuh"

DEVICE void ldmatrix(u32* to, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

DEVICE void ldmatrix_trans(u32* to, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

// COUNT of either in a row. The emulator gathers a warp's lanes once for all of them.
template <bool TRANSPOSED, int COUNT>
DEVICE void ldmatrices(u32* to, const u32 (&from)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    TRANSPOSED ? ldmatrix_trans(to + 4 * i, from[i]) : ldmatrix(to + 4 * i, from[i]);
  }
}

// The stores need sm_90.
DEVICE void stmatrix(u32 to, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

DEVICE void stmatrix_trans(u32 to, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

#define MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d += a b, for a of 16 × 16 and b of 16 × COLUMNS, eight columns to an instruction.
template <class Element, int COLUMNS>
DEVICE void mma(float* d, const u32* a, const u32* b) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8, d += 4, b += 2) {
    if constexpr (IS_BFLOAT16<Element>) {
      MMA("bf16");
    } else {
      MMA("f16");
    }
  }
}

#undef MMA
