// Conversions, and the special function unit's approximations.
#pragma once

#include "ptx/types.cuh"

DEVICE float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float lg2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The relative error is up to 2^-11.
DEVICE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds to nearest, ties to even.
template <class Element>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (IS_BFLOAT16<Element>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <class Element>
DEVICE float2 unpack(u32 pair) {
  float2 values;
  if constexpr (IS_BFLOAT16<Element>) {
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; "
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  }
  return values;
}
