// Starts blocks, picks the thread to run, and reports faults and deadlocks.
//
// A warp runs until it must wait, so warps drift as far apart as their barriers allow.

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "emulator/memory.h"

namespace emulator {

__thread Position* running;

namespace {

constexpr int IDLE_ROUNDS_IN_DEADLOCK = 1000;

std::string describe(Place place) { return place.file + (":" + std::to_string(place.line)); }

std::string describe_wait(const Thread& thread) {
  std::string text = std::string(thread.instruction) + " at " + describe(thread.place);
  if (const Barrier* barrier = thread.awaited) {
    text += " (the barrier at byte " + std::to_string(barrier->address - SHARED_BASE) + " lacks " +
            std::to_string(barrier->missing_arrivals) + " arrivals and " +
            std::to_string(int(barrier->expected_bytes - barrier->started_bytes)) + " bytes)";
  }
  return text;
}

std::string describe_deadlock(const Launch& launch) {
  std::string report = "deadlock";
  for (const Block& block : launch.resident) {
    std::string previous;
    for (const Warp& warp : block.warps) {
      for (const Thread& thread : warp.threads) {
        if (!(warp.alive >> thread.lane & 1)) continue;
        const std::string wait = describe_wait(thread);
        if (wait == previous) continue;
        report += "\n  block " + std::to_string(thread.block.x) + ", from thread " +
                  std::to_string(thread.thread.x) + ": " + wait;
        previous = wait;
      }
    }
  }
  return report;
}

[[noreturn]] void return_to_host() {
  ringattn_switch_fiber(&this_thread().fiber, this_launch().host_fiber);
  __builtin_unreachable();
}

void wake_spinners(Launch& launch) {
  for (Block& block : launch.resident) {
    for (Warp& warp : block.warps) {
      wake(warp, warp.spinning);
      warp.spinning = 0;
    }
  }
}

// Null if none can run.
Warp* take_random_warp(Launch& launch) {
  std::vector<Warp*>& warps = launch.runnable_warps;
  if (warps.empty()) return nullptr;
  std::swap(warps[launch.random() % warps.size()], warps.back());
  Warp* warp = warps.back();
  warps.pop_back();
  warp->first_lane = launch.random() % LANES;
  return warp;
}

void check_thread_is_done(Thread& thread) {
  for (Store& store : thread.stores) {
    if (store.data.empty()) fault(store.place, "missing wait: the thread exits during this store");
    this_launch().late_stores.push_back(std::move(store));
  }
  if (thread.products_started) {
    fault(thread.warp->products[0].place, "missing wait: the thread exits during this wgmma");
  }
}

[[noreturn]] void run_thread() {
  Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  Block& block = *warp.block;
  Launch& launch = *block.launch;
  launch.kernel->entry(launch.parameter);

  check_thread_is_done(thread);
  launch.idle_rounds = 0;
  warp.alive &= ~(1u << thread.lane);
  if (warp.converged && warp.converged == warp.alive) {
    // The rest were waiting for this lane. One of them must now act as the last to come.
    wake(warp, 1u << __builtin_ctz(warp.converged));
  }
  if (!warp.alive) {
    if (--block.live_warps == 0) {
      warp.runnable = 0;
      return_to_host();
    }
    release_if_complete(block, block.named_barriers[0]);
  }
  suspend("exit", {});
  __builtin_unreachable();
}

void start_warp(Warp& warp, u32 block_index, size_t first_stack) {
  Launch& launch = *warp.block->launch;
  warp.alive = warp.runnable = ALL_LANES;
  warp.unfenced_chunks.clear();
  for (int lane = 0; lane < LANES; ++lane) {
    Thread& thread = warp.threads[lane] = Thread{};
    thread.thread = {unsigned(warp.index * LANES + lane), 0, 0};
    thread.block = {block_index, 0, 0};
    thread.block_size = {launch.threads, 1, 1};
    thread.grid_size = {launch.blocks, 1, 1};
    thread.fiber = launch.stacks->new_fiber(first_stack + thread.thread.x, run_thread);
    thread.warp = &warp;
    thread.lane = lane;
  }
  launch.runnable_warps.push_back(&warp);
}

void start_block(Launch& launch, Block& block) {
  const size_t chunks = (launch.shared_bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
  block.launch = &launch;
  block.clock = 0;
  block.chunks.assign(chunks, {});
  block.memory.resize(chunks);
  std::fill_n(block.bytes_at(SHARED_BASE), chunks * CHUNK_BYTES, POISON);
  block.barriers.clear();
  block.named_barriers = {};
  block.live_warps = launch.threads / LANES;
  block.warps.resize(block.live_warps);
  for (Warp& warp : block.warps) {
    warp.block = &block;
    warp.index = &warp - block.warps.data();
    if (!warp.mailbox) warp.mailbox.reset(new Mailbox);
    start_warp(warp, launch.blocks_started, (&block - launch.resident.data()) * launch.threads);
  }
  ++launch.blocks_started;
}

bool has_loads_under_way(const Block& block) {
  return std::any_of(block.barriers.begin(), block.barriers.end(),
                     [](const auto& barrier) { return !barrier->loads.empty(); });
}

}  // namespace

std::string run(const Request& request) {
  Launch launch{request};
  launch.resident.resize(std::min(request.blocks, request.resident_blocks));
  const Stacks stacks(launch.resident.size() * request.threads);
  launch.stacks = &stacks;
  for (Block& block : launch.resident) start_block(launch, block);

  // Control comes back here whenever a block ends.
  for (u32 finished = 0; finished < request.blocks; ++finished) {
    if (launch.runnable_warps.empty()) wake_spinners(launch);
    Warp* warp = take_random_warp(launch);
    if (!warp) return describe_deadlock(launch);
    running = &next_lane(*warp);
    ringattn_switch_fiber(&launch.host_fiber, this_thread().fiber);
    if (!launch.fault.empty()) return launch.fault;
    if (has_loads_under_way(this_block())) {
      return "missing wait: block " + std::to_string(running->block.x) + " exits during a load";
    }
    if (launch.blocks_started < request.blocks) start_block(launch, this_block());
  }
  std::for_each(launch.late_stores.rbegin(), launch.late_stores.rend(), write_to_global);
  return {};
}

void fault(Place place, const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  this_launch().fault = describe(place) + ": block " + std::to_string(running->block.x) +
                        ", thread " + std::to_string(running->thread.x) + ": " + text;
  return_to_host();
}

Warp& choose_other_warp(Warp& current) {
  Launch& launch = *current.block->launch;
  if (launch.runnable_warps.empty() && ++launch.idle_rounds < IDLE_ROUNDS_IN_DEADLOCK) {
    wake_spinners(launch);
    if (current.runnable) launch.runnable_warps.push_back(&current);
  }
  Warp* next = take_random_warp(launch);
  if (!next) {
    launch.fault = describe_deadlock(launch);
    return_to_host();
  }
  return *next;
}

void wake(Warp& warp, u32 lanes) {
  if (lanes && !warp.runnable && &warp != &this_warp()) {
    warp.block->launch->runnable_warps.push_back(&warp);
  }
  warp.runnable |= lanes;
}

void maybe_yield() {
  Launch& launch = this_launch();
  if (launch.random() % 4) return;
  launch.runnable_warps.push_back(&this_warp());
  switch_to(next_lane(*take_random_warp(launch)));
}

void note_poll(const void* address, int value, Place place) {
  Thread& thread = this_thread();
  if (address == thread.polled_address && value == thread.polled_value) {
    thread.warp->spinning |= 1u << thread.lane;
    suspend("a spin on global memory", place);
  }
  thread.polled_address = address;
  thread.polled_value = value;
}

void note_signal() {
  this_launch().idle_rounds = 0;
  wake_spinners(this_launch());
  maybe_yield();
}

}  // namespace emulator
