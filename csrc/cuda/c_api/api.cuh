// The functions of include/fmha.h. One file of the library includes this, and defines kLibrary.
#pragma once

#include "cuda/c_api/plan.cuh"

#define FMHA_PUBLIC extern "C" __attribute__((visibility("default")))

#define FMHA_FAIL_AS(status, expression)      \
  do {                                        \
    if (fmha::Error failure = (expression)) { \
      fmha::c_api::last_error = failure;      \
      return status;                          \
    }                                         \
  } while (false)

namespace fmha::c_api {

inline thread_local Error last_error = "";

inline fmha_status find_kernels(const Variant*& variant, Device& device, const fmha_args& args,
                                fmha_direction direction) {
  FMHA_FAIL_AS(FMHA_NOT_BUILT, find_variant(variant, args, direction));
  FMHA_FAIL_AS(FMHA_CUDA_ERROR, device.read_current());
  FMHA_FAIL_AS(FMHA_UNSUPPORTED_DEVICE, device.check_fits_library());
  return FMHA_OK;
}

inline Error execute(const Plan& plan, Launcher* launcher, int dtype, cudaStream_t stream) {
  if (plan.buffers.cells != nullptr) FMHA_TRY(classify(plan.tiles, stream));
  for (const Gradient& gradient : plan.gradients) {
    if (!gradient.accumulated) continue;
    FMHA_TRY(check(cudaMemsetAsync(gradient.written, 0, gradient.values * sizeof(float), stream),
                   "zeroing a gradient"));
  }
  FMHA_TRY(launcher(&plan.problem, &plan.buffers, stream));
  for (const Gradient& gradient : plan.gradients) {
    if (gradient.written == gradient.result) continue;
    FMHA_TRY(narrow_gradient({static_cast<const float2*>(gradient.written),
                              static_cast<uint32_t*>(gradient.result), gradient.values / 2, dtype},
                             stream));
  }
  return nullptr;
}

inline fmha_status run(const fmha_args* args, fmha_direction direction, void* stream) {
  last_error = "";
  FMHA_FAIL_AS(FMHA_INVALID_ARGUMENT, check_shape(args));
  FMHA_FAIL_AS(FMHA_INVALID_ARGUMENT, check_layout(*args, direction));
  const Variant* variant;
  Device device;
  if (const fmha_status status = find_kernels(variant, device, *args, direction)) return status;
  FMHA_FAIL_AS(FMHA_INVALID_ARGUMENT, check_memory(*args, direction, device.index));

  const Plan plan(*args, direction, *variant, device);
  if (args->workspace_bytes < plan.workspace_bytes) {
    last_error = fail("workspace_bytes is %zu; the call needs %zu, as fmha_workspace_size says",
                      args->workspace_bytes, plan.workspace_bytes);
    return FMHA_INVALID_ARGUMENT;
  }
  Launcher* const launcher = direction == FMHA_FORWARD ? variant->forward : variant->backward;
  FMHA_FAIL_AS(FMHA_CUDA_ERROR,
               execute(plan, launcher, args->dtype, static_cast<cudaStream_t>(stream)));
  return FMHA_OK;
}

}  // namespace fmha::c_api

FMHA_PUBLIC fmha_status fmha_workspace_size(const fmha_args* args, fmha_direction direction,
                                            size_t* bytes) {
  using namespace fmha::c_api;
  last_error = "";
  FMHA_FAIL_AS(FMHA_INVALID_ARGUMENT, bytes == nullptr ? "bytes is null" : nullptr);
  FMHA_FAIL_AS(FMHA_INVALID_ARGUMENT,
               check_range("direction", direction, FMHA_FORWARD, FMHA_BACKWARD));
  FMHA_FAIL_AS(FMHA_INVALID_ARGUMENT, check_shape(args));
  const Variant* variant;
  Device device;
  if (const fmha_status status = find_kernels(variant, device, *args, direction)) return status;
  *bytes = Plan(*args, direction, *variant, device).workspace_bytes;
  return FMHA_OK;
}

FMHA_PUBLIC fmha_status fmha_forward(const fmha_args* args, void* stream) {
  return fmha::c_api::run(args, FMHA_FORWARD, stream);
}

FMHA_PUBLIC fmha_status fmha_backward(const fmha_args* args, void* stream) {
  return fmha::c_api::run(args, FMHA_BACKWARD, stream);
}

FMHA_PUBLIC const char* fmha_last_error(void) { return fmha::c_api::last_error; }
