// Loads and stores by single threads, and Ampere's asynchronous copies.
#pragma once

#include "ptx/types.cuh"

// The address of the block's dynamic shared memory: a multiple of 1024.
DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared_memory[];
  return u32(__cvta_generic_to_shared(dynamic_shared_memory));
}

// An access is as wide as T's alignment allows, and its address must have that alignment.
template <class T>
DEVICE T load_shared(u32 from) {
  return *static_cast<const T*>(__cvta_shared_to_generic(from));
}

template <class T>
DEVICE void store_shared(u32 to, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(to)) = value;
}

// The hints spare generic addressing where a pointer was made from an integer.
template <class T>
DEVICE T load_global(const T* from) {
  __builtin_assume(__isGlobal(from));
  return *from;
}

// Unlike a conditional expression, this never becomes a branch.
DEVICE float load_global_if(bool present, const float* from, float otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
               : "+f"(otherwise)
               : "l"(from), "r"(int(present)));
  return otherwise;
}

template <class T>
DEVICE void store_global(T* to, T value) {
  __builtin_assume(__isGlobal(to));
  *to = value;
}

// Subnormal terms and results become 0.
DEVICE void add_global(float* to, float term) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(term) : "memory");
}

// There is no such instruction for floats. Positive ones order as their bits do, and negative ones
// in reverse.
DEVICE void max_global(float* to, float value) {
  const int bits = __float_as_int(value);
  if (bits >= 0) {
    asm volatile("red.global.max.s32 [%0], %1;" ::"l"(to), "r"(bits) : "memory");
  } else {
    asm volatile("red.global.min.u32 [%0], %1;" ::"l"(to), "r"(bits) : "memory");
  }
}

// Of an address that other blocks are changing.
DEVICE float load_relaxed(const float* from) {
  float value;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(from) : "memory");
  return value;
}

DEVICE int load_acquire(const int* from) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

DEVICE void store_release(int* to, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// Starts to copy 4 or 16 bytes. Unless `present`, it writes zeros and does not touch `from`.
template <int BYTES>
DEVICE void cp_async(u32 to, const void* from, bool present) {
  static_assert(BYTES == 4 || BYTES == 16, "no other size is written here");
  const int read = present ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(read)
                 : "memory");
  }
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last PENDING of this thread's groups. Other threads need a barrier too.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
