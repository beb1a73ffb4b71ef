// When the tensor cores run. A wgmma reads its operands and writes its result when it completes.
#include "instructions/instructions.h"
#include "instructions/matrices.h"

namespace {

constexpr int SHORTEST_PRODUCT_CLOCKS = 16;
// Operands are fetched this long before the previous product ends.
constexpr Time FETCH_AHEAD_CLOCKS = 16;

void wake_sleepers(Multiprocessor& sm, Warpgroup& group, Time now) {
  for (Warp* warp : group.sleepers) sm.wake(*warp, now);
  group.sleepers.clear();
}

void sleep_on(Warpgroup& group, Warp& warp, Outcome& outcome) {
  group.sleepers.push_back(&warp);
  outcome.state = Outcome::Asleep;
}

void finish_product(Block& block, Warpgroup& group, Time now) {
  const Product product = group.products.front();
  group.products.pop_front();
  ++group.finished;
  if (model.values) multiply_tiles(block, 4 * (&group - block.warpgroups.data()), product);
  // This marks the last of a committed group.
  if (!product.instruction->has(M_gsb0)) return;
  ++group.groups_finished;
  wake_sleepers(*block.multiprocessor, group, now);
}

// A multiprocessor's four tensor cores work on one warpgroup's product at a time.
void start_next_product(Multiprocessor& sm, Time now) {
  sm.is_multiplying = !sm.waiting_products.empty();
  if (!sm.is_multiplying) return;
  Block& block = *sm.waiting_products.front().first;
  Warpgroup& group = *sm.waiting_products.front().second;
  sm.waiting_products.pop_front();

  const Instruction& in = *group.products[group.started++ - group.finished].instruction;
  const int clocks = in.columns / 2;
  // Each slice has 32 bytes, and shared memory gives 128 a clock.
  const int slices = in.columns + (in.operands[1].kind == Operand::Register ? 0 : 64);
  const Time fetched = sm.use_shared(now, slices / 4.) - FETCH_AHEAD_CLOCKS;
  const Time end = std::max(now + std::max(clocks, SHORTEST_PRODUCT_CLOCKS), fetched);
  block.launch->tensor_clocks += clocks;
  block.launch->last_progress = now;
  wake_sleepers(sm, group, now);
  sm.at(end, [&sm](Time time) { start_next_product(sm, time); });
  sm.at(end + model.product_tail, [&](Time time) { finish_product(block, group, time); });
}

void run_mma(Warp& warp, const Instruction& in, Time now) {
  warp.block->launch->tensor_clocks += 1;
  warp.block->launch->last_progress = now;
  if (model.values) return multiply_fragments(warp, in);
  std::fill_n(&warp.is_unknown[in.operands[0].reg], 4, true);
}

// It joins the queue once all four warps have issued it.
void issue_wgmma(Warp& warp, Warpgroup& group, const Instruction& in, Time now) {
  const int result = in.operands[0].reg, registers = in.columns / 2;
  if (result + registers > warp.register_limit) throw Fault("registers beyond the warp's share");
  const u8 descriptors = in.operands[in.operands[1].kind == Operand::Register ? 2 : 1].uniform;
  const u64 a = warp.uniform_pair(descriptors), b = warp.uniform_pair(descriptors + 2);
  const u64 place = warp.products++ - group.finished;
  if (place == group.products.size()) {
    const bool accumulates = !in.predicate_count || warp.predicate(in.predicates[0]);
    group.products.push_back({&in, a, b, accumulates});
  }
  Product& product = group.products[place];
  if (product.instruction != &in || product.b_descriptor != b) {
    throw Fault("the warps of a warpgroup issue different products");
  }
  if (!model.values) std::fill_n(&warp.is_unknown[result], registers, true);
  warp.product_groups += in.has(M_gsb0);
  if (++product.arrivals < 4) return;

  Multiprocessor& sm = *warp.block->multiprocessor;
  sm.waiting_products.push_back({warp.block, &group});
  if (!sm.is_multiplying) start_next_product(sm, now);
}

}  // namespace

void run_product(Warp& warp, const Instruction& in, Time now, Outcome& outcome) {
  if (warp.active != ALL_LANES) throw Fault("a product in a divergent warp");
  if (in.op == Op::HMMA) return run_mma(warp, in, now);
  Warpgroup& group = warp.block->warpgroups[warp.index / 4];
  if (in.op == Op::HGMMA) {
    const bool is_full = warp.products - group.started >= model.product_queue;
    is_full ? sleep_on(group, warp, outcome) : issue_wgmma(warp, group, in, now);
  } else if (!in.has(M_ARRIVE)) {
    const u64 pending = warp.product_groups - group.groups_finished;
    if (pending > in.operands[1].value) sleep_on(group, warp, outcome);
  }
}
