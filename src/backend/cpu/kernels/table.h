#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/elementwise.h"
#include "backend/cpu/kernels/linear.h"

namespace halfweight::cpu {

template <typename Isa>
inline constexpr Kernels kKernelsOf = {.multiply = multiply<Isa>,
                                       .split = split<Isa>,
                                       .attend = attend<Isa>,
                                       .activate = activate<Isa>,
                                       .soft_cap = soft_cap<Isa>,
                                       .sum_of_squares = sum_of_squares<Isa>,
                                       .narrow = narrow<Isa>};

}  // namespace halfweight::cpu
