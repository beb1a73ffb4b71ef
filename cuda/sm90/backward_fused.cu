// The whole backward pass, in five products.
//
// A block owns 128 keys (64 at head dim 256) of one document and KV head, and query tiles of 64
// rows stream past. A score group computes a step's P and dS, 64 × keys, and from its registers dQ,
// 64 × dim. The gradient groups hold dK and dV, keys × dim, and only multiply. That keeps the
// tensor cores busy while a score group does arithmetic:
//
//   score group       S | P, dP | dS           | dQ | stage dQ | S ...
//   gradient groups         | previous step's dV |  | dK       |
//
// Queries are the rows, so a step that has all the keys of its queries can sum their delta within a
// quad. A short document then reads q, k, v and dO once, and out not at all.
//
// Each role has a file, in the order in which a step passes through them: backward_service.cuh
// loads it, backward_scores.cuh and backward_gradients.cuh multiply, and the service sends dQ away.
// backward_memory.cuh has the slots between them.
#include "common/instances.cuh"
#include "sm90/backward_gradients.cuh"
#include "sm90/backward_scores.cuh"
#include "sm90/backward_service.cuh"

namespace {

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
struct Kernel {
  using Memory = BackwardMemory<QK_DIM, V_DIM, SIZES>;
  static constexpr int REGISTERS_AT_LAUNCH = 128;
  static constexpr int SERVICE_REGISTERS = 4 * REGISTERS_AT_LAUNCH -
                                           Memory::SCORE_GROUPS * SIZES.score_registers -
                                           Memory::GRADIENT_GROUPS * SIZES.gradient_registers;
  static_assert(SIZES.warps == 16, "four warpgroups share out the registers");

  static DEVICE void run(const Sm90Params& params) {
    Memory::start(params.attention.packing);
    const int group = math_group();
    if (group < 0) {
      shrink_registers<SERVICE_REGISTERS>();
      BackwardService<Memory>::serve(params);
    } else if (group < Memory::SCORE_GROUPS) {
      if constexpr (SIZES.score_registers > REGISTERS_AT_LAUNCH) {
        grow_registers<SIZES.score_registers>();
      } else {
        shrink_registers<SIZES.score_registers>();
      }
      ScoreGroup<Element, VARIANT, Memory, SIZES>::run(params.attention, group);
    } else {
      grow_registers<SIZES.gradient_registers>();
      GradientGroup<Element, VARIANT, Memory>::run(params.attention, group - Memory::SCORE_GROUPS);
    }
  }
};

}  // namespace

#undef BACKWARD_FUSED
#define BACKWARD_FUSED(...) INSTANCE(sm90_backward_fused, Sm90Params, __VA_ARGS__)
#include "sm90/instances.inc"
