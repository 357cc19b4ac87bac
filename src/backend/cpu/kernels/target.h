// Compiles the functions that are defined between the two macros for the given x86 features.
#pragma once

#define HALFWEIGHT_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define HALFWEIGHT_BEGIN_TARGET(features) \
  HALFWEIGHT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HALFWEIGHT_END_TARGET HALFWEIGHT_PRAGMA(clang attribute pop)
#else
#define HALFWEIGHT_BEGIN_TARGET(features) HALFWEIGHT_PRAGMA(GCC push_options) HALFWEIGHT_PRAGMA(GCC target(features))
#define HALFWEIGHT_END_TARGET HALFWEIGHT_PRAGMA(GCC pop_options)
#endif
