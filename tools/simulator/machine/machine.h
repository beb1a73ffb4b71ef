// The state of a running kernel: its warps, blocks and multiprocessors.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <queue>
#include <utility>

#include "machine/model.h"
#include "program/program.h"

struct Block;
struct Multiprocessor;
struct Launch;

// One register of a whole warp.
struct alignas(64) Lanes {
  u32 lane[32];
};

struct Warp {
  // Lanes that have diverged from the running ones.
  struct Path {
    u32 pc, lanes;
    bool is_waiting;
  };
  static constexpr u32 NO_ADDRESS = ~0u;

  // When it can next issue, and when it last did.
  Time ready = 0, issued = 0;
  Time stores_done = 0, copies_done = 0;
  const Instruction* next;
  // The pipe of `next`, copied here so that the scheduler finds it sooner.
  Pipe pipe = NO_PIPE;
  // The index of `next`.
  u32 pc = 0;
  // Masks of lanes.
  u32 active, alive, predicates[2 * UNIFORM_PREDICATE] = {}, convergence[16] = {};
  // When each scoreboard clears. Instructions that have none name the last.
  Time scoreboards[8] = {};
  Block* block;
  int index, register_limit;
  // The mbarrier that it last polled in vain.
  u32 failed_wait = NO_ADDRESS;
  u32 clock_reads = 0;
  // How many wgmmas, and groups of them, it has issued.
  u64 products = 0, product_groups = 0;
  // When its latest groups of asynchronous copies end.
  std::deque<Time> copy_groups;
  std::vector<Path> parked;
  // With SIM_VALUES=0, a register that derives from a product is unknown: it is not computed,
  // compares equal to anything and is stored as 0.
  bool is_unknown[256] = {};
  u32 uniforms[256] = {};
  std::unique_ptr<Lanes[]> registers;
  std::vector<char> stacks;

  // Word `word` of a value that starts at `reg`.
  u32* lanes_of(int reg, int word = 0) const {
    return registers[reg == ZERO_REGISTER ? reg : reg + word].lane;
  }
  u32* writable(int reg) {
    if (std::exchange(is_unknown[reg], false)) registers[reg] = {};
    return registers[reg].lane;
  }
  u64 uniform_pair(u8 at) const {
    return at == ZERO_REGISTER ? 0 : uniforms[at] | u64(uniforms[at + 1]) << 32;
  }
  u32 predicate(u8 which) const {
    return predicates[which % NEGATED_PREDICATE] ^ -u32(which / NEGATED_PREDICATE);
  }
  void set_predicate(u8 which, u32 value, u32 lanes) {
    if (which % UNIFORM_PREDICATE == TRUE_PREDICATE) return;
    predicates[which] = which & UNIFORM_PREDICATE ? -(value >> first_lane(lanes) & 1)
                                                  : (predicates[which] & ~lanes) | (value & lanes);
  }
  u32 shared_address(const Operand& address, int lane) const {
    const u32 scaled = lanes_of(address.reg)[lane] * address.part;
    return offset_in_shared(scaled + uniforms[address.uniform] + address.value);
  }
  bool can_run_another_path() const {
    return std::ranges::any_of(parked, [](const Path& path) { return !path.is_waiting; });
  }

  // The upper bits name a block of the cluster.
  static u32 offset_in_shared(u32 address) { return address & 0xFFFFFF; }
};

// A wgmma.
struct Product {
  const Instruction* instruction;
  u64 a_descriptor, b_descriptor;
  bool accumulates;
  // The warps that have issued it.
  int arrivals;
};

struct Warpgroup {
  // The wgmmas that have not finished. The first has the number `finished`.
  std::deque<Product> products;
  u64 started = 0, finished = 0, groups_finished = 0;
  std::vector<Warp*> sleepers;
};

struct Block {
  struct NamedBarrier {
    // In warps. An `expected` of 0 means all that are alive.
    int arrived = 0, expected = 0;
    std::vector<Warp*> sleepers;
  };
  Launch* launch;
  Multiprocessor* multiprocessor;
  u32 index[3];
  int live_warps;
  // What setmaxnreg has given back, for one lane.
  int spare_registers = 0;
  std::vector<char> shared;
  std::deque<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  NamedBarrier barriers[16];
  // With the address of the mbarrier that each waits for.
  std::vector<std::pair<u32, Warp*>> sleepers;

  char* shared_at(u32 address, u32 bytes, u32 alignment) {
    if (u64(address) + bytes > shared.size()) throw Fault("a shared access out of bounds");
    if (address % alignment) throw Fault("a misaligned shared access");
    return &shared[address];
  }
};

// A quarter of a multiprocessor, which issues for every fourth warp.
struct Scheduler {
  std::vector<Warp*> warps;
  Warp* last = nullptr;
  // When it is free, when one of its warps can next issue, and when each pipe is free.
  Time free = 0, earliest = 0, pipes[PIPE_COUNT] = {};
};

struct Multiprocessor {
  struct Event {
    Time time;
    u64 order;
    std::function<void(Time)> action;

    // The queue gives its greatest first.
    bool operator<(const Event& other) const {
      return time != other.time ? time > other.time : order > other.order;
    }
  };
  static constexpr int L1_SECTORS = 512;

  Scheduler schedulers[4];
  std::vector<std::unique_ptr<Block>> blocks;
  std::priority_queue<Event> events;
  u64 event_count = 0;
  // The warpgroups whose wgmmas wait for the tensor cores.
  std::deque<std::pair<Block*, Warpgroup*>> waiting_products;
  bool is_multiplying = false;
  // The address that each entry holds.
  u64 l1[L1_SECTORS] = {};
  // When the pipe to shared memory and L1 is free, and the ports from and to L2.
  Time shared_free = 0, in_free = 0, out_free = 0;

  Scheduler& scheduler_of(const Warp& warp) { return schedulers[warp.index % 4]; }
  void at(Time time, std::function<void(Time)> action) {
    events.push({time, event_count++, std::move(action)});
  }
  void wake(Warp& warp, Time time) {
    warp.ready = time;
    scheduler_of(warp).earliest = std::min(scheduler_of(warp).earliest, time);
  }
  // Takes this many clocks of the pipe to shared memory, and returns their end.
  Time use_shared(Time now, double clocks) {
    return shared_free = std::max(shared_free, now) + clocks;
  }
};

struct Launch {
  struct Sample {
    u64 runs;
    Time waited;
  };
  const Kernel* kernel;
  u32 grid[3], block[3], dynamic_shared;
  // Bank 0, which holds the parameters.
  std::vector<char> constants;
  u64 blocks_started = 0, blocks_done = 0, instructions = 0;
  Time end = 0, tensor_clocks = 0;
  // The time of the latest product, store or exit.
  Time last_progress = 0;
  // One for each instruction.
  std::vector<Sample> samples;

  int threads() const { return block[0] * block[1] * block[2]; }
  int warps() const { return (threads() + 31) / 32; }
  u64 blocks() const { return u64(grid[0]) * grid[1] * grid[2]; }
  int shared_bytes() const { return kernel->static_shared + dynamic_shared; }
};

// Runs all blocks, and returns the time at which the kernel ends.
Time run_grid(Launch& launch, Time start);
// Ends its block too, and starts the next, if the warp is the last.
void retire(Warp& warp, Time now);
// Runs until about `end`, and returns the time of the next thing to happen.
Time run_multiprocessor(Multiprocessor& sm, Time end);
// For a fault's message.
std::string position_of(const Warp& warp);
