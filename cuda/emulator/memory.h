// Checked access to shared memory, by ordinary and by asynchronous instructions.
#pragma once

#include "emulator/scheduler.h"

namespace emulator {

inline void check_shared(u32 address, u32 bytes, u32 alignment, Place place) {
  const u32 offset = address - SHARED_BASE, size = this_launch().shared_bytes;
  if (u64(offset) + bytes > size) {
    fault(place, "out of bounds: %u bytes at byte %d of %u of shared memory", bytes, offset, size);
  }
  if (address & (alignment - 1)) {
    fault(place, "misaligned: byte %u of shared memory is no multiple of %u", offset, alignment);
  }
}

// An ordinary read or write.
__attribute__((always_inline)) inline char* access_shared(u32 address, u32 bytes, u32 alignment,
                                                          bool writes, Place place) {
  check_shared(address, bytes, alignment, place);
  Warp& warp = this_warp();
  Block& block = *warp.block;
  const u32 bit = 1u << warp.index;
  for (u32 at = address & -CHUNK_BYTES; at < address + bytes; at += CHUNK_BYTES) {
    Chunk& chunk = block.chunk_at(at);
    if (chunk.incoming) {
      fault(place, "missing wait: a copy to byte %u of shared memory is still under way",
            at - SHARED_BASE);
    }
    if (!((chunk.unfenced_readers | chunk.unfenced_writers) & bit)) {
      warp.unfenced_chunks.push_back(at);
    }
    (writes ? chunk.unfenced_writers : chunk.unfenced_readers) |= bit;
    if (writes) chunk.settled_at = Chunk::UNSETTLED;
  }
  return block.bytes_at(address);
}

// Makes a chunk the destination of an asynchronous copy, and later completes the copy.
void reserve_chunk(Block&, u32 address, Place);
void land(Block&, const Piece&, u32 size);
[[noreturn]] void fault_unsettled(u32 address, Place);

// The chunk that a store or product, begun at `started_at`, is reading now that it must finish.
inline const char* read_asynchronously(Block& block, u32 address, u32 started_at, Place place) {
  if (address - SHARED_BASE >= block.launch->shared_bytes) check_shared(address, 1, 1, place);
  if (block.chunk_at(address).settled_at >= started_at) fault_unsettled(address, place);
  return block.bytes_at(address);
}

// Swizzling acts on the address itself. A `width` of 16 bytes is no swizzle.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

// tma.cpp

void write_to_global(const Store&);

}  // namespace emulator
