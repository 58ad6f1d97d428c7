// What every entry point shares: its C signature, error reporting and the launch itself.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <tuple>

// Exports `function(problem, buffers, stream)`, run on `problem.device`, under a C name.
#define FMHA_EXPORT(symbol, Problem, Buffers, ...)                             \
  extern "C" __attribute__((visibility("default"))) const char* symbol(        \
      const Problem* problem, const Buffers* buffers, void* stream) {          \
    fmha::DeviceGuard guard(problem->device);                                  \
    FMHA_TRY(guard.error);                                                     \
    return __VA_ARGS__(*problem, *buffers, static_cast<cudaStream_t>(stream)); \
  }

#define FMHA_TRY(expression)                                \
  do {                                                      \
    if (fmha::Error failure = (expression)) return failure; \
  } while (false)

namespace fmha {

// Null on success, else a message that stays valid until this thread's next failure.
using Error = const char*;

template <class... Args>
Error fail(const char* format, Args... args) {
  static thread_local char message[256];
  std::snprintf(message, sizeof(message), format, args...);
  return message;
}

inline Error check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return nullptr;
  return fail("GPU error while %s: %s", action, cudaGetErrorString(status));
}

struct DeviceGuard {
  int previous = 0;
  int device;
  Error error;

  // Setting the device even when it is current binds its context to a thread that has none yet.
  explicit DeviceGuard(int device) : device(device) {
    cudaGetDevice(&previous);
    error = check(cudaSetDevice(device), "selecting the device");
  }
  ~DeviceGuard() {
    if (previous != device) cudaSetDevice(previous);
  }
};

struct LaunchShape {
  unsigned blocks;
  unsigned threads;
  int shared_bytes = 0;
  // The kernel may start before the previous one ends, and waits for it itself (sm90 and later).
  bool overlaps_previous = false;
  unsigned cluster_blocks = 1;  // More also takes sm90.
};

template <class Params>
Error launch(void (*kernel)(Params), const Params& params, LaunchShape shape, cudaStream_t stream) {
#ifdef __HIP__  // It has no launch attributes, and shared memory needs no reserving.
  void* arguments[] = {const_cast<Params*>(&params)};
  return check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), shape.blocks, shape.threads,
                                arguments, shape.shared_bytes, stream),
               "launching a kernel");
#else
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = shape.overlaps_previous;
  attributes[1].val.clusterDim = {shape.cluster_blocks, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  config.numAttrs = shape.cluster_blocks > 1 ? 2 : shape.overlaps_previous;

  // A kernel's shared memory must be reserved on each device, which is too slow for every launch.
  static thread_local std::tuple<decltype(kernel), int, int> reserved;
  int device = 0;
  cudaGetDevice(&device);
  const std::tuple wanted{kernel, device, shape.shared_bytes};
  if (shape.shared_bytes > 0) {
    if (reserved == wanted) {
      if (cudaLaunchKernelEx(&config, kernel, params) == cudaSuccess) return nullptr;
      // The device may have been reset since. Any other error comes again below.
    }
    FMHA_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        shape.shared_bytes),
                   "reserving shared memory"));
    reserved = wanted;
  }
  return check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
#endif
}

}  // namespace fmha
