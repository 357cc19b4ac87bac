#pragma once

#include <stdexcept>

namespace halfweight {

/// Every failure that the library reports. The message is one line that names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad option or request. The engine is unchanged and can be used further.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// An `EngineLoop` has stopped, and takes no more requests.
class EngineDead : public Error {
 public:
  using Error::Error;
};

}  // namespace halfweight
