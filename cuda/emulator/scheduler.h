// How a thread waits, and how it fails. The inline functions run for every warp instruction.
#pragma once

#include "emulator/machine.h"

namespace emulator {

// Returns the fault, or nothing.
std::string run(const Request&);
[[noreturn]] __attribute__((format(printf, 2, 3), cold)) void fault(Place, const char* format, ...);
void wake(Warp&, u32 lanes);
// Now and then lets other warps overtake this one, at a point where they have just been released.
void maybe_yield();
// Ends the launch with a report of deadlock if there is none.
Warp& choose_other_warp(Warp& current);

inline Thread& next_lane(Warp& warp) {
  const u64 twice = u64(warp.runnable) << LANES | warp.runnable;
  return warp.threads[(warp.first_lane + __builtin_ctzll(twice >> warp.first_lane)) % LANES];
}

inline void switch_to(Thread& next) {
  Thread& previous = this_thread();
  if (&next == &previous) return;
  running = &next;
  ringattn_switch_fiber(&previous.fiber, next.fiber);
}

// Stops this thread until another wakes it.
inline void suspend(const char* instruction, Place place) {
  Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  thread.instruction = instruction;
  thread.place = place;
  warp.runnable &= ~(1u << thread.lane);
  switch_to(next_lane(warp.runnable ? warp : choose_other_warp(warp)));
}

// Waits for the warp's other lanes. True in the last to come, which runs on before any other.
__attribute__((always_inline)) inline bool converge(const char* instruction, Place place) {
  Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  if (warp.converged) {
    const Thread& other = warp.threads[__builtin_ctz(warp.converged)];
    if (other.instruction != instruction) {
      fault(place, "divergent warp: this lane is at %s, and lane %d at %s (%s:%d)", instruction,
            other.lane, other.instruction, other.place.file, other.place.line);
    }
  }
  warp.converged |= 1u << thread.lane;
  if (warp.converged != warp.alive) {
    suspend(instruction, place);
    // The bit is still set if the lanes that it waited for have exited instead.
    if (!(warp.converged >> thread.lane & 1)) return false;
  }
  warp.runnable = warp.alive;
  warp.converged = 0;
  warp.first_lane = warp.block->launch->random() % LANES;
  return true;
}

// As `converge`, for instructions that need all 32 lanes.
__attribute__((always_inline)) inline bool converge_all(const char* instruction, Place place) {
  const bool last = converge(instruction, place);
  if (last && this_warp().alive != ALL_LANES) {
    fault(place, "divergent warp: %s needs lanes that have exited", instruction);
  }
  return last;
}

// barriers.cpp

void release_if_complete(Block&, NamedBarrier&);
Barrier& barrier_at(u32 address, Place);
void note_barrier_progress(Barrier&, Place);

}  // namespace emulator
