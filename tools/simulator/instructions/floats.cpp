// Arithmetic and conversions in f32 and f64, which have no uniform datapath.
#include <cfenv>
#include <cmath>

#include "instructions/instructions.h"
#include "instructions/operands.h"

namespace {

using Floats = Operands<32>;

// Within two units in the last place, like the hardware's, and flushed to zero.
float exp2_approximate(float x) {
  // Adding this leaves no bits for a fraction.
  constexpr float ROUNDER = 12582912.f;
  const float clamped = x < -127 ? -127 : x > 128 ? 128 : x;
  const float whole = (clamped + ROUNDER) - ROUNDER, fraction = clamped - whole;
  float power = 0.000153533620f;
  for (float term :
       {0.00133988750f, 0.00961843692f, 0.0555033237f, 0.240226477f, 0.693147182f, 1.f}) {
    power = term + fraction * power;
  }
  const float scaled = as_float(as_word(power) + (u32(i32(whole)) << 23));
  return x != x ? x : x < -126 ? 0 : x >= 128 ? INFINITY : scaled;
}

// Gives the host an instruction's rounding mode, while it lives. Values that are rounded meanwhile
// must be volatile, or the compiler may move the rounding out.
class Rounding {
 public:
  explicit Rounding(const Instruction& in) : mode(mode_of(in)) {
    if (mode != FE_TONEAREST) std::fesetround(mode);
  }
  ~Rounding() {
    if (mode != FE_TONEAREST) std::fesetround(FE_TONEAREST);
  }

 private:
  static int mode_of(const Instruction& in) {
    if (in.has(M_RM) || in.has(M_FLOOR)) return FE_DOWNWARD;
    if (in.has(M_RP) || in.has(M_CEIL)) return FE_UPWARD;
    return in.has(M_RZ) || in.has(M_TRUNC) ? FE_TOWARDZERO : FE_TONEAREST;
  }
  const int mode;
};

// With a rounding mode, flushing or saturation.
void modified_arithmetic(Floats& o, const u32* a, const u32* b, const u32* c) {
  const Instruction& in = o.in;
  const auto flushed = [&](float x) {
    return in.has(M_FTZ) && std::abs(x) < 0x1p-126f ? std::copysign(0.f, x) : x;
  };
  const Rounding rounding(in);
  o.write([&](int l) {
    const volatile float x = flushed(as_float(a[l])), y = flushed(as_float(b[l])),
                         z = flushed(as_float(c[l]));
    const volatile float result = flushed(in.op == Op::FFMA   ? std::fma(x, y, z)
                                          : in.op == Op::FMUL ? x * y
                                                              : x + y);
    return as_word(in.has(M_SAT) ? std::fmin(std::fmax(result, 0.f), 1.f) : result);
  });
}

void arithmetic(Floats& o) {
  const Op op = o.in.op;
  const u32 *a = o.floating(1), *b = o.floating(2), *c = op == Op::FFMA ? o.floating(3) : a;
  if (o.in.modifiers.any()) return modified_arithmetic(o, a, b, c);
  if (op == Op::FADD)
    return o.write([&](int l) { return as_word(as_float(a[l]) + as_float(b[l])); });
  if (op == Op::FMUL)
    return o.write([&](int l) { return as_word(as_float(a[l]) * as_float(b[l])); });
  o.write([&](int l) { return as_word(std::fma(as_float(a[l]), as_float(b[l]), as_float(c[l]))); });
}

// The minimum if the predicate holds, and otherwise the maximum. A NaN loses to any number.
void float_extremum(Floats& o) {
  require_supported(!o.in.comparison);
  const u32 *a = o.floating(1), *b = o.floating(2), wants_minimum = o.predicate(0);
  o.write([&](int l) {
    const float x = as_float(a[l]), y = as_float(b[l]);
    return (y != y) | ((x == x) & (u32(x < y) == (wants_minimum >> l & 1))) ? a[l] : b[l];
  });
}

void compare_floats(Floats& o) {
  const Instruction& in = o.in;
  if (o.warp.is_unknown[in.operands[0].reg] || o.warp.is_unknown[in.operands[1].reg]) {
    return o.write_comparison(in.comparison & EQUAL ? ALL_LANES : 0);
  }
  const u32 *a = o.floating(0), *b = o.floating(1), accepted = in.comparison;
  o.write_comparison(o.lanes_where([&](int l) {
    const float x = as_float(a[l]), y = as_float(b[l]);
    const u32 ordered = (x < y) * LESS | (x == y) * EQUAL | (x > y) * GREATER;
    return (ordered | ((x != x) | (y != y)) * UNORDERED) & accepted;
  }));
}

void special_function(Floats& o) {
  const Instruction& in = o.in;
  require_supported(in.operand_count <= 2 && !in.operands[1].part);
  const u32* a = o.floating(1);
  const auto apply = [&](auto function) {
    o.write([&](int l) { return as_word(function(as_float(a[l]))); });
  };
  if (in.has(M_EX2)) return apply([](float x) { return exp2_approximate(x); });
  if (in.has(M_RCP)) return apply([](float x) { return 1 / x; });
  if (in.has(M_TANH)) return apply([](float x) { return std::tanh(x); });
  if (in.has(M_LG2)) return apply([](float x) { return std::log2(x); });
  if (in.has(M_RSQ)) return apply([](float x) { return 1 / std::sqrt(x); });
  require_supported(in.has(M_SQRT));
  apply([](float x) { return std::sqrt(x); });
}

void integer_to_float(Floats& o) {
  const Instruction& in = o.in;
  require_supported(in.bytes() >= 4);
  const u32* narrow = o.raw(1);
  u64 wide[32];
  if (in.has_64_bits()) o.pair(1, wide);
  const auto exactly = [&](int l) -> long double {
    if (in.has(M_U64)) return wide[l];
    if (in.has(M_S64)) return i64(wide[l]);
    return in.has(M_U32) ? i64(narrow[l]) : i32(narrow[l]);
  };
  const Rounding rounding(in);
  o.write([&](int l) {
    const volatile long double exact = exactly(l);
    const volatile float rounded = exact;
    return as_word(rounded);
  });
}

float to_whole(const Instruction& in, float x) {
  if (in.has(M_TRUNC)) return std::trunc(x);
  if (in.has(M_FLOOR)) return std::floor(x);
  return in.has(M_CEIL) ? std::ceil(x) : std::nearbyint(x);
}

void round_float(Floats& o) {
  const u32* a = o.floating(1);
  o.write([&](int l) { return as_word(to_whole(o.in, as_float(a[l]))); });
}

// It saturates, and NaN becomes 0.
void float_to_integer(Floats& o) {
  const Instruction& in = o.in;
  const u32* a = o.floating(1);
  const bool is_signed = !in.has(M_U64) && !in.has(M_U32);
  const long double end = std::ldexp(1.0L, (in.has_64_bits() ? 64 : 32) - is_signed);
  u64 results[32];
  o.fill(results, [&](int l) -> u64 {
    const long double whole = to_whole(in, as_float(a[l]));
    if (std::isnan(whole)) return 0;
    const long double clamped = std::clamp(whole, is_signed ? -end : 0, end - 1);
    return is_signed ? u64(i64(clamped)) : u64(clamped);
  });
  if (in.has_64_bits()) return o.write_pair(results);
  o.write([&](int l) { return results[l]; });
}

// These two are for candle's kernels, and their timing is not modelled.
void add_doubles(Floats& o) {
  require_supported(o.in.modifiers.none());
  u64 terms[2][32];
  for (int i = 0; i < 2; ++i) {
    const Operand& operand = o.in.operands[1 + i];
    require_supported(operand.kind != Operand::Immediate && !operand.flags);
    o.pair(1 + i, terms[i]);
  }
  const auto term = [&](int i, int l) { return std::bit_cast<double>(terms[i][l]); };
  u64 sums[32];
  o.write_pair(o.fill(sums, [&](int l) { return std::bit_cast<u64>(term(0, l) + term(1, l)); }));
}

void float_to_double(Floats& o) {
  require_supported(o.in.has(M_TO_DOUBLE));
  const u32* a = o.floating(1);
  u64 wide[32];
  o.write_pair(o.fill(wide, [&](int l) { return std::bit_cast<u64>(double(as_float(a[l]))); }));
}

}  // namespace

void run_float(Warp& warp, const Instruction& in, u32 lanes) {
  require_supported(!in.is_uniform);
  Floats o(warp, in, lanes);
  switch (in.op) {
    case Op::FADD:
    case Op::FMUL:
    case Op::FFMA: return arithmetic(o);
    case Op::FMNMX: return float_extremum(o);
    case Op::FSETP: return compare_floats(o);
    case Op::MUFU: return special_function(o);
    case Op::I2F: return integer_to_float(o);
    case Op::F2I: return float_to_integer(o);
    case Op::FRND: return round_float(o);
    case Op::DADD: return add_doubles(o);
    case Op::F2F: return float_to_double(o);
    default: return require_supported(false);
  }
}
