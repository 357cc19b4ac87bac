#pragma once

#include <string>

namespace halfweight::gpu {

/// One of the vendor's libraries, loaded at first use: they are large, and a process that never needs one should
/// neither pay for it nor have to install it. It stays loaded until the process ends.
class Library {
 public:
  /// Looks for lib`stem`.so.`version` where the system does, and then in the toolkit of the build. `title` names it in
  /// messages, and `out_of_memory` is the status with which it reports a failed allocation.
  Library(const char* title, const char* stem, int version, int out_of_memory);

  [[nodiscard]] bool available() const { return handle_ != nullptr; }

  /// Throws if the library or the function is missing.
  template <typename Function>
  [[nodiscard]] Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

  /// Also throws unless the function returns 0.
  template <typename Function, typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check_status(name, static_cast<int>(find<Function>(name)(arguments...)));
  }

 private:
  [[nodiscard]] void* address_of(const char* name) const;
  void check_status(const char* name, int status) const;

  const char* title_;
  int out_of_memory_;
  void* handle_;
  std::string failure_;
};

/// For a function that is declared under its exported name.
#define HALFWEIGHT_FIND(library, function) (library).find<decltype(function)>(#function)
#define HALFWEIGHT_CALL(library, function, ...) (library).call<decltype(function)>(#function, __VA_ARGS__)

}  // namespace halfweight::gpu
