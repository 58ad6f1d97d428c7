// Loads compiled kernels and calls them. It knows neither torch nor a GPU runtime, so it survives
// upgrades of both.

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <array>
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

constexpr std::size_t kMaxProblemBytes = 1024;
constexpr std::size_t kMaxBuffers = 48;

class Kernel {
 public:
  // The library is never closed: a captured graph may launch its kernels at any later time.
  Kernel(const std::string& path, const std::string& symbol) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library != nullptr) entry_ = reinterpret_cast<Entry>(dlsym(library, symbol.c_str()));
    if (entry_ == nullptr) throw std::runtime_error(dlerror());
  }

  void launch(std::string_view problem, const py::tuple& buffers, std::uintptr_t stream) const {
    if (problem.size() > kMaxProblemBytes || buffers.size() > kMaxBuffers) {
      throw std::length_error("kernel parameters are larger than the launcher allows");
    }
    alignas(std::max_align_t) char aligned_problem[kMaxProblemBytes];
    std::memcpy(aligned_problem, problem.data(), problem.size());
    std::array<std::uintptr_t, kMaxBuffers> addresses{};
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      addresses[i] = buffers[i].cast<std::uintptr_t>();
    }

    py::gil_scoped_release released;  // A launch blocks while the device's queue is full.
    if (const char* error =
            entry_(aligned_problem, addresses.data(), reinterpret_cast<void*>(stream))) {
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
