// torchao's affine quantisation, in which each block of a tensor has a scale and a zero point.

#include <algorithm>
#include <limits>

#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;
using MaybeInteger = std::optional<int64_t>;

/// A tensor with its dimensions split into blocks and the places within them.
struct Blocks {
  Blocks(const Tensor& x, const Shape& block) {
    require(std::ssize(block) == x.rank(), "its blocks have {} dimensions, and not {}", block.size(), x.rank());
    Shape sizes;
    for (int dim = 0; dim < x.rank(); ++dim) {
      const Sym count = block[dim] == x.size(dim) ? Sym(1) : x.size(dim) / block[dim];
      counts.push_back(count);
      if (count != 1 || block[dim] == 1) sizes.push_back(count);
      if (block[dim] == 1) continue;
      within.push_back(static_cast<int>(sizes.size()));
      sizes.push_back(block[dim]);
    }
    elements = reshape(x, sizes);
  }

  /// One value for each block, to be broadcast over its elements.
  Tensor each(const Tensor& values) const {
    Shape sizes = elements.sizes();
    for (const int dim : within) sizes[dim] = 1;
    return reshape(values, sizes);
  }

  Tensor elements;
  Shape counts;
  Dims within;
};

Tensor quantize(const Tensor& x, const Shape& block, const Tensor& scale, const MaybeTensor& zero_point, DType dtype,
                MaybeInteger lowest, MaybeInteger highest) {
  require<Unsupported>(!is_float(dtype) && zero_point, "it has a kernel only for integers with zero points");
  const Blocks blocks(x, block);
  const Tensor levels = aten("round", aten("mul.Tensor", blocks.elements, aten("reciprocal", blocks.each(scale))));
  const Tensor codes = aten("clamp", aten("add.Tensor", levels, blocks.each(*zero_point)),
                            lowest.value_or(lowest_integer(dtype)), highest.value_or(highest_integer(dtype)));
  return cast(reshape(codes, x.sizes()), dtype);
}

Tensor dequantize(const Tensor& codes, const Shape& block, const Tensor& scale, const MaybeTensor& zero_point, Ignored,
                  Ignored, Ignored, DType dtype) {
  const Blocks blocks(codes, block);
  Tensor levels = cast(blocks.elements, dtype);
  if (zero_point) levels = aten("sub.Tensor", levels, cast(blocks.each(*zero_point), dtype));
  return cast(reshape(aten("mul.Tensor", levels, blocks.each(scale)), codes.sizes()), dtype);
}

double smallest_normal(DType dtype) { return dtype == DType::f16 ? 0x1p-14 : std::numeric_limits<float>::min(); }

Tensors choose_parameters(const Tensor& x, const std::string& mapping, const Shape& block, DType dtype,
                          MaybeInteger given_lowest, MaybeInteger given_highest, std::optional<double> least_scale,
                          std::optional<DType> scale_dtype, std::optional<DType> zero_point_dtype, bool keeps_dims) {
  require<Unsupported>(!is_float(dtype), "it has a kernel only for integers");
  const int64_t lowest = given_lowest.value_or(lowest_integer(dtype));
  const int64_t highest = given_highest.value_or(highest_integer(dtype));
  const Blocks blocks(x, block);
  const Tensor below = aten("clamp_max", aten("amin", blocks.elements, blocks.within), 0);
  const Tensor above = aten("clamp_min", aten("amax", blocks.elements, blocks.within), 0);
  const auto per_level = [](const Tensor& span, int64_t levels, double share = 1) {
    return aten("div.Tensor", span, static_cast<double>(levels) * share);
  };
  const bool is_asymmetric = mapping == "ASYMMETRIC";
  const Tensor step = is_asymmetric ? per_level(aten("sub.Tensor", above, below), highest - lowest)
                      : mapping == "SYMMETRIC"
                          ? per_level(aten("maximum", aten("neg", below), above), highest - lowest, 0.5)
                          : aten("maximum", per_level(below, lowest), per_level(above, highest));
  const Tensor scale = aten("clamp_min", step, least_scale.value_or(smallest_normal(x.dtype())));
  const Tensor zero_point =
      is_asymmetric
          ? aten("clamp", aten("rsub.Scalar", aten("round", aten("div.Tensor", below, scale)), lowest), lowest, highest)
          : full(scale.type, (highest + lowest + 1) / 2);
  const Shape sizes = keeps_dims ? blocks.counts : scale.sizes();
  return {cast(reshape(scale, sizes), scale_dtype.value_or(x.dtype())),
          cast(reshape(zero_point, sizes), zero_point_dtype.value_or(is_asymmetric ? DType::i32 : x.dtype()))};
}

}  // namespace

void define_torchao_composites(Registry& ops) {
  ops.composite(
      "torchao::quantize_affine(Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point, "
      "ScalarType output_dtype, int? quant_min=None, int? quant_max=None) -> Tensor",
      quantize);
  ops.composite(
      "torchao::dequantize_affine(Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point, "
      "ScalarType input_dtype, Scalar? quant_min=None, Scalar? quant_max=None, ScalarType output_dtype=6) -> Tensor",
      dequantize);
  ops.composite(
      "torchao::choose_qparams_affine(Tensor input, str mapping_type, SymInt[] block_size, ScalarType target_dtype, "
      "int? quant_min=None, int? quant_max=None, float? eps=None, ScalarType? scale_dtype=None, "
      "ScalarType? zero_point_dtype=None, bool keepdim=False) -> (Tensor, Tensor)",
      choose_parameters);
}

}  // namespace fusee
