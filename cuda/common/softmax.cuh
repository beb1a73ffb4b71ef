// Online softmax, and the probabilities that the backward pass recomputes from LSE.
//
// An exponent is normally one fused `score * factor - offset`. The product in it is exact and the
// offset is rounded, so at the maximum it leaves a residue of about one unit in the offset's last
// place, which overflows once scores are huge. Rows with an extreme offset therefore round their
// scores first, in the steps that made the offset: by the scale, and then to base 2.
#pragma once

#include "common/fragment.cuh"

constexpr float LOG2_E = 1.44269504089f;
constexpr float LN_2 = 0.69314718056f;

DEVICE float to_base_2(float natural) { return __fmul_rn(natural, LOG2_E); }

DEVICE bool is_extreme(float offset) { return fabsf(offset) > 1024; }

// Subtracting this instead of -inf keeps a row that sees nothing at 0 and not NaN.
DEVICE float zero_if_empty(float maximum) { return maximum == -INFINITY ? 0 : maximum; }

// How two partial results of a row combine.
struct Blend {
  float lse, first, second;
};

// The first is an unnormalised sum of weight `mass * exp(offset)`. The second is normalised.
DEVICE Blend blend(float offset, float mass, float second_lse) {
  const float top = zero_if_empty(fmaxf(offset, second_lse));
  const float first = ex2((offset - top) * LOG2_E), second = ex2((second_lse - top) * LOG2_E);
  const float total = fmaf(mass, first, second);
  const float inverse = total == 0 ? 0 : rcp(total);
  return {fmaf(lg2(total), LN_2, top), first * inverse, second * inverse};
}

// A row's offset may lag behind its maximum, so that most steps need not rescale the
// output, but only while the weights above 1 stay a small part of the row's mass. A weight that
// dominates is thus exactly 1. Any other value would be rounded before the product with V, and that
// error would enter delta.
struct Softmax {
  float offset[2] = {-INFINITY, -INFINITY};  // Scaled, in natural units.
  float mass[2] = {0, 0};                    // This thread's share.
  float shrink[2];                           // What the last step did to earlier weights.
  float factor[2], subtrahend[2];            // A weight is 2^(score × factor - subtrahend).

  // Prepares to weigh these scores, which have yet to be multiplied by `scale`.
  template <int N>
  DEVICE void look_at(float (&scores)[N], float scale, float most_lag) {
    move_offset(scores, scale, most_lag);
    round_if_extreme(scores, scale);
  }

  // The first part of that, which has no branch.
  template <int N>
  DEVICE void move_offset(const float (&scores)[N], float scale, float most_lag) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Four short chains, since each comparison waits for the one before it.
      float tops[4];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float score = scores[i / 2 * 4 + 2 * half + i % 2];
        tops[i % 4] = i < 4 ? score : fmaxf(tops[i % 4], score);
      }
      const float before = offset[half];
      const float top = __fmul_rn(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])), scale);
      // A weight may grow to half of this thread's share of the mass before the offset moves.
      const float lag = fminf(fmaxf(lg2(mass[half]) - 1, 0), most_lag) * LN_2;
      offset[half] = quad_max(top - before > lag ? top : before);
      subtrahend[half] = to_base_2(zero_if_empty(offset[half]));
      shrink[half] = ex2(to_base_2(before) - subtrahend[half]);
      // Never fused into the next addition, or a row's bits could depend on the tile that it is in.
      mass[half] = __fmul_rn(mass[half], shrink[half]);
      factor[half] = scale * LOG2_E;
    }
  }

  template <int N>
  DEVICE void round_if_extreme(float (&scores)[N], float scale) {
    // The vote only spares the work. Each row decides alone, as spare rows hold stale data.
    if (__any_sync(ALL_LANES, is_extreme(subtrahend[0]) || is_extreme(subtrahend[1]))) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (is_extreme(subtrahend[half_of(i)])) {
          scores[i] = to_base_2(__fmul_rn(scores[i], scale));
          factor[half_of(i)] = 1;
        }
      }
    }
  }

  // Turns the same scores into weights.
  template <int N>
  DEVICE void weigh(float (&scores)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = ex2(fmaf(scores[i], factor[half_of(i)], -subtrahend[half_of(i)]));
      mass[half_of(i)] += scores[i];
    }
  }

  // Brings what was summed before the last step to that step's offset.
  template <int N>
  DEVICE void rescale(float (&out)[N]) const {
    if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
      scale_rows(out, shrink[0], shrink[1]);
    }
  }

  // `other_lse` is that of earlier blocks of keys, a sink, or -inf.
  DEVICE Blend finish(int half, float other_lse) const {
    return blend(offset[half], quad_sum(mass[half]), other_lse);
  }
};

// What the backward pass uses of a row's LSE and delta. A row that sees nothing gets an LSE of
// infinity, which gives it no weight.
DEVICE float2 backward_statistics(float lse, float delta) {
  return lse == -INFINITY ? float2{INFINITY, 0} : float2{to_base_2(lse), delta};
}

DEVICE bool is_extreme(float2 statistics) {
  return is_extreme(statistics.x) && statistics.x != INFINITY;
}

// Returns the `factor` that `probability` needs for these scores. `statistics(i)` gives register
// i's LSE and delta.
template <int N, class Statistics>
DEVICE float prepare_exponents(float (&scores)[N], float scale, bool extreme,
                               Statistics statistics) {
  if (!extreme) return scale * LOG2_E;
  // The bound holds even if this pass's product rounded otherwise than the forward pass's.
#pragma unroll
  for (int i = 0; i < N; ++i) {
    scores[i] = fminf(to_base_2(__fmul_rn(scores[i], scale)), statistics(i).x);
  }
  return 1;
}

DEVICE float probability(float score, float factor, float2 statistics) {
  return ex2(fmaf(score, factor, -statistics.x));
}

template <int N, class Statistics>
DEVICE void to_probabilities(float (&scores)[N], float factor, Statistics statistics) {
#pragma unroll
  for (int i = 0; i < N; ++i) scores[i] = probability(scores[i], factor, statistics(i));
}

// Turns the gradients of `probabilities` into those of their scores.
template <int N, class Statistics>
DEVICE void differentiate_softmax(const float (&probabilities)[N], float (&gradients)[N],
                                  Statistics statistics) {
#pragma unroll
  for (int i = 0; i < N; ++i) gradients[i] = probabilities[i] * (gradients[i] - statistics(i).y);
}
