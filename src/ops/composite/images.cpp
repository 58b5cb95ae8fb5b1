// Composites for convolution, pooling and resampling.

#include "core/join.h"
#include "ops/composite/composites.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// One entry stands for all dimensions.
Shape for_each_dim(Shape list, int spatial) {
  if (list.size() == 1) list.resize(spatial, Sym(list[0]));
  require(std::ssize(list) == spatial, "a convolution needs {} entries in each list", spatial);
  return list;
}

Tensor convolve(const Tensor& x, const Tensor& weight, Any bias, const Shape& stride, const Shape& padding,
                const Shape& dilation, Any groups, const std::optional<Shape>& output_padding = std::nullopt) {
  const int spatial = weight.rank() - 2;
  require(spatial > 0 && (x.rank() == spatial + 1 || x.rank() == spatial + 2),
          "a convolution has operands of wrong ranks");
  const bool lacks_batch = x.rank() == spatial + 1;
  const Tensor result =
      aten("convolution", lacks_batch ? unsqueeze(x, 0) : x, weight, bias, for_each_dim(stride, spatial),
           for_each_dim(padding, spatial), for_each_dim(dilation, spatial), output_padding.has_value(),
           for_each_dim(output_padding.value_or(Shape{0}), spatial), groups);
  return lacks_batch ? squeeze(result, {0}) : result;
}

Tensor convolve_in_mode(Tensor x, const Tensor& weight, Any bias, const Shape& stride, const std::string& mode,
                        const Shape& dilation, Any groups) {
  const int spatial = weight.rank() - 2;
  for (int dim = -spatial; mode == "same" && dim < 0; ++dim) {
    const Sym total = for_each_dim(dilation, spatial)[dim + spatial] * (weight.size(dim) - 1);
    x = pad(x, wrap_dim(dim, x.rank()), total / 2, total - total / 2, 0);
  }
  return convolve(x, weight, bias, stride, {0}, dilation, groups);
}

void define_convolutions(Registry& ops, int n) {
  const auto list = [&](int value) {
    return fmt::format("[{}]", join(Dims(n, value), [](int item) { return std::to_string(item); }));
  };
  const std::string start =
      fmt::format("(Tensor input, Tensor weight, Tensor? bias=None, SymInt[{}] stride={}", n, list(1));
  const std::string padding = fmt::format("SymInt[{}] padding={}", n, list(0));
  const std::string dilation = fmt::format("SymInt[{}] dilation={}", n, list(1));
  ops.composite(fmt::format("aten::conv{}d{}, {}, {}, SymInt groups=1) -> Tensor", n, start, padding, dilation),
                [](const Tensor& x, const Tensor& weight, Any bias, const Shape& stride, const Shape& margin,
                   const Shape& gaps, Any groups) { return convolve(x, weight, bias, stride, margin, gaps, groups); });
  ops.composite(fmt::format(R"(aten::conv{}d.padding{}, str padding="valid", {}, SymInt groups=1) -> Tensor)", n, start,
                            dilation),
                convolve_in_mode);
  ops.composite(
      fmt::format("aten::conv_transpose{}d{}{}, {}, SymInt[{}] output_padding={}, SymInt groups=1, {}) -> Tensor", n,
                  n > 1 ? ".input" : "", start, padding, n, list(0), dilation),
      [](const Tensor& x, const Tensor& weight, Any bias, const Shape& stride, const Shape& margin, const Shape& extra,
         Any groups, const Shape& gaps) { return convolve(x, weight, bias, stride, margin, gaps, groups, extra); });
}

/// Runs the 2-d form on images of one row.
void define_on_one_row(Registry& ops, std::string_view schema, std::string on_images) {
  ops.implement(ops.define(schema), Key::composite, [=](const Operator& op, KeySet, Stack& arguments) {
    arguments[0] = unsqueeze(unbox<Tensor>(arguments[0]), -2);
    for (size_t i = 1; i < arguments.size(); ++i)
      if (auto* list = std::get_if<Value::List>(&arguments[i].held); list != nullptr && !list->empty())
        list->insert(list->begin(), op.schema().arguments[i].name == "padding" ? 0 : 1);
    Tensors results = tensors_in(call_aten(on_images, arguments));
    results.resize(op.schema().results.size());
    for (Tensor& result : results) result = squeeze(result, {result.rank() - 2});
    return op.schema().packed(std::move(results));
  });
}

void define_pooling(Registry& ops) {
  constexpr std::string_view window = "(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], ";
  constexpr std::string_view for_max = "int[1] dilation=[1], bool ceil_mode=False)";
  define_on_one_row(ops, fmt::format("aten::max_pool1d{}{} -> Tensor", window, for_max), "max_pool2d_with_indices");
  define_on_one_row(ops, fmt::format("aten::max_pool1d_with_indices{}{} -> (Tensor, Tensor)", window, for_max),
                    "max_pool2d_with_indices");
  define_on_one_row(
      ops, fmt::format("aten::avg_pool1d{}bool ceil_mode=False, bool count_include_pad=True) -> Tensor", window),
      "avg_pool2d");
  define_on_one_row(ops, "aten::adaptive_avg_pool1d(Tensor self, int[1] output_size) -> Tensor", "adaptive_avg_pool2d");
  define_on_one_row(ops, "aten::adaptive_max_pool1d(Tensor self, int[1] output_size) -> (Tensor, Tensor)",
                    "adaptive_max_pool2d");
  for (const int n : {2, 3}) {
    ops.composite(fmt::format("aten::max_pool{0}d(Tensor self, int[{0}] kernel_size, int[{0}] stride=[], int[{0}] "
                              "padding=0, int[{0}] dilation=1, bool ceil_mode=False) -> Tensor",
                              n),
                  [n](Any x, Any size, Any stride, Any padding, Any dilation, Any rounds_up) {
                    return aten(fmt::format("max_pool{}d_with_indices", n), x, size, stride, padding, dilation,
                                rounds_up);
                  });
    ops.composite(fmt::format("aten::adaptive_avg_pool{0}d(Tensor self, SymInt[{0}] output_size) -> Tensor", n),
                  [n](const Tensor& x, const Shape& sizes) {
                    if (sizes != Shape(n, 1)) return aten(fmt::format("_adaptive_avg_pool{}d", n), x, sizes);
                    return aten("mean.dim", x, n == 2 ? Dims{-1, -2} : Dims{-1, -2, -3}, true);
                  });
  }
}

}  // namespace

void define_image_composites(Registry& ops) {
  define_pooling(ops);
  for (const int n : {1, 2, 3}) define_convolutions(ops, n);
  ops.composite(
      "aten::grid_sampler(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> "
      "Tensor",
      [](const Tensor& x, Any grid, Any mode, Any outside, Any aligns) {
        return aten(x.rank() == 4 ? "grid_sampler_2d" : "grid_sampler_3d", x, grid, mode, outside, aligns);
      });
}

}  // namespace fusee
