// From the product of queries and keys to probabilities, and back to its gradient.
//
// Softcap, ALiBi and dropout exist in the general variant alone, each behind a uniform branch.
#pragma once

#include "common/dropout.cuh"
#include "common/softmax.cuh"
#include "common/work.cuh"

enum class Variant { Plain, General };
enum class Rows { Queries, Keys };

// One value for each row, or for each column, of an accumulator of N registers.
template <bool OF_ROWS, int N, class T>
struct AlongAxis {
  // Lanes share out the columns.
  static constexpr int COUNT = OF_ROWS ? 2 : (2 * N + 31) / 32;
  T values[COUNT];

  template <class ValueAt>
  DEVICE AlongAxis(int row, ValueAt value_at) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = value_at(OF_ROWS ? row + 8 * i : 32 * i + lane());
  }

  DEVICE T operator[](int i) const {
    if constexpr (OF_ROWS) {
      return values[half_of(i)];
    } else {
      return __shfl_sync(ALL_LANES, values[i / 16], column_of(i % 16));
    }
  }
};

// One query tile against some consecutive keys.
template <Variant VARIANT, Rows ROWS>
struct ScoreTile {
  static constexpr bool GENERAL = VARIANT == Variant::General;

  const AttentionParams& params;
  QueryTile tile;
  int first_key;
  int row;               // The thread's upper row, in the query tile or from the first key.
  int first_column = 0;  // Where rows are keys, the query tile's row in column 0.

  // Caps and biases scores, and returns what they have yet to be multiplied by.
  template <int N>
  DEVICE float adjust(float (&scores)[N]) const {
    return bias(scores, cap(scores));
  }

  // The forward pass's dropout. Its gain is left to the caller's epilogue.
  template <int N>
  DEVICE void drop_weights(float (&weights)[N]) const {
    if (drops()) drop(weights, kept<N>());
  }

  // What the backward pass keeps of the options' effect on scores, until dO V^T is ready.
  template <int N>
  struct Shaping {
    float scale;  // What the scores have yet to be multiplied by.
    u64 kept;
    float cap_slopes[GENERAL ? N : 1];

    DEVICE float after_dropout(float weight, int i) const {
      return !GENERAL || kept >> i & 1 ? weight : 0;
    }
    DEVICE float through_cap(float gradient, int i) const {
      return GENERAL ? gradient * cap_slopes[GENERAL ? i : 0] : gradient;
    }
  };

  template <int N>
  DEVICE Shaping<N> shape(float (&scores)[N]) const {
    Shaping<N> shaping;
    shaping.kept = drops() ? kept<N>() : ~u64(0);
    const float scale = cap(scores);
#pragma unroll
    for (int i = 0; i < (GENERAL ? N : 0); ++i) {
      shaping.cap_slopes[i] = caps() ? cap_slope(scores[i]) : 1;
    }
    shaping.scale = bias(scores, scale);
    return shaping;
  }

  template <int N>
  DEVICE void drop_gradients(float (&gradients)[N], u64 kept) const {
    if (!drops()) return;
    drop(gradients, kept);
    scale_rows(gradients, gain(params), gain(params));
  }

  // Turns `gradients` from dO V^T into those of the scaled scores, and drops probabilities.
  template <int N, class Statistics>
  DEVICE void differentiate(float (&probabilities)[N], float (&gradients)[N],
                            const Shaping<N>& shaping, Statistics statistics) const {
    drop_gradients(gradients, shaping.kept);
    differentiate_softmax(probabilities, gradients, statistics);
#pragma unroll
    for (int i = 0; i < N; ++i) gradients[i] = shaping.through_cap(gradients[i], i);
    if (drops()) drop(probabilities, shaping.kept);
  }

  // What out and dV are multiplied by at the end.
  static DEVICE float gain(const AttentionParams& params) {
    return GENERAL ? params.scoring.dropout_gain : 1;
  }

 private:
  template <int N, class T>
  using ForQueries = AlongAxis<ROWS == Rows::Queries, N, T>;
  template <int N, class T>
  using ForKeys = AlongAxis<ROWS == Rows::Keys, N, T>;

  static DEVICE float cap_slope(float tanh) { return fmaf(-tanh, tanh, 1); }
  DEVICE bool caps() const { return GENERAL && params.scoring.softcap != 0; }
  DEVICE bool drops() const { return GENERAL && params.scoring.dropout_threshold != 0; }

  // Rows and columns that are not real borrow a real one's identity.
  DEVICE Query query(int index) const {
    const Query found = tile.query(params.packing, first_column + index);
    return found.real ? found : Query{0, 0, false};
  }
  DEVICE Token query_token(int index) const {
    return load_global(params.scoring.query_tokens + query(index).token);
  }
  DEVICE Token key_token(int index) const {
    return load_global(params.scoring.key_tokens + min(first_key + index, params.keys - 1));
  }

  // This and `bias` return what the scores have yet to be multiplied by.
  template <int N>
  DEVICE float cap(float (&scores)[N]) const {
    if (!caps()) return params.scoring.scale;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = tanh_approx(scores[i] * params.scoring.scale_over_softcap);
    }
    return params.scoring.softcap;
  }

  template <int N>
  DEVICE float bias(float (&scores)[N], float scale) const {
    if (!GENERAL || !params.scoring.slopes) return scale;
    const ForQueries<N, float> slopes(
        row, [&](int index) { return load_global(params.scoring.slopes + query(index).head); });
    const ForQueries<N, int> queries(row, [&](int index) { return query_token(index).position; });
    const ForKeys<N, int> keys(row, [&](int index) { return key_token(index).position; });
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fmaf(-slopes[i], fabsf(float(queries[i] - keys[i])), scores[i] * scale);
    }
    return 1;
  }

  // A flag for each register.
  template <int N>
  DEVICE u64 kept() const {
    static_assert(N <= 64, "the flags must fit in 64 bits");
    const Scoring& scoring = params.scoring;
    const ForQueries<N, u32> queries(row, [&](int index) {
      return query_code(scoring, query(index).head, query_token(index).index);
    });
    const ForKeys<N, u32> keys(
        row, [&](int index) { return key_code(scoring, key_token(index).index); });
    u64 flags = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) flags |= u64(keeps(scoring, queries[i], keys[i])) << i;
    return flags;
  }

  template <int N>
  static DEVICE void drop(float (&values)[N], u64 kept) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = kept >> i & 1 ? values[i] : 0;
  }
};
