// What one build of the library holds. fmha/backends/cutlass/_c_library.py generates its
// definition.
#pragma once

#include "cuda/common/entry.cuh"
#include "include/fmha.h"
#include "include/fmha_params.h"

namespace fmha::c_api {

using Launcher = const char*(const fmha_problem*, const fmha_buffers*, void* stream);

// Each serves the calls of those before it too.
enum Generality { kBandOnly, kMask, kBias };

struct Variant {
  int dtype;
  int key_dim, value_dim;  // The largest that it takes.
  bool dropout;
  Generality generality;
  int owned_rows;  // By one block of the backward.
  int slice;       // Of the wide backward; 0 for the one that sums dQ in the workspace.
  Launcher* forward;
  Launcher* backward;  // May be null.
};

struct Library {
  int major, minor;
  int shared_bytes;
  const Variant* variants;  // Cheapest first.
  int count;
};

extern const Library kLibrary;

inline Error find_variant(const Variant*& found, const fmha_args& args, fmha_direction direction) {
  // Plain scores are masked and compared before they are scaled.
  const Generality needed =
      args.bias.data || args.scale <= 0 ? kBias : (args.mask.data ? kMask : kBandOnly);
  for (found = kLibrary.variants; found != kLibrary.variants + kLibrary.count; ++found) {
    if (found->dtype == args.dtype && found->key_dim >= args.key_dim &&
        found->value_dim >= args.value_dim && found->dropout == (args.dropout > 0) &&
        found->generality >= needed && (direction == FMHA_FORWARD || found->backward)) {
      return nullptr;
    }
  }
  const char* const dtypes[] = {"", "float16", "bfloat16", "float32"};
  const char* const extras[] = {"", ", a mask", ", a bias or a scale that is not positive"};
  return fail("the library has no %s for %s, head size %d/%d%s%s; add it with python -m fmha build",
              direction == FMHA_FORWARD ? "forward" : "backward", dtypes[args.dtype], args.key_dim,
              args.value_dim, extras[needed], args.dropout > 0 ? ", dropout" : "");
}

struct Device {
  int index, major, minor, shared_bytes, multiprocessors;

  Error read_current() {
    FMHA_TRY(check(cudaGetDevice(&index), "finding the current device"));
    const auto read = [&](int& value, cudaDeviceAttr attribute) {
      return check(cudaDeviceGetAttribute(&value, attribute, index), "describing the device");
    };
    FMHA_TRY(read(major, cudaDevAttrComputeCapabilityMajor));
    FMHA_TRY(read(minor, cudaDevAttrComputeCapabilityMinor));
    FMHA_TRY(read(shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin));
    return read(multiprocessors, cudaDevAttrMultiProcessorCount);
  }

  Error check_fits_library() const {
    if (major == kLibrary.major && minor >= kLibrary.minor &&
        shared_bytes >= kLibrary.shared_bytes) {
      return nullptr;
    }
    return fail("the GPU is sm%d%d and the library is for sm%d%d; build it with --target sm%d%d",
                major, minor, kLibrary.major, kLibrary.minor, major, minor);
  }
};

}  // namespace fmha::c_api
