// The functions of ptx/, for a host compiler. They are documented there.
#pragma once

#include "emulator/intrinsics.h"

// kernel.cuh

#define KERNEL(name, Params, max_threads, blocks_per_multiprocessor)                               \
  static void name(const Params& params);                                                          \
  static const emulator::Kernel name##_registration(                                               \
      KERNEL_FAMILY, #name,                                                                        \
      [](const void* parameter) { name(*static_cast<const Params*>(parameter)); }, sizeof(Params), \
      max_threads);                                                                                \
  static void name(const Params& params)

template <int REGISTERS>
void grow_registers(HERE) {
  __syncwarp(place);
}

template <int REGISTERS>
void shrink_registers(HERE) {
  __syncwarp(place);
}

inline bool elect(HERE) {
  __syncwarp(place);
  return threadIdx.x % emulator::LANES == 0;
}

inline void bar_sync(int barrier, int threads, HERE) {
  emulator::arrive_at_named_barrier(barrier, threads, true, place);
}

inline void bar_arrive(int barrier, int threads, HERE) {
  emulator::arrive_at_named_barrier(barrier, threads, false, place);
}

inline void mbar_init(u32 barrier, int arrivals, HERE) {
  emulator::initialize_barrier(barrier, arrivals, place);
}

inline void mbar_arrive(u32 barrier, HERE) { emulator::arrive_at_barrier(barrier, 0, place); }

inline void mbar_arrive_expect(u32 barrier, u32 bytes, HERE) {
  emulator::arrive_at_barrier(barrier, bytes, place);
}

inline bool mbar_try(u32 barrier, u32 parity, HERE) {
  return emulator::is_phase_over(barrier, parity, place);
}

inline void mbar_wait(u32 barrier, u32 parity, HERE) {
  emulator::await_barrier(barrier, parity, place);
}

// arithmetic.cuh

inline float ex2(float x) { return emulator::power_of_two(x); }
inline float lg2(float x) { return log2f(emulator::flush_subnormal(x)); }
inline float rcp(float x) { return emulator::flush_subnormal(1 / emulator::flush_subnormal(x)); }
inline float tanh_approx(float x) { return emulator::rough_tanh(x); }

template <class Element>
inline u32 pack(float low, float high) {
  constexpr auto narrow = IS_BFLOAT16<Element> ? emulator::to_bfloat16 : emulator::to_float16;
  return narrow(low) | narrow(high) << 16;
}

template <class Element>
inline float2 unpack(u32 pair) {
  constexpr auto widen = IS_BFLOAT16<Element> ? emulator::from_bfloat16 : emulator::from_float16;
  return {widen(pair & 0xFFFF), widen(pair >> 16)};
}

// memory.cuh

inline u32 shared_base() { return emulator::SHARED_BASE; }

template <class T>
T load_shared(u32 from, HERE) {
  return *static_cast<const T*>(emulator::shared_to_read(from, sizeof(T), alignof(T), place));
}

template <class T>
void store_shared(u32 to, T value, HERE) {
  *static_cast<T*>(emulator::shared_to_write(to, sizeof(T), alignof(T), place)) = value;
}

template <class T>
T load_global(const T* from, HERE) {
  emulator::check_global(from, sizeof(T), alignof(T), place);
  return *from;
}

inline float load_global_if(bool present, const float* from, float otherwise, HERE) {
  return present ? load_global(from, place) : otherwise;
}

template <class T>
void store_global(T* to, T value, HERE) {
  emulator::check_global(to, sizeof(T), alignof(T), place);
  *to = value;
}

inline void add_global(float* to, float term, HERE) {
  using emulator::flush_subnormal;
  emulator::check_global(to, sizeof(float), alignof(float), place);
  *to = flush_subnormal(flush_subnormal(*to) + flush_subnormal(term));
}

inline void max_global(float* to, float value, HERE) {
  store_global(to, fmaxf(load_global(to, place), value), place);
}

inline float load_relaxed(const float* from, HERE) { return load_global(from, place); }

inline int load_acquire(const int* from, HERE) {
  emulator::note_poll(from, load_global(from, place), place);
  return *from;
}

inline void store_release(int* to, int value, HERE) {
  store_global(to, value, place);
  emulator::note_signal();
}

template <int BYTES>
void cp_async(u32 to, const void* from, bool present, HERE) {
  emulator::start_thread_copy(to, from, BYTES, present, place);
}

inline void cp_async_commit() { emulator::commit_thread_copies(); }

template <int PENDING>
void cp_async_wait() {
  emulator::await_thread_copies(PENDING);
}

// tma.cuh

inline void fence_async_proxy() { emulator::fence_proxy(); }
inline void fence_async_global() {}

template <class Map>
void tma_load(u32 to, const Map& map, Corner corner, u32 barrier, HERE) {
  emulator::start_box_load(to, &map, corner, barrier, place);
}

template <class Map>
void tma_store(const Map& map, Corner corner, u32 from, HERE) {
  emulator::start_box_store(&map, corner, from, place);
}

inline void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier, HERE) {
  emulator::start_bulk_load(to, from, bytes, barrier, place);
}

inline void bulk_store(void* to, u32 from, u32 bytes, HERE) {
  emulator::start_bulk_store(to, from, bytes, false, place);
}

inline void bulk_add_f32(float* to, u32 from, u32 bytes, HERE) {
  emulator::start_bulk_store(to, from, bytes, true, place);
}

inline void bulk_commit() { emulator::commit_stores(); }

template <int PENDING>
void bulk_wait_read() {
  emulator::await_stores(PENDING, false);
}

inline void bulk_wait_done() { emulator::await_stores(0, true); }

template <class Map>
void tma_prefetch(const Map& map, Corner, HERE) {
  emulator::check_tensor_map(&map, place);
}

// matrix.cuh

inline void ldmatrix(u32* to, u32 from, HERE) {
  emulator::load_matrices(to, &from, 1, false, place);
}

inline void ldmatrix_trans(u32* to, u32 from, HERE) {
  emulator::load_matrices(to, &from, 1, true, place);
}

template <bool TRANSPOSED, int COUNT>
void ldmatrices(u32* to, const u32 (&from)[COUNT], HERE) {
  emulator::load_matrices(to, from, COUNT, TRANSPOSED, place);
}

inline void stmatrix(u32 to, const u32* from, HERE) {
  emulator::store_matrices(to, from, false, place);
}

inline void stmatrix_trans(u32 to, const u32* from, HERE) {
  emulator::store_matrices(to, from, true, place);
}

template <class Element, int COLUMNS>
void mma(float* d, const u32* a, const u32* b, HERE) {
  emulator::multiply_in_warp(d, a, b, COLUMNS, IS_BFLOAT16<Element>, place);
}

// wgmma.cuh

inline void wgmma_fence() { emulator::fence_products(); }
inline void wgmma_commit() { emulator::commit_products(); }

template <int PENDING>
void wgmma_wait(HERE) {
  emulator::await_products(PENDING, place);
}

template <class T, int COUNT>
void pin(T (&)[COUNT]) {}

template <class Element, Major B, int COUNT>
void wgmma(float (&d)[COUNT], const u32* a, u64 b, bool accumulate, HERE) {
  emulator::start_product(d, a, {2 * COUNT, IS_BFLOAT16<Element>, accumulate, Major::K, B, 0, b},
                          place);
}

template <class Element, Major A, Major B, int COUNT>
void wgmma(float (&d)[COUNT], u64 a, u64 b, bool accumulate, HERE) {
  emulator::start_product(d, nullptr, {2 * COUNT, IS_BFLOAT16<Element>, accumulate, A, B, a, b},
                          place);
}

#undef HERE
