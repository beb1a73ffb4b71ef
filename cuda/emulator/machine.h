// The state of one launch. Each GPU thread is a fiber, and all run on the host thread that called.
//
// A fault abandons the fibers, so nothing on their stacks may own memory.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "emulator/fiber.h"
#include "emulator/operations.h"

namespace emulator {

constexpr u32 ALL_LANES = ~0u;
constexpr int MAX_WARPS = 32;

// Every byte of memory that has no value yet. It reads as NaN in each floating-point type.
constexpr int POISON = 0xFF;

// The unit in which shared memory is tracked. Bulk copies and products take whole chunks.
constexpr u32 CHUNK_BYTES = 16;

struct Chunk {
  static constexpr u32 UNSETTLED = ~0u;

  // When the last write became visible to copies and products, on the block's clock.
  u32 settled_at;
  // The warps that have used it with ordinary instructions since their last proxy fence.
  u32 unfenced_readers, unfenced_writers;
  // Bytes on their way here.
  u32 incoming;
};

// The part of a bulk copy that concerns one chunk. Only `bytes` of it are in global memory.
struct Piece {
  char* global;
  u32 shared, bytes;
};

struct Store {
  Place place;
  u32 started_at;
  int group;
  bool add;
  std::vector<Piece> pieces;
  std::vector<char> data;  // Empty until shared memory has been read.
};

struct ThreadCopy {
  Piece piece;
  u32 size;
  int group;
};

struct Barrier {
  u32 address;
  int arrivals, missing_arrivals;
  u32 parity;
  u32 expected_bytes, started_bytes;
  std::vector<Piece> loads;
  std::array<u32, MAX_WARPS> waiting_lanes;
};

struct NamedBarrier {
  int threads, arrived_warps;
  u32 waiting_warps;
};

// One value for each of a warp's 16 rows of a product.
using Column = float __attribute__((vector_size(64), aligned(64)));

// A 16 × 16 operand from registers, as [pair of columns][row].
struct PackedA {
  u32 pairs[8][16];
};

// The registers of a wgmma accumulator while products are under way.
struct Accumulator {
  Column values[MAX_COLUMNS];
  float* registers[LANES];
  int columns, unfinished;
};

struct Product {
  Wgmma instruction;
  Place place;
  u32 started_at;
  int group;
  Accumulator* accumulator;
  bool opens_accumulator, a_in_registers;
  PackedA a;
};

// Where lanes leave the operands of a warp instruction, and find its results.
struct Mailbox {
  u64 exchanged[2][LANES];
  u32 addresses[MAX_COLUMNS / 16][LANES];
  u16 loaded[MAX_COLUMNS / 4][8][8], stored[4][8][8];
  PackedA a;
  u32 b[MAX_COLUMNS / 8][LANES][2];
  Column d[MAX_COLUMNS];
};

// Room for the product that is being computed.
struct Operands {
  Column a[16];
  float b[16 * MAX_COLUMNS];
  u16 gathered[16 * MAX_COLUMNS];
};

struct Warp;
struct Block;
struct Launch;

struct Thread : Position {
  void* fiber;
  Warp* warp;
  int lane;

  // The last instruction that waited, for reports.
  const char* instruction;
  Place place;
  const Barrier* awaited;

  int exchanges;
  const void* polled_address;
  int polled_value;

  int copy_groups, store_groups, product_groups;
  std::vector<ThreadCopy> copies;
  std::vector<Store> stores;
  size_t products_started;
  bool products_fenced;
};

struct Warp {
  Thread threads[LANES];
  Block* block;
  int index;
  u32 alive, runnable, converged, spinning;
  u32 first_lane;  // Lanes run in cyclic order from this one.

  std::vector<u32> unfenced_chunks;
  std::vector<Product> products;
  std::vector<std::unique_ptr<Accumulator>> accumulators;
  std::unique_ptr<Mailbox> mailbox;
};

struct Block {
  Launch* launch;
  std::vector<Warp> warps;
  int live_warps;

  u32 clock;
  std::vector<Chunk> chunks;
  std::vector<std::array<u64, 2>> memory;
  std::vector<std::unique_ptr<Barrier>> barriers;
  std::array<NamedBarrier, 16> named_barriers;

  char* bytes_at(u32 address) {
    return reinterpret_cast<char*>(memory.data()) + (address - SHARED_BASE);
  }
  Chunk& chunk_at(u32 address) { return chunks[(address - SHARED_BASE) / CHUNK_BYTES]; }
};

struct Range {
  u64 start, end;
};

// Mirrored in src/device/cuda/emulated/ffi.rs.
struct Request {
  const Kernel* kernel;
  const void* parameter;
  size_t parameter_bytes;
  const Range* allocations;  // Sorted.
  size_t allocation_count;
  u64 seed;
  u32 blocks, threads, resident_blocks, shared_bytes;
};

struct Launch : Request {
  std::vector<Block> resident;
  std::vector<Warp*> runnable_warps;  // Apart from the one that is running.
  const Stacks* stacks;
  u32 blocks_started;
  void* host_fiber;
  std::string fault;
  std::unique_ptr<Operands> operands{new Operands};

  // How often the spinning threads have been woken, with no progress in between.
  int idle_rounds;
  std::array<Range, 64> recent_allocations;
  // Stores that no thread waited for. They reach global memory when the kernel ends.
  std::vector<Store> late_stores;

  u32 random() {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return seed >> 32;
  }
};

inline Thread& this_thread() { return *static_cast<Thread*>(running); }
inline Warp& this_warp() { return *this_thread().warp; }
inline Block& this_block() { return *this_warp().block; }
inline Launch& this_launch() { return *this_block().launch; }

}  // namespace emulator
