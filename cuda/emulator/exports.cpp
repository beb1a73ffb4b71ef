// The functions that src/device/cuda/emulated/ffi.rs calls.

#include <cstdio>
#include <cstring>

#include "emulator/scheduler.h"

namespace emulator {
namespace {

const Kernel* last_registered;

std::string check_and_run(const Request& request) {
  const Kernel& kernel = *request.kernel;
  if (request.parameter_bytes != kernel.parameter_bytes) {
    return "its parameter has " + std::to_string(kernel.parameter_bytes) + " bytes, not " +
           std::to_string(request.parameter_bytes);
  }
  if (request.threads > u32(kernel.max_threads)) {
    return "it allows " + std::to_string(kernel.max_threads) + " threads, not " +
           std::to_string(request.threads);
  }
  try {
    return run(request);
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Kernel::Kernel(int family, const char* name, void (*entry)(const void*), size_t parameter_bytes,
               int max_threads)
    : family(family),
      name(name),
      entry(entry),
      parameter_bytes(parameter_bytes),
      max_threads(max_threads),
      next(last_registered) {
  last_registered = this;
}

extern "C" const Kernel* ringattn_emulator_find(int family, const char* name, size_t length) {
  const Kernel* kernel = last_registered;
  const std::string_view wanted(name, length);
  while (kernel && (kernel->name != wanted || (kernel->family && kernel->family != family))) {
    kernel = kernel->next;
  }
  return kernel;
}

// Returns false after a fault, which it describes in `message`.
extern "C" bool ringattn_emulator_run(const Request* request, char* message, size_t capacity) {
  const std::string fault = check_and_run(*request);
  snprintf(message, capacity, "%s: %s", request->kernel->name, fault.c_str());
  return fault.empty();
}

}  // namespace emulator
