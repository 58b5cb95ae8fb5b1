// `about` is the operator's `Description`, from _aten/operators.py. What cannot be recorded throws Unsupported.
#include "operator_calls.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "example_layouts.h"
#include "python_values.h"
#include "values.h"

namespace fusee::python {
namespace {

/// With `fixes_floats`, a guard holds each float that would otherwise be a tensor.
Value box(Values& values, nb::handle argument, bool fixes_floats) {
  const TorchNames& names = torch();
  Symbols& symbols = values.symbols();
  if (is_tensor(argument)) return values[as_tensor(argument)];
  if (is_sequence(argument)) {
    Value::List items;
    for (const nb::handle item : argument) items.push_back(box(values, item, fixes_floats));
    return items;
  }
  if (is_a(argument, names.sym_int)) return symbols.integer(argument);
  if (is_symbolic(argument)) {
    const bool may_vary = !fixes_floats && (is_a(argument, names.sym_float) || example_of(argument).is_none());
    const std::optional<Tensor> tensor = may_vary ? symbols.real(argument) : std::nullopt;
    return tensor ? Value(*tensor) : from_python(symbols.fix(argument));
  }
  if (is_a(argument, names.dtype)) return native_dtype(argument);
  if (is_a(argument, names.device) || is_a(argument, names.layout) || is_a(argument, names.memory_format))
    return str_of(argument);
  return from_python(argument);
}

Tensors call(Values& values, const Operator& op, nb::handle args, const nb::dict& kwargs) {
  const auto attempt = [&](bool fixes_floats) {
    Stack positional;
    for (const nb::handle argument : args) positional.push_back(box(values, argument, fixes_floats));
    Keywords keywords;
    for (const auto [name, argument] : kwargs) keywords.emplace_back(str_of(name), box(values, argument, fixes_floats));
    return tensors_in(values.recording().call(op, std::move(positional), std::move(keywords)));
  };
  try {
    return attempt(false);
  } catch (const NeedsNumber&) {
    return attempt(true);
  }
}

const Operator& native_operator(nb::handle about) {
  const nb::object native = about.attr("native");
  require<Unsupported>(!native.is_none(), "it has no kernel");
  return nb::cast<const Operator&>(native);
}

/// For an operator that writes nothing.
void record_call(Values& values, nb::handle about, nb::handle args, const nb::dict& kwargs, nb::handle result) {
  const Tensors made = call(values, native_operator(about), args, kwargs);
  const nb::tuple fakes = is_tensor(result) ? nb::make_tuple(result) : nb::tuple(result);
  // A kernel may leave out the last results, if they serve only gradients.
  for (size_t i = 0; i < std::min(made.size(), fakes.size()); ++i) {
    const TorchTensor fake = as_tensor(fakes[i]);
    if (checked_dtype(fake) != made[i].dtype())
      fail<Unsupported>("it has no kernel that gives {}", str_of(fake.dtype()));
    values.bind_result(fake, made[i]);
  }
}

/// Our operator may be the functional form, whose results are then written to the `targets`.
void record_write(Values& values, nb::handle about, nb::handle args, const nb::dict& kwargs,
                  const TorchTensors& targets) {
  const nb::object written = about.attr("written");
  const auto inputs = nb::cast<nb::dict>(kwargs.attr("copy")());
  for (const nb::handle name_and_position : written) inputs.attr("pop")(name_and_position[0], nb::none());
  const Tensors made = call(values, native_operator(about), args, inputs);
  if (is_true(about.attr("native_writes"))) return;

  // An output argument's dtype may also be the one to compute in.
  const bool has_dtypes = std::ranges::equal(targets, made, {}, checked_dtype, &Tensor::dtype);
  const bool is_in_place = nb::cast<size_t>(written[0][1]) == 0;
  require<Unsupported>(has_dtypes || is_in_place || is_true(about.attr("is_pointwise")),
                       "it has no kernel for an output argument of another dtype");
  require(made.size() == targets.size(), "it gives {} results for {} output arguments", made.size(), targets.size());
  for (size_t i = 0; i < made.size(); ++i) values.recording().write(values[targets[i]], made[i]);
}

/// Refuses the writes that neither a kernel nor a call-out can make.
void check_writes(Values& values, nb::handle about, nb::handle args, const TorchTensors& targets) {
  const std::string name = str_of(about.attr("name"));
  for (const TorchTensor& target : targets) {
    require<Unsupported>(has_sizes_of(values[target], target), "an output argument is resized");
    require<Unsupported>(!is_expanded(target) || name == "aten::fill_" || name == "aten::zero_",
                         "several elements of a tensor that is written share one address");
    if (!is_true(about.attr("is_pointwise"))) continue;
    for (const nb::handle operand : args) {
      const bool shares_storage = is_tensor(operand) && &values.root(target) == &values.root(as_tensor(operand));
      require<Unsupported>(!shares_storage || !overlap_in_part(target, as_tensor(operand)),
                           "it writes to a tensor that overlaps one of its operands in part");
    }
  }
}

/// Before an operator changes the sizes or strides of `fake` in place. Its root keeps the old ones.
void prepare_change_of_view(Values& values, const TorchTensor& fake) {
  Root& root = values.root(fake);
  require<Unsupported>(!root.position || !(fake.is(root.fake) || root.is_whole_storage),
                       "the sizes or strides of an input are changed in place");
  if (fake.is(root.fake)) root.fake = as_tensor(torch().module.attr("ops").attr("aten").attr("alias")(fake));
}

/// `as_strided` addresses the storage of `operand`, and so is recorded on its root. `run` gives the fake result.
TorchTensor record_as_strided(Values& values, nb::handle about, const TorchTensor& operand, const nb::callable& run) {
  const Root& root = values.root(operand);
  require<Unsupported>(operand.dtype().is(root.fake.dtype()),
                       "it has no kernel for as_strided of a view as another dtype");
  if (!root.is_whole_storage) throw NeedsExample(root.position);
  TorchTensor result = as_tensor(run());
  root.value.alias->storage->strides = values.strides(root.fake);
  const Stack arguments{root.value, values.sizes(result), values.strides(result), values.offset(result, root)};
  values.bind(result, tensors_in(values.recording().call(native_operator(about), arguments)).at(0));
  return result;
}

}  // namespace

void bind_operator_calls(nb::module_& module) {
  module.def("record_call", record_call, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("record_write", record_write);
  module.def("check_writes", check_writes);
  module.def("prepare_change_of_view", prepare_change_of_view);
  module.def("record_as_strided", record_as_strided);
  module.def("example_sizes", example_sizes);
}

}  // namespace fusee::python
