// The entry points of the backward kernel for GPUs with much shared memory.
#include "common/instances.cuh"
#include "sm80/backward.cuh"

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
using Kernel = WarpBackward<Element, QK_DIM, V_DIM, VARIANT, SIZES>;

#undef BACKWARD_ROOMY
#define BACKWARD_ROOMY(...) INSTANCE(sm80_backward_roomy, AttentionParams, __VA_ARGS__)
#include "sm80/instances.inc"
