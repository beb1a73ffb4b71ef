#include "emulator/product.h"

#include "emulator/numbers.h"

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
using Indices = int __attribute__((vector_size(64)));
#define SHUFFLE(first, second, ...) __builtin_shuffle(first, second, Indices{__VA_ARGS__})
#endif

namespace emulator {
namespace {

#ifdef __AVX512F__
constexpr int VECTOR_BYTES = 64, COLUMNS_AT_ONCE = 8;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, COLUMNS_AT_ONCE = 4;
#else
constexpr int VECTOR_BYTES = 16, COLUMNS_AT_ONCE = 2;
#endif

using Vector = float __attribute__((vector_size(VECTOR_BYTES)));
constexpr int VECTORS_IN_COLUMN = sizeof(Column) / sizeof(Vector);

// Eight vectors of sums stay in registers, which hides the latency of the additions.
template <Major MAJOR>
void multiply_vectors(Vector* d, const Vector* a, const float* b, int columns, bool accumulate) {
  constexpr int SUMS = COLUMNS_AT_ONCE * VECTORS_IN_COLUMN;
  for (int first = 0; first < columns; first += COLUMNS_AT_ONCE, d += SUMS) {
    Vector sums[SUMS];
#pragma GCC unroll 8
    for (int i = 0; i < SUMS; ++i) sums[i] = accumulate ? d[i] : Vector{};
#pragma GCC unroll 2
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < SUMS; ++i) {
        const ptrdiff_t column = ptrdiff_t(first) + i / VECTORS_IN_COLUMN;
        sums[i] += a[k * VECTORS_IN_COLUMN + i % VECTORS_IN_COLUMN] *
                   b[MAJOR == Major::K ? column * 16 + k : k * columns + column];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < SUMS; ++i) d[i] = sums[i];
  }
}

}  // namespace

void widen(float* __restrict to, const void* from, int count, bool bfloat16) {
  const u16* elements = static_cast<const u16*>(from);
  if (bfloat16) {
    for (int i = 0; i < count; ++i) to[i] = from_bfloat16(elements[i]);
  } else {
    for (int i = 0; i < count; ++i) to[i] = from_float16(elements[i]);
  }
}

void widen(Column (&to)[16], const PackedA& from, bool bfloat16) {
  u16 elements[16][16];
  for (int pair = 0; pair < 8; ++pair) {
    for (int row = 0; row < 16; ++row) {
      elements[2 * pair][row] = from.pairs[pair][row];
      elements[2 * pair + 1][row] = from.pairs[pair][row] >> 16;
    }
  }
  widen(reinterpret_cast<float*>(to), elements, 16 * 16, bfloat16);
}

void multiply(Column* d, const Column (&a)[16], const float* b, int columns, Major major,
              bool accumulate) {
  const auto run = major == Major::K ? multiply_vectors<Major::K> : multiply_vectors<Major::MN>;
  run(reinterpret_cast<Vector*>(d), reinterpret_cast<const Vector*>(a), b, columns, accumulate);
}

// A lane's registers are rows r and r + 8 of two neighbouring columns.
void deal_to_lanes(Column* eight) {
  for (Column* pair = eight; pair < eight + 8; pair += 2) {
    const Column left = pair[0], right = pair[1];
    pair[0] = SHUFFLE(left, right, 0, 16, 8, 24, 1, 17, 9, 25, 2, 18, 10, 26, 3, 19, 11, 27);
    pair[1] = SHUFFLE(left, right, 4, 20, 12, 28, 5, 21, 13, 29, 6, 22, 14, 30, 7, 23, 15, 31);
  }
}

void collect_from_lanes(Column* eight) {
  for (Column* pair = eight; pair < eight + 8; pair += 2) {
    const Column low = pair[0], high = pair[1];
    pair[0] = SHUFFLE(low, high, 0, 4, 8, 12, 16, 20, 24, 28, 2, 6, 10, 14, 18, 22, 26, 30);
    pair[1] = SHUFFLE(low, high, 1, 5, 9, 13, 17, 21, 25, 29, 3, 7, 11, 15, 19, 23, 27, 31);
  }
}

}  // namespace emulator
