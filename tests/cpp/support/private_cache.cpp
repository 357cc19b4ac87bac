// Linked into every test program, so that none reads or writes the user's cache.
#include <cstdlib>

#include "support/temp_folder.h"

namespace halfweight::test {
namespace {

const TempFolder kCache;
[[maybe_unused]] const int kStatus = setenv("XDG_CACHE_HOME", kCache.path().c_str(), 1);

}  // namespace
}  // namespace halfweight::test
