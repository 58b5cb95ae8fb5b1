#pragma once

#include "dispatch/value.h"

namespace fusee {

/// For each integer from 0 up to `count`, how many of the `values` are less.
Tensor count_below(const Tensor& values, const Sym& count);
/// For each of `count` items, which of the consecutive runs with these `ends` it is in. The last run takes the rest.
Tensor runs_of(const Sym& count, const Tensor& ends);

}  // namespace fusee
