#include "dispatch/recording.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "call_outs.h"
#include "dispatch/alias.h"
#include "dispatch/trace.h"
#include "operator_calls.h"
#include "ops/interpolation.h"
#include "ops/numbers/numbers.h"
#include "ops/operators.h"
#include "program_interface.h"
#include "python_values.h"
#include "values.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using python::from_python;
using TensorWithStrides = std::pair<Tensor, Shape>;
using TypeWithStrides = std::tuple<DType, Shape, std::optional<Shape>>;

Tensors call(Recording& recording, const Operator& op, const nb::list& positional, const nb::dict& named) {
  Keywords keywords;
  for (const auto [name, value] : named) keywords.emplace_back(nb::cast<std::string>(name), from_python(value));
  return tensors_in(recording.call(op, std::get<Value::List>(from_python(positional).held), std::move(keywords)));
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

void bind_tensors(nb::module_& module) {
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
      .def_prop_ro("covers_storage", [](const Tensor& tensor) { return tensor.alias->covers_storage(); });
}

void bind_numbers(nb::module_& module) {
  const nb::class_<Number> number_class(module, "Number");
  module.def("number_in", [](Recording& recording, const Tensor& tensor) {
    const TraceScope trace = recording.trace();
    return Number(tensor);
  });
}

}  // namespace

void bind_recording(nb::module_& module) {
  bind_tensors(module);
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
      .def("finish", finish);

  python::bind_torch_objects(module);
  python::bind_symbols(module);
  python::bind_values(module);
  python::bind_operator_calls(module);
  python::bind_recording_call_outs(module);
  python::bind_program_interface(module);
}

}  // namespace fusee
