// Integer arithmetic, logic and shifts.
#include "instructions/instructions.h"
#include "instructions/operands.h"

namespace {

// A negation is an inversion and a carry in, which counts towards the carry out.
template <int N>
void add_operand(Operands<N>& o, u64* sum, int i) {
  const u32* from = o.raw(i);
  const u8 flags = o.in.operands[i].flags;
  const u32 invert = flags ? ~0u : 0, carry = flags & Operand::NEGATE;
  for (int l = 0; l < N; ++l) sum[l] += u64(from[l] ^ invert) + carry;
}

template <int N>
void add_carries(Operands<N>& o, u64* sum) {
  for (int i = o.in.predicate_outputs; i < o.in.predicate_count; ++i) {
    const u32 carries = o.predicate(i);
    if (!carries) continue;
    for (int l = 0; l < N; ++l) sum[l] += carries >> l & 1;
  }
}

// Three terms can carry twice, into two predicates.
template <int N>
void write_sum(Operands<N>& o, u64* sum) {
  add_carries(o, sum);
  for (u32 i = 0; i < o.in.predicate_outputs; ++i) {
    o.set_predicate(i, o.lanes_where([&](int l) { return sum[l] >> 32 > i; }));
  }
  o.write([&](int l) { return sum[l]; });
}

template <int N>
void add(Operands<N>& o) {
  u64 sum[N] = {};
  if (!o.in.has(M_64)) {
    for (int i = 1; i < o.in.operand_count; ++i) add_operand(o, sum, i);
    return write_sum(o, sum);
  }
  for (int i = 1; i < o.in.operand_count; ++i) {
    u64 term[N];
    o.pair(i, term);
    for (int l = 0; l < N; ++l) sum[l] += term[l];
  }
  o.write_pair(sum);
}

template <int N>
void multiply_add(Operands<N>& o) {
  const Instruction& in = o.in;
  const u32 *a = o.integer(1), *b = o.integer(2);
  if (!in.has(M_WIDE) && !in.has(M_HI)) {
    const u32 *c = o.integer(3), carries = in.has(M_X) ? o.predicate(0) : 0;
    return o.write([&](int l) { return a[l] * b[l] + c[l] + (carries >> l & 1); });
  }
  u64 addend[N], sum[N];
  o.pair(3, addend);
  if (in.has(M_U32)) {
    o.fill(sum, [&](int l) { return u64(a[l]) * b[l] + addend[l]; });
  } else {
    o.fill(sum, [&](int l) { return i64(i32(a[l])) * i32(b[l]) + addend[l]; });
  }
  add_carries(o, sum);
  if (in.predicate_outputs) {
    o.set_predicate(0, o.lanes_where([&](int l) { return sum[l] < addend[l]; }));
  }
  if (in.has(M_WIDE)) return o.write_pair(sum);
  o.write([&](int l) { return sum[l] >> 32; });
}

template <int N>
void shift_and_add(Operands<N>& o) {
  const Instruction& in = o.in;
  const u32 *low = o.integer(1), *high = in.operand_count == 5 ? o.raw(3) : low;
  const u32 shift = in.last_operand().value;
  u64 sum[N];
  if (!in.has(M_HI)) {
    o.fill(sum, [&](int l) { return low[l] << shift; });
  } else if (in.has(M_SX32)) {
    o.fill(sum, [&](int l) { return u64(i64(i32(low[l]))) << shift >> 32; });
  } else {
    o.fill(sum, [&](int l) { return (u64(high[l]) << 32 | low[l]) << shift >> 32; });
  }
  add_operand(o, sum, 2);
  write_sum(o, sum);
}

// The minimum if the predicate holds, and otherwise the maximum.
template <int N>
void integer_extremum(Operands<N>& o, const u32* a, const u32* b) {
  const u32 bias = sign_bias(!o.in.has(M_U32));
  const u32 wants_minimum = o.predicate(o.in.predicate_outputs);
  o.write([&](int l) {
    return u32((a[l] ^ bias) < (b[l] ^ bias)) == (wants_minimum >> l & 1) ? a[l] : b[l];
  });
}

template <int N>
void extremum_of_sum(Operands<N>& o) {
  const u32 *a = o.integer(1), *b = o.integer(2);
  u32 sum[N];
  integer_extremum(o, o.fill(sum, [&](int l) { return a[l] + b[l]; }), o.integer(3));
}

template <int N>
void compare_integers(Operands<N>& o) {
  const u32 *a = o.integer(0), *b = o.integer(1);
  const u32 bias = sign_bias(!o.in.has(M_U32)), accepted = o.in.comparison;
  u32 holds = o.lanes_where([&](int l) {
    return ((a[l] ^ bias) < (b[l] ^ bias) ? LESS : a[l] == b[l] ? EQUAL : GREATER) & accepted;
  });
  // Where the upper words of two 64-bit values are equal, the lower words' result stands.
  if (o.in.has(M_EX)) {
    const u32 equal = o.lanes_where([&](int l) { return a[l] == b[l]; });
    holds = (holds & ~equal) | (o.predicate(3) & equal);
  }
  o.write_comparison(holds);
}

// Bit 4a + 2b + c of `table` is the result for bits a, b and c.
u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  const auto pick = [](u32 by, u32 one, u32 zero) { return (by & one) | (~by & zero); };
  const auto by_c = [&](int at) { return pick(c, -(table >> (at + 1) & 1), -(table >> at & 1)); };
  return pick(a, pick(b, by_c(6), by_c(4)), pick(b, by_c(2), by_c(0)));
}

template <int N>
void logic(Operands<N>& o) {
  const u32 *a = o.raw(1), *b = o.raw(2), *c = o.raw(3), table = o.in.operands[4].value;
  const auto result = [&](int l) { return look_up(a[l], b[l], c[l], table); };
  if (o.in.predicate_outputs) o.set_predicate(0, o.lanes_where(result) | o.predicate(1));
  o.write(result);
}

template <int N>
void predicate_logic(Operands<N>& o) {
  require_supported(o.in.operand_count == 2);
  const u32 a = o.predicate(2), b = o.predicate(3), c = o.predicate(4);
  for (int i = 0; i < 2; ++i) o.set_predicate(i, look_up(a, b, c, o.in.operands[i].value));
}

template <int N>
void funnel_shift(Operands<N>& o) {
  const Instruction& in = o.in;
  const u32 *low = o.raw(1), *count = o.raw(2), *high = o.raw(3);
  const u32 limit = in.has_64_bits() ? 63 : 32, word = in.has(M_HI) ? 32 : 0;
  const u32 wrap = !in.has(M_W) ? ~0u : in.has_64_bits() ? 63 : 31;
  const auto value = [&](int l) { return u64(high[l]) << 32 | low[l]; };
  const auto by = [&](int l) { return std::min(count[l] & wrap, limit); };
  if (!in.has(M_R)) return o.write([&](int l) { return value(l) << by(l) >> word; });
  if (in.has(M_S32) || in.has(M_S64)) {
    return o.write([&](int l) { return i64(value(l)) >> by(l) >> word; });
  }
  o.write([&](int l) { return value(l) >> by(l) >> word; });
}

// Each digit of the selector picks a byte, or with its top bit that byte's sign.
template <int N>
void permute_bytes(Operands<N>& o) {
  const u32 *low = o.raw(1), *selector = o.raw(2), *high = o.raw(3);
  o.write([&](int l) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) {
      const u32 digit = selector[l] >> 4 * i;
      const u32 byte = u8((u64(high[l]) << 32 | low[l]) >> 8 * (digit & 7));
      result |= (digit & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
  });
}

u32 low_bits(u32 count) { return (1ull << std::min(count, 32u)) - 1; }

template <int N>
void extend_sign(Operands<N>& o) {
  const u32 *a = o.raw(1), *width = o.raw(2);
  o.write([&](int l) {
    const u32 mask = low_bits(width[l]), sign = o.in.has(M_U32) ? 0 : (mask + 1ull) >> 1;
    return ((a[l] & mask) ^ sign) - sign;
  });
}

template <int N>
void bit_mask(Operands<N>& o) {
  const u32 *start = o.raw(1), *width = o.raw(2);
  o.write([&](int l) { return u64(low_bits(width[l])) << std::min(start[l], 32u); });
}

u32 reverse_bits(u32 word) {
  u32 reversed = 0;
  for (u32 bit : SetBits{word}) reversed |= 1u << (31 - bit);
  return reversed;
}

u32 find_leading_one(u32 word, bool as_shift) {
  return !word ? ~0u : as_shift ? std::countl_zero(word) : 31 - std::countl_zero(word);
}

template <int N>
void compute_integer(Operands<N>& o) {
  const auto apply = [&](auto function) {
    const u32* a = o.integer(1);
    o.write([&](int l) { return function(a[l]); });
  };
  switch (o.in.op) {
    case Op::IADD3:
    case Op::VIADD: return add(o);
    case Op::IMAD: return multiply_add(o);
    case Op::LEA: return shift_and_add(o);
    case Op::IMNMX: return integer_extremum(o, o.integer(1), o.integer(2));
    case Op::VIADDMNMX: return extremum_of_sum(o);
    case Op::ISETP: return compare_integers(o);
    case Op::LOP3: return logic(o);
    case Op::PLOP3: return predicate_logic(o);
    case Op::SHF: return funnel_shift(o);
    case Op::PRMT: return permute_bytes(o);
    case Op::SGXT: return extend_sign(o);
    case Op::BMSK: return bit_mask(o);
    case Op::IABS: return apply([](u32 x) { return std::abs(i64(i32(x))); });
    case Op::BREV: return apply(reverse_bits);
    case Op::POPC: return apply([](u32 x) { return std::popcount(x); });
    case Op::FLO: return apply([&](u32 x) { return find_leading_one(x, o.in.has(M_SH)); });
    default: return require_supported(false);
  }
}

}  // namespace

void run_integer(Warp& warp, const Instruction& in, u32 lanes) {
  with_operands(warp, in, lanes, [](auto& o) { compute_integer(o); });
}
