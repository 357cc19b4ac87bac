#include "backend/gpu/runtime/library.h"

#include <dlfcn.h>

#include "backend/gpu/runtime/cuda.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

#ifdef HALFWEIGHT_HIP
constexpr const char* kToolkit = "ROCm 5.7 or newer";
#else
constexpr const char* kToolkit = "the CUDA toolkit";
#endif

}  // namespace

Library::Library(const char* title, const char* stem, int version, int out_of_memory)
    : title_(title), out_of_memory_(out_of_memory) {
  const std::string name = text("lib", stem, ".so.", version);
  handle_ = dlopen(name.c_str(), RTLD_NOW);
  if (available()) return;
  failure_ = dlerror();
  handle_ = dlopen(text(HALFWEIGHT_GPU_LIBRARY_DIR, "/", name).c_str(), RTLD_NOW);
}

void* Library::address_of(const char* name) const {
  if (!available()) {
    throw Error(text("cannot load ", title_, " (", failure_, "); install ", kToolkit,
                     ", and add its library folder to LD_LIBRARY_PATH"));
  }
  void* const address = dlsym(handle_, name);
  if (address == nullptr) throw Error(text(title_, " lacks ", name, "; reinstall ", kToolkit));
  return address;
}

void Library::check_status(const char* name, int status) const {
  if (status == out_of_memory_) check(cudaErrorMemoryAllocation, text("running ", title_).c_str());
  if (status != 0) throw Error(text("the GPU failed in ", name, " with status ", status));
}

}  // namespace halfweight::gpu
