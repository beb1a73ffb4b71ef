// What nvcc gives every kernel without an include. Warp functions take the whole warp only.
#pragma once

#include "emulator/numbers.h"
#include "emulator/operations.h"

#define HERE emulator::Place place = emulator::Place::here()

#define threadIdx (emulator::running->thread)
#define blockIdx (emulator::running->block)
#define blockDim (emulator::running->block_size)
#define gridDim (emulator::running->grid_size)

namespace emulator {

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};

// The C library's are calls, which would stop loops from vectorising.
inline float larger(float a, float b) { return a > b || b != b ? a : b; }
inline float smaller(float a, float b) { return a < b || b != b ? a : b; }

}  // namespace emulator

using int2 = emulator::Two<int>;
using uint2 = emulator::Two<unsigned>;
using float2 = emulator::Two<float>;
using int4 = emulator::Four<int>;
using uint4 = emulator::Four<unsigned>;
using float4 = emulator::Four<float>;

#define fmaxf emulator::larger
#define fminf emulator::smaller

template <class A, class B, class T = std::common_type_t<A, B>>
constexpr T min(A a, B b) {
  static_assert(std::is_integral_v<T>, "floats have fminf and fmaxf, which ignore NaN");
  return T(a) < T(b) ? a : b;
}

template <class A, class B, class T = std::common_type_t<A, B>>
constexpr T max(A a, B b) {
  static_assert(std::is_integral_v<T>, "floats have fminf and fmaxf, which ignore NaN");
  return T(a) > T(b) ? a : b;
}

inline u32 __float_as_uint(float x) { return emulator::bit_cast<u32>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __uint_as_float(u32 x) { return emulator::bit_cast<float>(x); }
inline int __ffs(u32 x) { return __builtin_ffs(x); }

// A product that is never fused into a sum.
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;
  return product;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline void __syncwarp(HERE) { emulator::converge_warp(place); }
inline void __syncthreads(HERE) { emulator::arrive_at_named_barrier(0, 0, true, place); }

template <class T>
T __shfl_sync(u32, T value, int lane, HERE) {
  using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
  const u64* values = emulator::exchange(emulator::bit_cast<Bits>(value), place);
  return emulator::bit_cast<T>(Bits(values[lane & 31]));
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int flipped, HERE) {
  return __shfl_sync(mask, value, threadIdx.x ^ flipped, place);
}

inline u32 __ballot_sync(u32, bool vote, HERE) {
  const u64* votes = emulator::exchange(vote, place);
  u32 bits = 0;
  for (int lane = 0; lane < emulator::LANES; ++lane) bits |= u32(votes[lane]) << lane;
  return bits;
}

inline bool __any_sync(u32 mask, bool vote, HERE) { return __ballot_sync(mask, vote, place); }
inline bool __all_sync(u32 mask, bool vote, HERE) { return !__any_sync(mask, !vote, place); }

// On global memory.
template <class T>
T atomicAdd(T* to, std::common_type_t<T> value, HERE) {
  emulator::check_global(to, sizeof(T), alignof(T), place);
  const T before = *to;
  *to += value;
  emulator::note_signal();
  return before;
}
