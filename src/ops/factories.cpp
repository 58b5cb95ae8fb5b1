// Operators that make or fill tensors. Values have no strides, so layouts and memory formats play no part.

#include <cmath>
#include <numbers>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeDType = std::optional<DType>;

constexpr std::string_view options =
    "*, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None";

std::string schema(std::string_view name, std::string_view arguments, bool takes_memory_format = false) {
  return fmt::format("aten::{}({}, {}{}) -> Tensor", name, arguments, options,
                     takes_memory_format ? ", MemoryFormat? memory_format=None" : "");
}

double real_value(const Operand& number) {
  if (number.tensor() != nullptr) fail<NeedsNumber>("a range needs bounds that are known while tracing");
  const std::optional<Sym> integer = number.integer();
  return integer ? static_cast<double>(specialize(*integer)) : *number.constant();
}

Tensor sequence(const Tensor& steps, const Operand& start, const Operand& step) {
  return start.constant() == 0 ? scaled(steps, step) : scaled(steps, step) + start;
}

Tensor arange(const Operand& start, const Operand& end, const Operand& step, MaybeDType dtype) {
  if (start.integer() && end.integer() && step.integer()) {
    const Sym distance = *end.integer() - *start.integer();
    const Sym count =
        is_at_most(0, *step.integer()) ? ceil_div(distance, *step.integer()) : ceil_div(-distance, -*step.integer());
    require(assume_at_most(0, count), "a range's step leads away from its end");
    return cast(sequence(iota(count), start, step), dtype.value_or(DType::i64));
  }
  require<Unsupported>(is_float(dtype.value_or(default_float())), "a range of integers needs integer bounds");
  const double count = std::ceil((real_value(end) - real_value(start)) / real_value(step));
  require(count >= 0 && count < 0x1p62, "a range cannot have {} elements", count);
  return cast(sequence(cast(iota(static_cast<int64_t>(count)), DType::f64), start, step),
              dtype.value_or(default_float()));
}

/// `count` numbers from `start` to `end`, which are of rank 0 and of the dtype to compute in.
Tensor spaced(const Tensor& start, const Tensor& end, const Sym& count) {
  const Type type{start.dtype(), {count}};
  if (is_at_most(count, 1)) return full(type, start);
  const Tensor steps = iota(count);
  const Tensor step = (full(type, end) - start) / (count - 1);
  // Each half counts from its own end, so that both ends are exact.
  return where(less(steps, count / 2), start + step * cast(steps, type.dtype),
               end - step * cast((count - 1) - steps, type.dtype));
}

Tensor linspace(const Operand& start, const Operand& end, const Sym& count, MaybeDType wanted) {
  const DType dtype = wanted.value_or(default_float());
  require<Unsupported>(dtype != DType::boolean, "bools are not spaced evenly");
  const auto bound = [&](const Operand& value) {
    return cast(full({dtype, {}}, fitting(value, dtype)), is_float(dtype) ? compute_type(dtype) : DType::f64);
  };
  return cast(spaced(bound(start), bound(end), count), dtype);
}

Tensor logspace(const Operand& start, const Operand& end, const Sym& count, double base, MaybeDType wanted) {
  const DType dtype = wanted.value_or(default_float());
  require<Unsupported>(is_float(dtype), "only floating point is spaced by powers");
  const auto bound = [&](const Operand& value) { return cast(full({dtype, {}}, value), DType::f64); };
  return cast(libm("pow", base, spaced(bound(start), bound(end), count)), dtype);
}

/// A raised cosine, which is `edge` at its ends and 1 in the middle.
Tensor cosine_window(const Sym& length, bool periodic, double edge, MaybeDType wanted) {
  const DType dtype = wanted.value_or(default_float());
  require<Unsupported>(is_float(dtype), "a window is of floating point");
  if (is_at_most(length, 1)) return full({dtype, {length}}, 1);
  const Tensor turns = cast(iota(length), compute_type(dtype)) / (periodic ? length : length - 1);
  return cast((1 + edge) / 2 - (1 - edge) / 2 * libm("cos", turns * (2 * std::numbers::pi)), dtype);
}

/// The rows, and then the columns, of a triangle's elements.
template <bool is_upper>
Tensor triangle_indices(int64_t rows, int64_t columns, int64_t offset, MaybeDType dtype) {
  constexpr int64_t largest_constant = int64_t{1} << 20;
  require<Unsupported>(rows >= 0 && columns >= 0 && rows <= largest_constant / std::max<int64_t>(columns, 1),
                       "the triangle is too large to be a constant");
  std::vector<int64_t> pairs;
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column)
      if (is_upper ? column - row >= offset : column - row <= offset) pairs.insert(pairs.end(), {row, column});
  const std::string bytes(reinterpret_cast<const char*>(pairs.data()), pairs.size() * sizeof(int64_t));
  const Tensor table = call_primitive(Prim::constant, {}, {DType::i64, Shape{std::ssize(pairs) / 2, 2}, bytes});
  return cast(transpose(table, 0, 1), dtype.value_or(DType::i64));
}

Tensor eye(const Sym& rows, const Sym& columns, MaybeDType dtype) {
  return cast(equal(positions({rows, columns}, 0), positions({rows, columns}, 1)), dtype.value_or(default_float()));
}

Tensor filled(const Type& type, const Operand& value) { return full(type, fitting(value, type.dtype)); }
Tensor fill(const Tensor& x, const Operand& value) { return filled(x.type, value); }

/// `zeros`, `ones` and `empty`, each in three forms.
void define_constant(Registry& ops, const std::string& name, int value) {
  const bool is_empty = name == "empty";
  ops.composite(
      schema(is_empty ? "empty.memory_format" : name, "SymInt[] size", is_empty),
      [value](const Shape& sizes, MaybeDType dtype) { return full({dtype.value_or(default_float()), sizes}, value); });
  ops.composite(schema(name + "_like", "Tensor self", true), [value](const Tensor& x, MaybeDType dtype) {
    return full({dtype.value_or(x.dtype()), x.sizes()}, value);
  });
  ops.composite(schema("new_" + name, "Tensor self, SymInt[] size"),
                [value](const Tensor& x, const Shape& sizes, MaybeDType dtype) {
                  return full({dtype.value_or(x.dtype()), sizes}, value);
                });
}

void define_spaced(Registry& ops) {
  for (const auto& [overload, bounds] : {std::pair{"", "Scalar start, Scalar end"},
                                         {".Tensor_Tensor", "Tensor start, Tensor end"},
                                         {".Tensor_Scalar", "Tensor start, Scalar end"},
                                         {".Scalar_Tensor", "Scalar start, Tensor end"}}) {
    ops.composite(schema(fmt::format("linspace{}", overload), fmt::format("{}, int steps", bounds)), linspace);
    ops.composite(schema(fmt::format("logspace{}", overload), fmt::format("{}, int steps, float base=10.", bounds)),
                  logspace);
  }
}

void define_window(Registry& ops, const std::string& name, double edge) {
  ops.composite(schema(name, "int window_length"),
                [edge](const Sym& length, MaybeDType dtype) { return cosine_window(length, true, edge, dtype); });
  ops.composite(schema(name + ".periodic", "int window_length, bool periodic"),
                [edge](const Sym& length, bool periodic, MaybeDType dtype) {
                  return cosine_window(length, periodic, edge, dtype);
                });
}

}  // namespace

void define_factories(Registry& ops) {
  define_constant(ops, "zeros", 0);
  define_constant(ops, "ones", 1);
  define_constant(ops, "empty", 0);
  for (const std::string& laid_out : {schema("empty_strided", "SymInt[] size, SymInt[] stride"),
                                      schema("empty_permuted", "SymInt[] size, int[] physical_layout")})
    ops.composite(laid_out, [](const Shape& sizes, Ignored, MaybeDType dtype) {
      return full({dtype.value_or(default_float()), sizes}, 0);
    });
  ops.composite(schema("new_empty_strided", "Tensor self, SymInt[] size, SymInt[] stride"),
                [](const Tensor& x, const Shape& sizes, Ignored, MaybeDType dtype) {
                  return full({dtype.value_or(x.dtype()), sizes}, 0);
                });
  ops.composite(schema("full", "SymInt[] size, Scalar fill_value"),
                [](const Shape& sizes, const Operand& value, MaybeDType dtype) {
                  return filled({dtype.value_or(result_type({value})), sizes}, value);
                });
  ops.composite(schema("full_like", "Tensor self, Scalar fill_value", true),
                [](const Tensor& x, const Operand& value, MaybeDType dtype) {
                  return filled({dtype.value_or(x.dtype()), x.sizes()}, value);
                });
  ops.composite(schema("new_full", "Tensor self, SymInt[] size, Scalar fill_value"),
                [](const Tensor& x, const Shape& sizes, const Operand& value, MaybeDType dtype) {
                  return filled({dtype.value_or(x.dtype()), sizes}, value);
                });
  ops.composite(schema("scalar_tensor", "Scalar s"), [](const Operand& value, MaybeDType dtype) {
    return full({dtype.value_or(default_float()), {}}, value);
  });

  ops.composite(schema("arange", "Scalar end"),
                [](const Operand& end, MaybeDType dtype) { return arange(0, end, 1, dtype); });
  ops.composite(
      schema("arange.start", "Scalar start, Scalar end"),
      [](const Operand& start, const Operand& end, MaybeDType dtype) { return arange(start, end, 1, dtype); });
  ops.composite(schema("arange.start_step", "Scalar start, Scalar end, Scalar step=1"), arange);
  define_spaced(ops);
  define_window(ops, "hann_window", 0);
  define_window(ops, "hamming_window", 0.08);
  constexpr std::string_view triangle =
      "_indices(int row, int col, int offset=0, *, ScalarType? dtype=4, Layout? layout=None, Device? device=None, "
      "bool? pin_memory=None) -> Tensor";
  ops.composite(fmt::format("aten::tril{}", triangle), triangle_indices<false>);
  ops.composite(fmt::format("aten::triu{}", triangle), triangle_indices<true>);
  ops.composite(schema("eye", "SymInt n"), [](const Sym& size, MaybeDType dtype) { return eye(size, size, dtype); });
  ops.composite(schema("eye.m", "SymInt n, SymInt m"), eye);

  ops.composite("aten::fill.Scalar(Tensor self, Scalar value) -> Tensor", fill);
  ops.composite("aten::fill.Tensor(Tensor self, Tensor value) -> Tensor", fill);
  ops.composite("aten::zero_(Tensor(a!) self) -> Tensor(a!)", [](const Tensor& x) { return fill(x, 0); });
  ops.composite("aten::copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor", fill);
  ops.composite("aten::copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)", fill);
}

}  // namespace fusee
