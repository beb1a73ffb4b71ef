// The entry points of sm_80's backward kernel on Hopper, for the widest heads.
#include "common/instances.cuh"
#include "sm80/backward.cuh"

template <class Element, int QK_DIM, int V_DIM, Variant VARIANT, const Instance& SIZES>
using Kernel = WarpBackward<Element, QK_DIM, V_DIM, VARIANT, SIZES>;

#undef BACKWARD_ROOMY
#define BACKWARD_ROOMY(...) INSTANCE(sm90_backward_roomy, AttentionParams, __VA_ARGS__)
#include "sm90/instances.inc"
