// Checks accesses to shared and global memory, and tracks proxy fences and copies under way.

#include <algorithm>
#include <cstring>

#include "emulator/memory.h"

namespace emulator {
namespace {

[[noreturn]] void fault_unfenced(u32 address, Place place) {
  const Chunk& chunk = this_block().chunk_at(address);
  const u32 warps = chunk.unfenced_writers ? chunk.unfenced_writers : chunk.unfenced_readers;
  fault(place, "missing proxy fence: warp %d %s byte %u of shared memory and has not fenced since",
        __builtin_ctz(warps), chunk.unfenced_writers ? "wrote" : "read", address - SHARED_BASE);
}

void expect_bytes(Chunk& chunk, u32 address, u32 bytes, Place place) {
  chunk.incoming += bytes;
  chunk.settled_at = Chunk::UNSETTLED;
  if (chunk.incoming > CHUNK_BYTES) {
    fault(place, "missing wait: two copies to byte %u of shared memory are under way",
          address - SHARED_BASE);
  }
}

}  // namespace

void check_global(const void* pointer, size_t bytes, size_t alignment, Place place) {
  Launch& launch = this_launch();
  const u64 address = reinterpret_cast<u64>(pointer);
  const auto holds = [&](Range range) {
    return range.start <= address && address < range.end && bytes <= range.end - address;
  };
  Range& recent = launch.recent_allocations[(address >> 10) % launch.recent_allocations.size()];
  if (!holds(recent)) {
    const Range* next =
        std::partition_point(launch.allocations, launch.allocations + launch.allocation_count,
                             [&](Range range) { return range.start <= address; });
    recent = next == launch.allocations ? Range{} : next[-1];
    if (!holds(recent)) {
      fault(place,
            "out of bounds: %zu bytes at %p are in no live allocation (they start at byte %zu of "
            "the nearest, which has %zu)",
            bytes, pointer, size_t(address - recent.start), size_t(recent.end - recent.start));
    }
  }
  if (address & (alignment - 1)) {
    fault(place, "misaligned: %p is no multiple of %zu", pointer, alignment);
  }
}

const void* shared_to_read(u32 address, u32 bytes, u32 alignment, Place place) {
  return access_shared(address, bytes, alignment, false, place);
}

void* shared_to_write(u32 address, u32 bytes, u32 alignment, Place place) {
  return access_shared(address, bytes, alignment, true, place);
}

void fence_proxy() {
  Warp& warp = this_warp();
  const u32 bit = 1u << warp.index;
  for (u32 address : warp.unfenced_chunks) {
    Chunk& chunk = warp.block->chunk_at(address);
    if (chunk.unfenced_writers == bit) chunk.settled_at = warp.block->clock;
    chunk.unfenced_readers &= ~bit;
    chunk.unfenced_writers &= ~bit;
  }
  warp.unfenced_chunks.clear();
}

void reserve_chunk(Block& block, u32 address, Place place) {
  check_shared(address, CHUNK_BYTES, CHUNK_BYTES, place);
  Chunk& chunk = block.chunk_at(address);
  if (chunk.unfenced_readers | chunk.unfenced_writers) fault_unfenced(address, place);
  expect_bytes(chunk, address, CHUNK_BYTES, place);
}

void land(Block& block, const Piece& piece, u32 size) {
  char* to = block.bytes_at(piece.shared);
  if (piece.bytes == CHUNK_BYTES) {
    memcpy(to, piece.global, CHUNK_BYTES);
  } else {
    std::fill(std::copy_n(piece.global, piece.bytes, to), to + size, 0);
  }
  Chunk& chunk = block.chunk_at(piece.shared);
  chunk.incoming -= size;
  chunk.settled_at = block.clock;
}

void fault_unsettled(u32 address, Place place) {
  if (this_block().chunk_at(address).unfenced_writers) fault_unfenced(address, place);
  fault(place,
        "missing wait: a copy or a fenced write reached byte %u of shared memory after this "
        "instruction began to read it",
        address - SHARED_BASE);
}

void start_thread_copy(u32 to, const void* from, u32 bytes, bool present, Place place) {
  check_shared(to, bytes, bytes, place);
  if (present) check_global(from, bytes, bytes, place);
  expect_bytes(this_block().chunk_at(to), to, bytes, place);
  Thread& thread = this_thread();
  const Piece piece{static_cast<char*>(const_cast<void*>(from)), to, present ? bytes : 0};
  thread.copies.push_back({piece, bytes, thread.copy_groups});
}

void commit_thread_copies() { ++this_thread().copy_groups; }

void await_thread_copies(int pending) {
  Thread& thread = this_thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.copy_groups - pending; ++copy) {
    land(this_block(), copy->piece, copy->size);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace emulator
