// The instructions that kernels are written in. Shared-memory addresses are 32-bit.
//
// A host compiler gets the same functions from the emulator, so kernels include this header alone
// and reach memory only through it.
#pragma once

#include "ptx/types.cuh"

#ifdef __CUDACC__
#include "ptx/arithmetic.cuh"
#include "ptx/kernel.cuh"
#include "ptx/matrix.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#else
#include "emulator/instructions.h"
#endif
