// The dropout mask. It mirrors src/dropout.rs.
#pragma once

#include "params.h"
#include "ptx/ptx.cuh"

DEVICE u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

DEVICE u32 query_code(const Scoring& scoring, u32 head, u32 query) {
  return mix(mix(mix(query) ^ scoring.dropout_salt) + scoring.first_head + head);
}

DEVICE u32 key_code(const Scoring& scoring, u32 key) {
  constexpr u32 GOLDEN_RATIO = 0x9E3779B9;
  return mix(mix(key + GOLDEN_RATIO) ^ scoring.dropout_salt);
}

DEVICE bool keeps(const Scoring& scoring, u32 query_code, u32 key_code) {
  return mix(query_code ^ key_code) >= scoring.dropout_threshold;
}
