// ldmatrix, stmatrix and mma. Lanes leave their operands in the warp's mailbox, and the last to
// come does the work for all.

#include <cstring>

#include "emulator/product.h"

namespace emulator {

void load_matrices(u32* to, const u32* from, int count, bool transposed, Place place) {
  const int lane = this_thread().lane;
  Mailbox& mailbox = *this_warp().mailbox;
  for (int i = 0; i < count; ++i) mailbox.addresses[i][lane] = from[i];
  if (converge_all("ldmatrix", place)) {
    for (int i = 0; i < count; ++i) {
      for (int row = 0; row < LANES; ++row) {
        const void* source = shared_to_read(mailbox.addresses[i][row], 16, 16, place);
        memcpy(mailbox.loaded[4 * i + row / 8][row % 8], source, 16);
      }
    }
  }
  const int across = lane / 4, along = lane % 4 * 2;
  for (int i = 0; i < 4 * count; ++i) {
    const auto& matrix = mailbox.loaded[i];
    to[i] = transposed ? matrix[along][across] | u32(matrix[along + 1][across]) << 16
                       : matrix[across][along] | u32(matrix[across][along + 1]) << 16;
  }
}

void store_matrices(u32 to, const u32* from, bool transposed, Place place) {
  const int lane = this_thread().lane, across = lane / 4, along = lane % 4 * 2;
  Mailbox& mailbox = *this_warp().mailbox;
  mailbox.addresses[0][lane] = to;
  for (int i = 0; i < 4; ++i) {
    auto& matrix = mailbox.stored[i];
    (transposed ? matrix[along][across] : matrix[across][along]) = from[i];
    (transposed ? matrix[along + 1][across] : matrix[across][along + 1]) = from[i] >> 16;
  }
  if (!converge_all("stmatrix", place)) return;
  for (int row = 0; row < LANES; ++row) {
    void* destination = shared_to_write(mailbox.addresses[0][row], 16, 16, place);
    memcpy(destination, mailbox.stored[row / 8][row % 8], 16);
  }
}

void multiply_in_warp(float* d, const u32* a, const u32* b, int columns, bool bfloat16,
                      Place place) {
  const int lane = this_thread().lane;
  Mailbox& mailbox = *this_warp().mailbox;
  deposit(mailbox.a, lane, a);
  for (int i = 0; i < columns / 4; ++i)
    mailbox.b[i / 2 * 8 + lane / 4][i % 2 * 4 + lane % 4] = b[i];
  if (converge_all("mma", place)) {
    Operands& wide = *this_launch().operands;
    widen(wide.a, mailbox.a, bfloat16);
    widen(wide.b, mailbox.b, 16 * columns, bfloat16);
    memset(mailbox.d, 0, columns * sizeof(Column));
    multiply(mailbox.d, wide.a, wide.b, columns, Major::K);
  }
  for_each_cell(d, mailbox.d, columns, lane, [](float& sum, float cell) { sum += cell; });
}

}  // namespace emulator
