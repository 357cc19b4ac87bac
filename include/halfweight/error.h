#pragma once

#include <stdexcept>
#include <string_view>

namespace halfweight {

/// The base of every error that the library throws. The message is one line that names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  /// The message without its remedy, for a caller that knows a better one.
  [[nodiscard]] std::string_view cause() const {
    const std::string_view message = what();
    return message.substr(0, message.rfind("; "));
  }
};

/// A bad option or request. The engine is unchanged and can be used further.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The host or the GPU has too little free memory.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// An `EngineLoop` has stopped, and takes no more requests.
class EngineDead : public Error {
 public:
  using Error::Error;
};

}  // namespace halfweight
