// The one device, and its one context.
#include <atomic>

#include "driver/driver.h"
#include "machine/allocations.h"

namespace {

std::atomic<bool> is_initialised;

// For a call that needs no context.
template <class T, class Value>
CUresult answer(T* to, Value value) {
  if (!is_initialised) return CUDA_ERROR_NOT_INITIALIZED;
  *to = T(value);
  return CUDA_SUCCESS;
}

const char* name_of(CUresult error) {
#define NAME(code) \
  if (error == code) return #code
  NAME(CUDA_SUCCESS);
  NAME(CUDA_ERROR_INVALID_CONTEXT);
  NAME(CUDA_ERROR_INVALID_DEVICE);
  NAME(CUDA_ERROR_INVALID_HANDLE);
  NAME(CUDA_ERROR_INVALID_VALUE);
  NAME(CUDA_ERROR_LAUNCH_FAILED);
  NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  NAME(CUDA_ERROR_NOT_FOUND);
  NAME(CUDA_ERROR_NOT_INITIALIZED);
  NAME(CUDA_ERROR_NOT_SUPPORTED);
  NAME(CUDA_ERROR_OUT_OF_MEMORY);
  NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
#undef NAME
  return "CUDA_ERROR_UNKNOWN";
}

}  // namespace

CUresult cuInit(unsigned) {
  is_initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) {
  *text = name_of(error);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the simulated GPU refused or failed";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal ? CUDA_ERROR_INVALID_DEVICE : answer(device, 0);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return answer(bytes, Allocations::CAPACITY); }

// Programs recognise the simulator by the first word of its name.
CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  std::snprintf(name, length, "Simulated sm_%g with %g multiprocessors", model.architecture,
                model.multiprocessors);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int architecture = model.architecture;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, architecture / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, architecture % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return answer(value, model.multiprocessors);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, model.shared_limit());
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return answer(value, H100_L2_BYTES * model.share());
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return answer(value, 1);
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

// A device is not its own peer.
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return answer(can, 0); }
CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) { return CUDA_ERROR_INVALID_DEVICE; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* to, CUdevice) { return answer(to, &context); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
// Only the primary context exists here, and this call may not destroy that one.
CUresult cuCtxDestroy(CUcontext) { return CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxSetCurrent(CUcontext chosen) { return answer(&current_context, chosen); }
CUresult cuCtxGetCurrent(CUcontext* to) { return answer(to, current_context); }

CUresult cuCtxSynchronize() {
  return call([] {});
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return call([&] {
    *least = 0;
    *greatest = -5;
  });
}
