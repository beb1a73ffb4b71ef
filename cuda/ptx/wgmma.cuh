// Hopper's asynchronous products, m64 nN k16, issued by a warpgroup.
//
// An accumulator of N / 2 registers selects N. It must stay in place, untouched, from the first
// product to the wait that covers the last.
#pragma once

#include "ptx/types.cuh"

// Orders ordinary writes of the accumulator and of A's registers before the next products.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING of this warp's groups.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across a wgmma fence or wait.
template <int COUNT>
DEVICE void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Inline assembly has no arrays, so each width spells out its accumulator and numbers the
// operands that follow it.
// clang-format off
#define EIGHT_FROM(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define BINDINGS_16 EIGHT_FROM(0)
#define BINDINGS_32 BINDINGS_16, EIGHT_FROM(8)
#define BINDINGS_48 BINDINGS_32, EIGHT_FROM(16)
#define BINDINGS_64 BINDINGS_48, EIGHT_FROM(24)
#define BINDINGS_80 BINDINGS_64, EIGHT_FROM(32)
#define BINDINGS_96 BINDINGS_80, EIGHT_FROM(40)
#define BINDINGS_128 BINDINGS_96, EIGHT_FROM(48), EIGHT_FROM(56)
#define BINDINGS_192 BINDINGS_128, EIGHT_FROM(64), EIGHT_FROM(72), EIGHT_FROM(80), EIGHT_FROM(88)
#define BINDINGS_256 BINDINGS_192, EIGHT_FROM(96), EIGHT_FROM(104), EIGHT_FROM(112), EIGHT_FROM(120)

#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55" \
                            ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_192 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71" \
                            ",%72,%73,%74,%75,%76,%77,%78,%79" \
                            ",%80,%81,%82,%83,%84,%85,%86,%87" \
                            ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_256 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103" \
                            ",%104,%105,%106,%107,%108,%109,%110,%111" \
                            ",%112,%113,%114,%115,%116,%117,%118,%119" \
                            ",%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA(n, type, accumulate, operands, majors, ...)                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0; "                      \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type             \
               " {" NAMES_##n "}, " operands ", p, 1, 1, " majors "; }"                    \
               : BINDINGS_##n : __VA_ARGS__)

#define WGMMA_OF_ELEMENT(n, ...)                                                           \
  if constexpr (IS_BFLOAT16<Element>) {                                                    \
    WGMMA(n, "bf16", __VA_ARGS__);                                                         \
  } else {                                                                                 \
    WGMMA(n, "f16", __VA_ARGS__);                                                          \
  }

// d = a b, plus d if `accumulate`. A is four registers or a descriptor; B is a descriptor.
#define DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                        \
  template <class Element, Major B>                                                        \
  DEVICE void wgmma(float (&d)[n / 2], const u32* a, u64 b, bool accumulate) {             \
    WGMMA_OF_ELEMENT(n, i5, "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4, "%" #i6,       \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),                   \
                     "r"(int(accumulate)), "n"(int(B)))                                    \
  }                                                                                        \
  template <class Element, Major A, Major B>                                               \
  DEVICE void wgmma(float (&d)[n / 2], u64 a, u64 b, bool accumulate) {                    \
    WGMMA_OF_ELEMENT(n, i2, "%" #i0 ", %" #i1, "%" #i3 ", %" #i4,                          \
                     "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(A)), "n"(int(B)))       \
  }

DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
