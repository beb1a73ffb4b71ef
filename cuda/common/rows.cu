// Kernels that treat each element alone: copy, fill and merge.
#include "common/elements.cuh"
#include "common/softmax.cuh"

namespace {

// Calls `visit(row, head, column)` at every WIDTH-th element, in the order of `written`'s memory.
template <int WIDTH, class Visit>
DEVICE void for_each_position(const Extent& extent, const Tensor& written, Visit visit,
                              u32 first_block = 0, u32 end_block = gridDim.x) {
  const u32 chunks = written.dim / WIDTH;
  const bool heads_inside = written.head_bytes <= written.row_bytes;
  const u64 inner_count = heads_inside ? extent.heads : extent.rows;
  const u64 count = extent.rows * extent.heads * chunks;
  const u64 threads = u64(end_block - first_block) * blockDim.x;
  const u64 first = u64(blockIdx.x - first_block) * blockDim.x + threadIdx.x;
  for (u64 index = first; index < count; index += threads) {
    const u64 outer = index / chunks / inner_count, inner = index / chunks % inner_count;
    visit(heads_inside ? outer : inner, heads_inside ? inner : outer, index % chunks * WIDTH);
  }
}

// Conversions would change the payload of a NaN, and these may be a caller's integers.
template <int WIDTH>
DEVICE void copy_bits(char* to, const char* from, bool four_bytes) {
  if constexpr (WIDTH == 1) {
    four_bytes ? write_as(to, read_as<u32>(from)) : write_as(to, read_as<u16>(from));
  } else {
    write_as(to, read_as<uint4>(from));
    if (four_bytes) write_as(to + 16, read_as<uint4>(from + 16));
  }
}

template <int WIDTH>
DEVICE void copy(const RowCopy& params) {
  const Tensor &source = params.from.tensor, &target = params.to.tensor;
  const Tensor& addend = params.addend.tensor;
  const auto visit = [&](u64 row, u64 head, u64 column) {
    const char* from = address_of(source, selected_row(params.from.runs, row), head, column);
    char* to = address_of(target, selected_row(params.to.runs, row), head, column);
    if (!addend.address && source.element_type == target.element_type) {
      return copy_bits<WIDTH>(to, from, target.element_type == TYPE_F32);
    }
    auto elements = read_elements<WIDTH>(source.element_type, from);
    if (addend.address) {
      const char* other = address_of(addend, selected_row(params.addend.runs, row), head, column);
      const auto more = read_elements<WIDTH>(addend.element_type, other);
      for (int i = 0; i < WIDTH; ++i) elements.values[i] += more.values[i];
    }
    write_elements(target.element_type, to, elements);
  };
  for_each_position<WIDTH>(params.extent, target, visit, params.first_block, params.end_block);
}

template <int WIDTH>
DEVICE void fill(const FillParams& params) {
  const Tensor& tensor = params.to.tensor;
  Elements<WIDTH> elements;
  for (float& value : elements.values) value = params.value;
  for_each_position<WIDTH>(params.extent, tensor, [&](u64 row, u64 head, u64 column) {
    char* to = address_of(tensor, selected_row(params.to.runs, row), head, column);
    write_elements(tensor.element_type, to, elements);
  });
}

template <int WIDTH>
DEVICE void merge(const MergeParams& params) {
  for_each_position<WIDTH>(params.extent, params.out, [&](u64 row, u64 head, u64 column) {
    const float lses[2] = {load_global(address_of<float>(params.lses[0], row, head)),
                           load_global(address_of<float>(params.lses[1], row, head))};
    const Blend blended = blend(lses[0], 1, lses[1]);
    Elements<WIDTH> sum = {};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      // An empty side's out may hold anything.
      if (lses[side] == -INFINITY) continue;
      const Tensor& out = params.outs[side];
      const auto part = read_elements<WIDTH>(out.element_type, address_of(out, row, head, column));
      const float weight = side == 0 ? blended.first : blended.second;
      for (int i = 0; i < WIDTH; ++i) sum.values[i] = fmaf(part.values[i], weight, sum.values[i]);
    }
    write_elements(params.out.element_type, address_of(params.out, row, head, column), sum);
    if (column == 0) store_global(address_of<float>(params.lse, row, head), blended.lse);
  });
}

}  // namespace

KERNEL(copy_rows, CopyParams, SMALL_KERNEL_THREADS, 4) {
  int index = 0;
  while (blockIdx.x >= params.copies[index].end_block) ++index;
  const RowCopy own = params.copies[index];
  own.extent.width == 8 ? copy<8>(own) : copy<1>(own);
}

KERNEL(fill_rows, FillParams, SMALL_KERNEL_THREADS, 4) {
  params.extent.width == 8 ? fill<8>(params) : fill<1>(params);
}

KERNEL(merge_rows, MergeParams, SMALL_KERNEL_THREADS, 4) {
  params.extent.width == 8 ? merge<8>(params) : merge<1>(params);
}
