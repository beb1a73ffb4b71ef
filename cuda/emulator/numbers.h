// The GPU's number formats and approximations. Free of branches, so that loops vectorise.
#pragma once

#include <string.h>

#include "ptx/types.cuh"

namespace emulator {

template <class To, class From>
inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "a cast of bits needs types of one size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float from_bfloat16(u32 bits) { return bit_cast<float>(bits << 16); }

inline float from_float16(u32 bits) {
  const int magnitude = bits & 0x7FFF;
  const u32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224 << 23 : 112 << 23);
  const u32 subnormal = bit_cast<u32>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Drops the low `count` bits, rounding to nearest and ties to even.
inline u32 round_off(u32 bits, int count) {
  return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline u32 to_bfloat16(float x) { return x != x ? 0x7FFF : round_off(bit_cast<u32>(x), 16); }

inline u32 to_float16(float x) {
  const float magnitude = fabsf(x);
  const u32 normal = round_off(bit_cast<u32>(magnitude) - (112 << 23), 13);
  // The last bit of 0.5 is worth as much as that of a subnormal, so the sum does the rounding.
  const u32 subnormal = bit_cast<u32>(magnitude + 0.5f) - bit_cast<u32>(0.5f);
  const u32 bits = magnitude < 0x1p-14f ? subnormal : magnitude < 65536 ? normal : 0x7C00;
  return x != x ? 0x7FFF : bits | (bit_cast<u32>(x) >> 16 & 0x8000);
}

inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

// 2^x to about 2^-22, like the hardware's, and several times faster than exp2f.
inline float power_of_two(float x) {
  const float rounder = 0x1.8p23f;  // A sum with this holds the nearest integer in its low bits.
  const float shifted = x + rounder;
  const float y = (x - (shifted - rounder)) * 0.693147181f;
  const float tail = 1 / 6.f + y * (1 / 24.f + y * (1 / 120.f + y * (1 / 720.f)));
  const float series = 1 + y * (1 + y * (0.5f + y * tail));
  const float scaled = bit_cast<float>(bit_cast<u32>(series) + (bit_cast<u32>(shifted) << 23));
  return x < -126 ? 0 : x < 128 ? scaled : x + INFINITY;
}

// Only as precise as the PTX manual promises.
inline float rough_tanh(float x) {
  return x != x ? x : bit_cast<float>(round_off(bit_cast<u32>(tanhf(x)), 13) << 13);
}

}  // namespace emulator
