// Branches, divergence, named barriers and the other instructions that steer a warp.
#include "instructions/instructions.h"

namespace {

// Parks the running lanes, if any, and runs the oldest other path.
void switch_path(Warp& warp, bool is_waiting) {
  if (warp.active) warp.parked.push_back({warp.pc, warp.active, is_waiting});
  warp.pc = warp.parked[0].pc;
  warp.active = warp.parked[0].lanes;
  warp.parked.erase(warp.parked.begin());
}

// Parked paths must check again, because the lanes that they wait for have changed.
void recheck_parked(Warp& warp) {
  for (Warp::Path& path : warp.parked) path.is_waiting = false;
}

void jump(Warp& warp, u32 lanes, u32 address) {
  const u32 target = address / INSTRUCTION_BYTES;
  const bool is_loop = target <= warp.pc;
  if (const u32 rest = warp.active & ~lanes) warp.parked.push_back({warp.pc + 1, rest, false});
  warp.pc = target;
  warp.active = lanes;
  // A spinning path must not starve the one that it waits for.
  if (is_loop && warp.can_run_another_path()) switch_path(warp, false);
}

// Returns whether all of `wanted` are here. If not, another path runs.
bool converge(Warp& warp, u32 wanted) {
  std::erase_if(warp.parked, [&](const Warp::Path& path) {
    if (path.pc == warp.pc) warp.active |= path.lanes;
    return path.pc == warp.pc;
  });
  if (!(wanted & warp.alive & ~warp.active)) return true;
  switch_path(warp, true);
  return false;
}

void exit_lanes(Warp& warp, u32 lanes, Time now) {
  warp.alive &= ~lanes;
  warp.active &= ~lanes;
  ++warp.pc;
  recheck_parked(warp);
  if (warp.active) return;
  warp.alive ? switch_path(warp, false) : retire(warp, now);
}

u32 uniform_value(const Warp& warp, const Operand& operand) {
  if (operand.kind == Operand::Register) return warp.lanes_of(operand.reg)[first_lane(warp.active)];
  return operand.kind == Operand::Uniform ? warp.uniforms[operand.uniform] : operand.value;
}

u32 branching_lanes(const Warp& warp, const Instruction& in, u32 lanes) {
  const bool is_converged = warp.active == warp.alive;
  if (in.has(M_DIV) ? is_converged : in.has(M_CONV) && !is_converged) return 0;
  return in.has(M_U) && lanes ? warp.active : lanes;
}

// Returns when the warp goes on.
Time arrive_at_barrier(Warp& warp, const Instruction& in, Time now) {
  auto& barrier = warp.block->barriers[uniform_value(warp, in.operands[0]) & 15];
  ++barrier.arrived;
  barrier.expected = in.operand_count > 1 ? uniform_value(warp, in.operands[1]) / 32 : 0;
  const bool was_last = release_if_complete(*warp.block, barrier, now);
  if (in.has(M_ARV)) return now;
  if (was_last) return now + model.barrier_latency;
  barrier.sleepers.push_back(&warp);
  return NEVER;
}

// When no more than the given number of groups of copies are pending.
Time copies_end(const Warp& warp, const Instruction& in, Time now) {
  const u32 pending = in.operands[1].value, groups = warp.copy_groups.size();
  if (!pending) return warp.scoreboards[in.operands[0].value];
  return pending < groups ? warp.copy_groups[groups - 1 - pending] : now;
}

void set_register_limit(Warp& warp, const Instruction& in, u32 lanes) {
  const int more = in.operands[0].value - warp.register_limit;
  if (more && (more > 0) != in.has(M_TRY_ALLOC)) throw Fault("setmaxnreg in the wrong direction");
  const bool is_granted = more <= warp.block->spare_registers;
  if (is_granted) {
    warp.block->spare_registers -= more;
    warp.register_limit += more;
  }
  if (in.predicate_count) warp.set_predicate(in.predicates[0], -u32(is_granted), lanes);
}

}  // namespace

bool release_if_complete(Block& block, Block::NamedBarrier& barrier, Time now) {
  const int expected = barrier.expected ? barrier.expected : block.live_warps;
  if (!barrier.arrived || barrier.arrived < expected) return false;
  for (Warp* warp : barrier.sleepers)
    block.multiprocessor->wake(*warp, now + model.barrier_latency);
  barrier = {};
  return true;
}

void run_control(Warp& warp, const Instruction& in, u32 lanes, Time now, Outcome& outcome) {
  if (in.op == Op::USETMAXREG) return set_register_limit(warp, in, lanes);
  if (in.predicate_count) lanes &= warp.predicate(in.predicates[0]);
  const auto wait_until = [&](Time time) { outcome.ready = std::max(outcome.ready, time); };
  const Operand& first = in.operands[0];
  // A case that returns goes on to the next instruction. One that breaks has moved elsewhere.
  switch (in.op) {
    case Op::BRA:
    case Op::CALL:
      lanes = branching_lanes(warp, in, lanes);
      if (!lanes) return;
      jump(warp, lanes, in.last_operand().value);
      break;
    case Op::RET: jump(warp, lanes, uniform_value(warp, first)); break;
    case Op::EXIT: exit_lanes(warp, lanes, now); break;
    case Op::BSSY: warp.convergence[first.value] = lanes; return;
    case Op::BREAK: warp.convergence[first.value] &= ~lanes; return recheck_parked(warp);
    case Op::BSYNC:
      if (converge(warp, warp.convergence[first.value])) return;
      break;
    case Op::WARPSYNC:
      if (converge(warp, in.operand_count ? uniform_value(warp, first) : ALL_LANES)) return;
      break;
    case Op::BAR:
      if (converge(warp, ALL_LANES)) return wait_until(arrive_at_barrier(warp, in, now));
      break;
    case Op::DEPBAR: return wait_until(copies_end(warp, in, now));
    default: return;
  }
  outcome.state = Outcome::Jumped;
  outcome.ready += model.branch_clocks;
}
