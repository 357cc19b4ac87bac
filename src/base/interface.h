#pragma once

namespace halfweight {

/// The base of a class that is never copied or moved, such as a guard or the owner of a thread.
class Immovable {
 public:
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

/// The base of a class with virtual methods.
class Interface : Immovable {
 public:
  virtual ~Interface() = default;
};

}  // namespace halfweight
