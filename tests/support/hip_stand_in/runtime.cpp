// The few entry points of the HIP runtime that our libraries call. Launches go to a callback.

#include <cstddef>
#include <map>
#include <string>

struct dim3 {
  unsigned x, y, z;
};

using Observer = int (*)(const char* kernel, const dim3* grid, const dim3* block,
                         const void* parameter, size_t shared_bytes, void* stream, int device);

namespace {
Observer observer;
int current_device;
auto& kernels = *new std::map<const void*, std::string>;
}  // namespace

extern "C" {

char __hip_fatbin[8];  // A library that was compiled for the host alone refers to this.

void observe(Observer callback) { observer = callback; }

void* __hipRegisterFatBinary(void* binary) { return binary; }
void __hipUnregisterFatBinary(void*) {}
void __hipRegisterFunction(void*, const void* handle, const char* name, ...) {
  kernels[handle] = name;
}
int __hipPopCallConfiguration(...) { return 1; }

int hipGetDevice(int* device) {
  *device = current_device;
  return 0;
}

int hipSetDevice(int device) {
  current_device = device;
  return 0;
}

const char* hipGetErrorString(int) { return "the stand-in refused"; }

int hipLaunchKernel(const void* handle, dim3 grid, dim3 block, void** parameters,
                    size_t shared_bytes, void* stream) {
  return observer(kernels.at(handle).c_str(), &grid, &block, parameters[0], shared_bytes, stream,
                  current_device);
}
}
