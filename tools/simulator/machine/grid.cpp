// Deals a kernel's blocks to the multiprocessors, and keeps those in step.
#include "instructions/instructions.h"
#include "machine/cache.h"

namespace {

// Multiprocessors run ahead of each other by at most this much.
constexpr Time MULTIPROCESSOR_TURN = 256;
// This long without progress is a deadlock.
constexpr Time STUCK_CLOCKS = 3e6;
constexpr Time BLOCK_EXIT_CLOCKS = 100;
constexpr int MOST_BLOCKS = 32, MOST_WARPS = 64, RESERVED_SHARED = 1024;

// What was never written reads as NaN.
int unwritten_byte() { return model.values ? 0xFF : 0; }

void start_warp(Block& block, int index, Time now) {
  const Launch& launch = *block.launch;
  Warp& warp = block.warps.emplace_back();
  warp.block = &block;
  warp.index = index;
  warp.register_limit = launch.kernel->allotted_registers();
  warp.issued = now;
  warp.next = launch.kernel->code.data();
  warp.active = warp.alive = ALL_LANES >> std::max(0, 32 * (index + 1) - launch.threads());
  warp.predicates[TRUE_PREDICATE] = ALL_LANES;
  warp.predicates[UNIFORM_PREDICATE + TRUE_PREDICATE] = ALL_LANES;

  const int reachable = launch.kernel->has_setmaxnreg ? ZERO_REGISTER : warp.register_limit;
  warp.registers.reset(new Lanes[256]);
  std::memset(warp.registers.get(), unwritten_byte(), reachable * sizeof(Lanes));
  warp.registers[ZERO_REGISTER] = {};

  block.multiprocessor->scheduler_of(warp).warps.push_back(&warp);
  block.multiprocessor->wake(warp, now);
}

void start_next_block(Launch& launch, Multiprocessor& sm, Time now) {
  if (launch.blocks_started == launch.blocks()) return;
  Block& block = *sm.blocks.emplace_back(new Block{&launch, &sm});
  u64 number = launch.blocks_started++;
  for (int axis = 0; axis < 3; number /= launch.grid[axis++]) {
    block.index[axis] = number % launch.grid[axis];
  }
  block.live_warps = launch.warps();
  block.warpgroups.resize((launch.warps() + 3) / 4);
  block.shared.assign(launch.shared_bytes(), unwritten_byte());
  for (int index = 0; index < launch.warps(); ++index) start_warp(block, index, now);
}

// How many blocks fit on one multiprocessor at once.
int resident_blocks(const Launch& launch) {
  const int by_registers = WARP_REGISTERS / (launch.warps() * launch.kernel->allotted_registers());
  const int by_shared =
      (model.shared_limit() + RESERVED_SHARED) / std::max(launch.shared_bytes(), RESERVED_SHARED);
  return std::min({MOST_BLOCKS, MOST_WARPS / launch.warps(), by_registers, by_shared});
}

Fault deadlock(const std::vector<Multiprocessor>& multiprocessors) {
  constexpr size_t LONGEST_MESSAGE = 4000;
  std::string message = "deadlock";
  for (const Multiprocessor& sm : multiprocessors) {
    for (const Scheduler& scheduler : sm.schedulers) {
      for (const Warp* warp : scheduler.warps) {
        if (message.size() < LONGEST_MESSAGE) message += "\n  " + position_of(*warp);
      }
    }
  }
  return Fault(message);
}

}  // namespace

void retire(Warp& warp, Time now) {
  Block& block = *warp.block;
  Multiprocessor& sm = *block.multiprocessor;
  Launch& launch = *block.launch;
  launch.last_progress = now;
  launch.end = std::max({launch.end, now, warp.stores_done, warp.copies_done});
  std::erase(sm.scheduler_of(warp).warps, &warp);
  sm.scheduler_of(warp).last = nullptr;
  --block.live_warps;
  for (auto& barrier : block.barriers) release_if_complete(block, barrier, now);
  if (block.live_warps) return;

  // Its copies still need its shared memory.
  Time end = now + BLOCK_EXIT_CLOCKS;
  for (const Warp& other : block.warps) end = std::max(end, other.copies_done + 1);
  sm.at(end, [&](Time time) {
    std::erase_if(sm.blocks, [&](const auto& other) { return other.get() == &block; });
    ++launch.blocks_done;
    start_next_block(launch, sm, time);
  });
}

Time run_grid(Launch& launch, Time start) {
  std::vector<Multiprocessor> multiprocessors(
      std::min<u64>(model.multiprocessors, launch.blocks()));
  launch.samples.assign(launch.kernel->code.size(), {});
  launch.end = launch.last_progress = start;
  for (int i = 0; i < resident_blocks(launch); ++i) {
    for (Multiprocessor& sm : multiprocessors) start_next_block(launch, sm, start);
  }
  for (Time now = start; launch.blocks_done < launch.blocks();) {
    if (now > launch.last_progress + STUCK_CLOCKS) throw deadlock(multiprocessors);
    l2.epoch = std::exchange(now, NEVER);
    for (Multiprocessor& sm : multiprocessors) {
      now = std::min(now, run_multiprocessor(sm, l2.epoch + MULTIPROCESSOR_TURN));
    }
  }
  return launch.end;
}
