#include "dispatch/recording.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "dispatch/alias.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/trace.h"
#include "ops/interpolation.h"
#include "ops/numbers/numbers.h"
#include "ops/operators.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using TensorWithStrides = std::pair<Tensor, Shape>;
using TypeWithStrides = std::tuple<DType, Shape, std::optional<Shape>>;

Value from_python(nb::handle object) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<const Tensor&>(object);
  if (object.is_none()) return {};
  if (nb::isinstance<nb::bool_>(object)) return object.is(nb::bool_(true));
  if (int64_t integer = 0; nb::isinstance<nb::int_>(object) && nb::try_cast(object, integer)) return integer;
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  if (PyComplex_Check(object.ptr()))
    return complex_number(PyComplex_RealAsDouble(object.ptr()), PyComplex_ImagAsDouble(object.ptr()));
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (nb::isinstance<Sym>(object)) return nb::cast<const Sym&>(object);
  if (nb::isinstance<nb::list>(object)) {
    Value::List items;
    for (const nb::handle item : nb::borrow<nb::list>(object)) items.push_back(from_python(item));
    return items;
  }
  if (DType dtype{}; nb::try_cast(object, dtype, false)) return dtype;
  fail<Unsupported>("the argument {} has no counterpart in a graph", nb::repr(object).c_str());
}

Tensors call(Recording& recording, const Operator& op, const nb::list& positional, const nb::dict& named) {
  Keywords keywords;
  for (const auto [name, value] : named) keywords.emplace_back(nb::cast<std::string>(name), from_python(value));
  Value results = recording.call(op, std::get<Value::List>(from_python(positional).held), std::move(keywords));
  Tensors tensors;
  for_each_tensor(results, [&](Tensor& tensor) { tensors.push_back(std::move(tensor)); });
  return tensors;
}

std::vector<StridedTensor> strided(const std::vector<TensorWithStrides>& pairs) {
  std::vector<StridedTensor> tensors;
  tensors.reserve(pairs.size());
  for (const auto& [tensor, strides] : pairs) tensors.push_back({tensor, strides});
  return tensors;
}

Tensors call_out(Recording& recording, int id, const std::string& name, const std::vector<TensorWithStrides>& operands,
                 const Shape& integers, const std::vector<TypeWithStrides>& results) {
  std::vector<StridedType> types;
  types.reserve(results.size());
  for (const auto& [dtype, sizes, strides] : results)
    types.push_back({{dtype, sizes}, strides.value_or(contiguous_strides(sizes))});
  return recording.call_out(id, name, strided(operands), integers, types);
}

FinishedGraph finish(Recording& recording, const std::vector<TensorWithStrides>& outputs) {
  return {std::make_shared<const Graph>(recording.finish(strided(outputs)))};
}

/// Null for one that only Python serves.
const Operator* traceable_operator(const std::string& name) {
  const Operator* op = operators().find(name);
  return op != nullptr && op->choose(Key::trace).registration ? op : nullptr;
}

void bind_values(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (auto dtype = DType::boolean; dtype <= DType::c128; dtype = static_cast<DType>(static_cast<int>(dtype) + 1))
    dtypes.value(std::string(name_of(dtype)).c_str(), dtype);

  nb::class_<Sym>(module, "Sym")
      .def(nb::init_implicit<int64_t>())
      .def("__add__", [](const Sym& a, const Sym& b) { return a + b; })
      .def("__sub__", [](const Sym& a, const Sym& b) { return a - b; })
      .def("__mul__", [](const Sym& a, const Sym& b) { return a * b; })
      .def("__repr__", [](const Sym& size) { return size.str(); });

  // Every tensor that reaches Python has the Functionalize key, and so an alias.
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("example_sizes",
                   [](const Tensor& tensor) {
                     nb::list hints;
                     for (const Sym& size : tensor.sizes()) hints.append(size.hint());
                     return hints;
                   })
      .def_prop_ro("storage",
                   [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.alias->storage.get()); })
      .def_prop_ro("is_invertible", [](const Tensor& tensor) { return tensor.alias->is_invertible(); })
      .def_prop_ro("covers_storage", [](const Tensor& tensor) { return tensor.alias->covers_storage(); })
      .def("set_storage_strides",
           [](const Tensor& tensor, const Shape& strides) { tensor.alias->storage->strides = strides; });
}

/// Each function records its guards, and any arithmetic on tensors, in the recording that it is given.
void bind_numbers(nb::module_& module) {
  nb::class_<Number>(module, "Number")
      .def(nb::init<Sym>(), nb::arg("integer").noconvert())
      .def(nb::init<double>())
      .def("integer", integer_of)
      .def("margin", margin_of);
  module.def("number_in", [](Recording& recording, const Tensor& tensor) {
    const TraceScope trace = recording.trace();
    return Number(tensor);
  });
  module.def("calculate", [](Recording& recording, const std::string& function, const std::vector<Number>& operands) {
    const TraceScope trace = recording.trace();
    return calculate(function, operands);
  });
  module.def("tensor_of", [](Recording& recording, const Number& number) {
    const TraceScope trace = recording.trace();
    Tensor tensor = tensor_of(number);
    tensor.is_wrapped_number = true;
    return tensor;
  });
}

}  // namespace

void bind_recording(nb::module_& module) {
  bind_values(module);
  bind_numbers(module);
  const nb::class_<Operator> operator_class(module, "Operator");
  module.def(
      "find_operator", [](const std::string& name) { return traceable_operator(name); }, nb::rv_policy::reference);

  module.def("channels_last_form", [](const std::string& name) { return channels_last_form(name); });

  const nb::class_<FinishedGraph> graph_class(module, "FinishedGraph");
  nb::class_<Recording>(module, "Recording")
      .def(nb::init<DType>())
      .def("set_origin", &Recording::set_origin)
      .def("follow_cuda", &Recording::follow_cuda)
      .def("add_size", &Recording::add_size, nb::arg("lowest").none(), nb::arg("hint"))
      .def("assume_at_most", &Recording::assume_at_most)
      .def("add_input", [](Recording& recording, DType dtype, const Shape& sizes,
                           const Shape& strides) { return recording.add_input({{dtype, sizes}, strides}); })
      .def("add_constant",
           [](Recording& recording, DType dtype, const Shape& sizes, const nb::bytes& bytes) {
             return recording.add_constant(host_tensor({dtype, sizes}, {bytes.c_str(), bytes.size()}));
           })
      .def("call", call)
      .def("write", &Recording::write)
      .def("call_out", call_out)
      .def("collective",
           [](Recording& recording, const Tensor& value, const std::string& kind, const std::string& how,
              const std::tuple<std::string, int, int>& group, const Shape& counts) {
             return recording.collective(value, {kind, how, std::make_from_tuple<ProcessGroup>(group), counts});
           })
      .def("is_written", &Recording::is_written)
      .def("has_distinct_elements", &Recording::has_distinct_elements)
      .def("finish", finish);
}

}  // namespace fusee
