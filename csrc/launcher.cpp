// Loads compiled kernels and calls them. It knows neither torch nor a GPU runtime, so it survives
// upgrades of both.

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace py = pybind11;

namespace {

// Every entry point takes a plain struct of sizes, a struct of device pointers and a stream. It
// returns null, or a message that says what failed.
using Entry = const char* (*)(const void* problem, const void* buffers, void* stream);

// A copy of a struct's bytes, aligned as C expects. Fields past its end are zero.
struct alignas(std::max_align_t) Struct {
  char bytes[1024] = {};

  explicit Struct(std::string_view given) {
    if (given.size() > sizeof(bytes)) {
      throw std::length_error("kernel parameters are larger than the launcher allows");
    }
    std::memcpy(bytes, given.data(), given.size());
  }
};

class Kernel {
 public:
  // The library is never closed: a captured graph may launch its kernels at any later time.
  Kernel(const std::string& path, const std::string& symbol) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library != nullptr) entry_ = reinterpret_cast<Entry>(dlsym(library, symbol.c_str()));
    if (entry_ == nullptr) throw std::runtime_error(dlerror());
  }

  void launch(std::string_view problem, std::string_view buffers, std::uintptr_t stream) const {
    const Struct sizes(problem), pointers(buffers);
    py::gil_scoped_release released;  // A launch blocks while the device's queue is full.
    if (const char* error = entry_(&sizes, &pointers, reinterpret_cast<void*>(stream))) {
      throw std::runtime_error(error);
    }
  }

 private:
  Entry entry_ = nullptr;
};

}  // namespace

PYBIND11_MODULE(_launcher, module) {
  py::class_<Kernel>(module, "Kernel")
      .def(py::init<const std::string&, const std::string&>())
      .def("launch", &Kernel::launch);
}
