// The entry points of the backward kernel.
#include "common/instances.cuh"
#include "sm80/backward.cuh"

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
using Kernel = WarpBackward<Element, QK_DIM, V_DIM, VARIANT, SIZES>;

#undef BACKWARD_FUSED
#define BACKWARD_FUSED(...) INSTANCE(sm80_backward_fused, AttentionParams, __VA_ARGS__)
#include "sm80/instances.inc"
