// Asynchronous products. Each is computed at the wait that covers it, and until then its
// accumulator's registers hold NaN. As on the hardware, a warpgroup's warps do not wait for each
// other.

#include <cstring>
#include <utility>

#include "emulator/memory.h"
#include "emulator/product.h"

namespace emulator {
namespace {

// The inverse of `descriptor`.
struct Layout {
  u32 start, leading, stride, width;

  explicit Layout(u64 bits)
      : start((bits & 0x3FFF) << 4),
        leading((bits >> 16 & 0x3FFF) << 4),
        stride((bits >> 32 & 0x3FFF) << 4),
        width(bits >> 62 ? 256 >> (bits >> 62) : 16) {}

  // The address of element (mn, k), which begins a chunk.
  u32 chunk(u32 mn, u32 k, Major major) const {
    const bool plain = width == 16;
    if (major == Major::K) {
      const u32 along = plain ? k / 8 * leading : 2 * k;
      return swizzled(start + mn / 8 * stride + mn % 8 * width + along, width);
    }
    const u32 across = plain ? stride : leading, down = plain ? leading : stride;
    const u32 panel = 2 * mn >> __builtin_ctz(width), within = 2 * mn & (width - 1);
    return swizzled(start + panel * across + within + k / 8 * down + k % 8 * width, width);
  }
};

// Copies `count` rows or columns of an operand, keeping the same axis contiguous.
void gather(u16* to, u64 descriptor, Major major, u32 first, u32 count, const Product& product) {
  Block& block = this_block();
  const Layout layout(descriptor);
  const auto copy = [&, started_at = product.started_at](u32 address) {
    memcpy(to, read_asynchronously(block, address, started_at, product.place), CHUNK_BYTES);
    to += 8;
  };
  if (major == Major::K) {
    for (u32 mn = first; mn < first + count; ++mn) {
      copy(layout.chunk(mn, 0, Major::K));
      copy(layout.chunk(mn, 8, Major::K));
    }
  } else {
    for (u32 k = 0; k < 16; ++k) {
      for (u32 mn = first; mn < first + count; mn += 8) copy(layout.chunk(mn, k, Major::MN));
    }
  }
}

void compute(Product& product) {
  const Wgmma& wgmma = product.instruction;
  Operands& wide = *this_launch().operands;
  if (!product.a_in_registers) {
    gather(wide.gathered, wgmma.a, wgmma.a_major, this_warp().index % 4 * 16, 16, product);
  }
  if (wgmma.a_major == Major::MN) {
    widen(reinterpret_cast<float*>(wide.a), wide.gathered, 16 * 16, wgmma.bfloat16);
  } else {
    const auto* rows = reinterpret_cast<const u32(*)[8]>(wide.gathered);
    for (int i = 0; i < 128 && !product.a_in_registers; ++i) {
      product.a.pairs[i / 16][i % 16] = rows[i % 16][i / 16];
    }
    widen(wide.a, product.a, wgmma.bfloat16);
  }
  gather(wide.gathered, wgmma.b, wgmma.b_major, 0, wgmma.columns, product);
  widen(wide.b, wide.gathered, 16 * wgmma.columns, wgmma.bfloat16);

  Accumulator& sums = *product.accumulator;
  for (int column = 0; product.opens_accumulator && column < sums.columns; column += 8) {
    collect_from_lanes(sums.values + column);
  }
  multiply(sums.values, wide.a, wide.b, sums.columns, wgmma.b_major, wgmma.accumulate);
  if (--sums.unfinished) return;
  for (int column = 0; column < sums.columns; column += 8) deal_to_lanes(sums.values + column);
  for (int lane = 0; lane < LANES; ++lane) {
    Quad* registers = reinterpret_cast<Quad*>(std::exchange(sums.registers[lane], nullptr));
    for (int i = 0; i < sums.columns / 8; ++i)
      registers[i] = dealt_registers(sums.values + 8 * i, lane);
  }
}

// The accumulator that is already under way in `registers`, or else an idle one.
Accumulator& accumulator_for(Warp& warp, int lane, const float* registers) {
  for (const auto& sums : warp.accumulators) {
    if (sums->registers[lane] == registers) return *sums;
  }
  for (const auto& sums : warp.accumulators) {
    if (!sums->unfinished) return *sums;
  }
  return *warp.accumulators.emplace_back(new Accumulator{});
}

}  // namespace

void start_product(float* d, const u32* a_registers, const Wgmma& wgmma, Place place) {
  Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  // The first lane to reach a product records it, and the others add their registers.
  if (thread.products_started == warp.products.size()) {
    Accumulator& sums = accumulator_for(warp, thread.lane, d);
    const bool opens = sums.unfinished++ == 0;
    if (opens) sums.columns = wgmma.columns;
    if (sums.columns != wgmma.columns) fault(place, "missing wait: the accumulator changes shape");
    warp.products.push_back({wgmma, place, ++warp.block->clock, thread.product_groups, &sums, opens,
                             a_registers != nullptr});
  }
  Product& product = warp.products[thread.products_started++];
  const Wgmma& first = product.instruction;
  if (first.a != wgmma.a || first.b != wgmma.b || first.columns != wgmma.columns ||
      first.accumulate != wgmma.accumulate) {
    fault(place, "divergent warp: lanes disagree about a wgmma");
  }
  for (int i = 0; a_registers && i < 4; ++i) {
    product.a.pairs[thread.lane % 4 + i / 2 * 4][thread.lane / 4 + i % 2 * 8] = a_registers[i];
  }
  if (!product.opens_accumulator) return;

  if (!thread.products_fenced) fault(place, "missing wgmma_fence since the last wait");
  product.accumulator->registers[thread.lane] = d;
  for (int i = 0; wgmma.accumulate && i < wgmma.columns / 8; ++i) {
    dealt_registers(product.accumulator->values + 8 * i, thread.lane) =
        reinterpret_cast<Quad*>(d)[i];
  }
  memset(d, POISON, wgmma.columns / 2 * sizeof(float));
}

void fence_products() { this_thread().products_fenced = true; }

void commit_products() { ++this_thread().product_groups; }

void await_products(int pending, Place place) {
  Thread& thread = this_thread();
  thread.products_fenced = false;
  if (!converge_all("wgmma_wait", place)) return;
  Warp& warp = *thread.warp;
  std::vector<Product>& products = warp.products;
  for (const Thread& lane : warp.threads) {
    if (lane.products_started != products.size())
      fault(place, "divergent warp: a wgmma was skipped");
  }
  auto end = products.begin();
  for (; end != products.end() && end->group < thread.product_groups - pending; ++end)
    compute(*end);
  products.erase(products.begin(), end);
  for (Thread& lane : warp.threads) lane.products_started = products.size();
}

}  // namespace emulator
