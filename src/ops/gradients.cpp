// The backward operators that a graph holds when a model differentiates by hand, or with `torch.func`.

#include "ops/gradients.h"

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor of_softmax(const Tensor& gradient, const Tensor& output, int dim, DType dtype) {
  const Tensor shares = widen(at_least_1d(output));
  const Tensor given = full(shares.type, gradient);
  const Tensor result = shares * (given - reduce(given * shares, {wrap_dim(dim, output.rank())}, "sum"));
  return cast(reshape(result, output.sizes()), dtype);
}

Tensor of_dropout(const Tensor& gradient, const Tensor& mask, double scale) {
  const DType dtype = floating(result_type({gradient, mask}));
  const Tensors operands = promoted({gradient, mask}, dtype);
  return cast(operands[0] * operands[1] * scale, dtype);
}

/// Adds each gradient to the pixel that its maximum came from.
Tensor of_max_pool(const Tensor& gradient, const Tensor& x, Ignored, Ignored, Ignored, Ignored, Ignored,
                   const Tensor& places) {
  require(x.rank() >= 2, "pooling needs images");
  const Sym planes = product(std::span(x.sizes()).first(x.rank() - 2));
  const Shape pooled{planes, gradient.size(-2) * gradient.size(-1)};
  const Tensor zeros = full({compute_type(x.dtype()), {planes, x.size(-2) * x.size(-1)}}, 0);
  const Tensor sums =
      operators().at("aten::scatter_add").call(zeros, 1, reshape(places, pooled), reshape(widen(gradient), pooled));
  return cast(reshape(sums, x.sizes()), x.dtype());
}

}  // namespace

void define_gradients(Registry& ops) {
  ops.composite(
      "aten::_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
      of_softmax);
  ops.composite("aten::native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor", of_dropout);
  ops.composite(
      "aten::max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, "
      "int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor",
      of_max_pool);
}

}  // namespace fusee
