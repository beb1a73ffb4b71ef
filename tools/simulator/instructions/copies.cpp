// TMA and bulk copies. Their bytes move when they complete, not when they are issued.
#include "instructions/instructions.h"
#include "machine/allocations.h"
#include "machine/cache.h"
#include "machine/tensor_map.h"

namespace {

// The time until the instruction's uniform registers may be overwritten.
constexpr Time COPY_ISSUE_CLOCKS = 32;
// A copy takes shared memory's pipe in pieces of this size, spread over its transfer.
constexpr u32 PIECE_BYTES = 4096;
constexpr double SHARED_BYTES_A_CLOCK = 128;

using Coordinates = std::array<i32, TensorMap::MOST_AXES>;

struct Copy {
  u32 bytes = 0;
  // When L2 has served it.
  Time served = 0;
  std::function<void()> move_bytes;
};

bool is_bulk(const Instruction& in) { return in.op == Op::UBLKCP || in.op == Op::UBLKRED; }

bool is_load(const Instruction& in) {
  return in.op == Op::UTMALDG || in.op == Op::UTMAPF || in.has(M_TO_SHARED);
}

// The uniform registers that hold the address in shared memory, a load's mbarrier, and then any
// coordinates.
const u32* arguments_of(const Warp& warp, const Instruction& in) {
  return warp.uniforms + in.operands[is_bulk(in) && !is_load(in) ? 1 : 0].uniform;
}

Copy bulk_copy(Warp& warp, const Instruction& in, Time start) {
  const bool loads = is_load(in), adds = in.op == Op::UBLKRED;
  require_supported(in.operand_count <= 4 && (!adds || (in.has(M_ADD) && in.has(M_F32))));
  const u64 address = warp.uniform_pair(in.operands[loads ? 1 : 0].uniform);
  if (address % 16) throw Fault("a misaligned bulk copy");
  const u32 bytes = 16 * warp.uniforms[in.operands[2].uniform];
  char* global = allocations.checked(address, bytes);
  char* shared = warp.block->shared_at(Warp::offset_in_shared(*arguments_of(warp, in)), bytes, 16);

  const auto move_bytes = [=] {
    // What a bulk copy loads may be a list, on which the kernel's course depends.
    if (loads) return void(std::memcpy(shared, global, bytes));
    if (!model.values) return;
    if (!adds) return void(std::memcpy(global, shared, bytes));
    float *sums = reinterpret_cast<float*>(global), *terms = reinterpret_cast<float*>(shared);
    for (u32 i = 0; i < bytes / 4; ++i) sums[i] += terms[i];
  };
  const Access access = loads ? Access::Read : adds ? Access::Add : Access::Write;
  return {bytes, l2.touch(address, bytes, access, start), move_bytes};
}

// It lies among the parameters or in global memory.
TensorMap read_map(const Launch& launch, u64 address) {
  const u64 offset = address - u64(launch.constants.data());
  const bool is_parameter = offset < launch.constants.size();
  const char* from =
      is_parameter ? &launch.constants[offset] : allocations.checked(address, TensorMap::BYTES);
  TensorMap map;
  std::memcpy(&map, from, sizeof map);
  if ((is_parameter ? offset : address) % TensorMap::ALIGNMENT || map.magic != TensorMap::MAGIC) {
    throw Fault("no tensor map, or a misaligned one");
  }
  return map;
}

// Calls `visit(offset in the box, global address, leading bytes that exist)` for each row of a box.
// Addresses wrap at 2^64, as the hardware's do.
template <class Visit>
void for_each_row(const TensorMap& map, const Coordinates& origin, Visit visit) {
  if (origin[0] < 0) throw Fault("unsupported: a box that starts left of its tensor");
  const u32 columns = std::clamp<i64>(i64(map.extents[0]) - origin[0], 0, map.box[0]);
  for (u32 row = 0; row < map.box_rows(); ++row) {
    u64 address = map.address + u64(origin[0]) * map.element_bytes;
    bool is_inside = true;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const u32 index = origin[axis] + rest % map.box[axis];
      is_inside &= index < map.extents[axis];
      address += index * map.strides[axis];
    }
    visit(row * map.row_bytes(), address, is_inside ? columns * map.element_bytes : 0);
  }
}

// What lies outside the tensor loads as zeros, and is not stored.
void move_box(Block& block, const TensorMap& map, const Coordinates& origin, u32 tile, bool loads) {
  for_each_row(map, origin, [&](u32 offset, u64 address, u32 present) {
    char* global = present ? allocations.checked(address, present) : nullptr;
    for (u32 at = 0; at < map.row_bytes(); at += 16) {
      char* shared = block.shared_at(swizzled(tile + offset + at, map.swizzle_bytes), 16, 16);
      const u32 bytes = std::clamp<i32>(present - at, 0, 16);
      if (loads) std::memset(shared, 0, 16);
      if (!bytes) continue;
      loads ? std::memcpy(shared, global + at, bytes) : std::memcpy(global + at, shared, bytes);
    }
  });
}

Copy tensor_copy(Warp& warp, const Instruction& in, Time start) {
  require_supported(in.operand_count <= 3);
  Block& block = *warp.block;
  const bool loads = is_load(in), prefetches = in.op == Op::UTMAPF;
  const TensorMap map = read_map(*block.launch, warp.uniform_pair(in.operands[1].uniform));
  if (loads && !allocations.holds(map.address, 1)) {
    throw Fault("a load through a map whose base is not mapped");
  }
  const u32* arguments = arguments_of(warp, in);
  Coordinates origin = {};
  std::copy_n(arguments + (prefetches ? 0 : loads ? 2 : 1), map.rank, origin.begin());

  Copy copy = {map.box_rows() * map.row_bytes()};
  for_each_row(map, origin, [&](u32, u64 address, u32 present) {
    if (!present) return;
    allocations.checked(address, present);
    const Time served = l2.touch(address, present, loads ? Access::Read : Access::Write, start);
    copy.served = std::max(copy.served, served);
  });
  if (prefetches) return copy;
  const u32 tile = Warp::offset_in_shared(arguments[0]);
  block.shared_at(tile, copy.bytes, 128);
  copy.move_bytes = [=, &block] {
    if (model.values) move_box(block, map, origin, tile, loads);
  };
  return copy;
}

}  // namespace

void run_copy(Warp& warp, const Instruction& in, Time now, Outcome& outcome) {
  Block& block = *warp.block;
  Multiprocessor& sm = *block.multiprocessor;
  const bool loads = is_load(in);
  Time& port = loads ? sm.in_free : sm.out_free;
  const Time start = std::max(port, now);
  const Copy copy = is_bulk(in) ? bulk_copy(warp, in, start) : tensor_copy(warp, in, start);
  if (in.op == Op::UTMAPF) return;

  const Time transfer = copy.bytes / model.port_bytes;
  port = start + transfer;
  const Time done = std::max(copy.served, port + model.l2_latency) + model.copy_latency;
  outcome.read = now + COPY_ISSUE_CLOCKS;
  if (!loads) warp.copies_done = std::max(warp.copies_done, done);

  for (u32 at = 0; at < copy.bytes; at += PIECE_BYTES) {
    const Time clocks = std::min(copy.bytes - at, PIECE_BYTES) / SHARED_BYTES_A_CLOCK;
    sm.at((loads ? done - transfer : start) + at / model.port_bytes,
          [&sm, clocks](Time time) { sm.use_shared(time, clocks); });
  }
  const u32 mbarrier = Warp::offset_in_shared(arguments_of(warp, in)[1]);
  sm.at(done, [=, &block](Time time) {
    copy.move_bytes();
    if (loads) update_mbarrier(block, mbarrier, 0, -copy.bytes, time);
  });
}
