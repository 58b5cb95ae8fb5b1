#include "ops/iteration.h"

#include "dispatch/control_flow.h"
#include "ops/shapes.h"

namespace fusee {

Tensors iterate(const Sym& count, Tensors state, bool descends,
                FunctionRef<Tensors(const Operand&, const Tensors&)> step) {
  // That covers the matrices of geometry.
  constexpr int64_t most_unrolled = 4;
  if (count.is_constant() && count.constant() <= most_unrolled) {
    for (int64_t k = 0; k < count.constant(); ++k) state = step(descends ? count - 1 - k : k, state);
    return state;
  }
  return scan(count, state, {iota(count)}, descends,
              [&](const Tensors& carried, const Tensors& numbers) { return ScanResults{step(numbers[0], carried)}; })
      .carried;
}

Tensor slice_at(const Tensor& x, int dim, const Operand& number) {
  return number.tensor() != nullptr ? take(x, dim, at_least_1d(*number.tensor())) : slice(x, dim, *number.integer(), 1);
}

}  // namespace fusee
