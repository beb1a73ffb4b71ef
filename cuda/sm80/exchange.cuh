// P or dS of one step in shared memory, through which warps trade the keys that they computed for
// the queries or columns that they multiply.
#pragma once

#include "common/fragment.cuh"

// Rows are keys. It is made of squares of 16 × 16, each four matrices in the order of a left
// operand. A matrix is contiguous, so no access has a bank conflict.
template <int KEYS, int COLUMNS>
struct Exchange {
  static constexpr u32 BYTES = 2 * KEYS * COLUMNS;

  u32 address;

  template <class Element, int N>
  DEVICE void write(int key, int column, const float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      store_shared(square(key, column) + i * 128 + lane() * 4,
                   pack<Element>(values[2 * i], values[2 * i + 1]));
    }
  }

  // Both read one square as a left operand, whose rows are its keys or its columns.
  DEVICE void read_by_keys(u32* to, int key, int column) const {
    ldmatrix(to, square(key, column) + lane() * 16);
  }
  DEVICE void read_by_columns(u32* to, int key, int column) const {
    const int matrix = lane() / 16 + lane() / 8 % 2 * 2;
    ldmatrix_trans(to, square(key, column) + matrix * 128 + lane() % 8 * 16);
  }

 private:
  DEVICE u32 square(int key, int column) const { return address + 2 * COLUMNS * key + 32 * column; }
};
