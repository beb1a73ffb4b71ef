// Compiles KERNEL_SOURCE for the emulator.
//
// On a GPU each kernel file is a program of its own. Here all share one, so the namespace keeps
// equal names in different files apart.

#include <float.h>
#include <limits.h>

#include <initializer_list>
#include <utility>

#include "emulator/instructions.h"

namespace {
#include KERNEL_SOURCE
}
