// Records the calls that a program leaves to PyTorch.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "call_outs.h"
#include "dispatch/control_flow.h"
#include "example_layouts.h"
#include "ops/operators.h"
#include "values.h"

namespace fusee::python {
namespace {

using Roots = std::vector<const Root*>;

bool has(const Roots& roots, const Root& root) { return std::ranges::count(roots, &root) != 0; }

bool has(const TorchTensors& tensors, nb::handle wanted) {
  return std::ranges::any_of(tensors, [&](const TorchTensor& each) { return each.is(wanted); });
}

/// A call's tensors and integers. Tensors that share one of the `shared` roots are passed as views of it.
class Operands {
 public:
  Operands(Values& values, Roots shared) : values_(values), shared_(std::move(shared)) {}

  /// The argument with a Slot in place of each operand, and lists in place of tuples.
  nb::object slotted(nb::handle argument) {
    if (is_tensor(argument)) return nb::cast(slot_of(as_tensor(argument)));
    if (is_a(argument, torch().sym_int)) {
      integers.push_back(values_.symbols().integer(argument));
      return nb::cast(Slot{.index = integers.size() - 1, .is_integer = true});
    }
    if (is_symbolic(argument)) return values_.symbols().fix(argument);
    if (!is_sequence(argument)) return nb::borrow(argument);
    nb::list items;
    for (const nb::handle item : argument) items.append(slotted(item));
    return items;
  }

  /// Of the operand that is passed for this tensor.
  size_t index_of(const TorchTensor& fake) {
    const Root& root = values_.root(fake);
    const TorchTensor& passed = has(shared_, root) ? root.fake : fake;
    if (!has(tensors, passed)) tensors.push_back(passed);
    return std::ranges::find(tensors, passed.ptr(), &TorchTensor::ptr) - tensors.begin();
  }

  TorchTensors tensors;
  Shape integers;

 private:
  Slot slot_of(const TorchTensor& fake) {
    const size_t index = index_of(fake);
    const TorchTensor passed = tensors[index];
    if (passed.is(fake)) return {index};
    require<Unsupported>(fake.dtype().is(passed.dtype()),
                         "it writes a tensor that another argument views as another dtype");
    return {index, false, slotted(nb::make_tuple(fake.sizes(), fake.strides(), fake.offset() - passed.offset()))};
  }

  Values& values_;
  Roots shared_;
};

bool is_retyped(const TorchTensor& view, const TorchTensor& base) {
  return !view.dtype().is(base.dtype()) || view.is_conj() != base.is_conj() || view.is_neg();
}

TorchTensor without_repeats(const TorchTensor& fake) {
  if (!is_expanded(fake)) return fake;
  nb::list sizes(fake.sizes());
  for (size_t dim = 0; const nb::handle stride : fake.strides()) {
    if (!is_symbolic(stride) && !is_true(stride)) sizes[dim] = 1;
    ++dim;
  }
  return as_tensor(fake.attr("new_empty_strided")(sizes, fake.strides()));
}

DType dtype_of_number(nb::handle number) {
  return is_a(number, torch().sym_int) ? DType::i64 : is_a(number, torch().sym_float) ? DType::f64 : DType::boolean;
}

bool is_collective(nb::handle op) {
  const nb::object functional = imported("fusee._core.internals.distributed", "FUNCTIONAL");
  return str_of(nb::getattr(op, "namespace", nb::str(""))).starts_with(str_of(functional));
}

class CallOuts {
 public:
  explicit CallOuts(Values& values) : values_(values) {}

  /// `about` is the operator's `Description`. `cuts` says that it is a splitting operator.
  void add(nb::handle op, nb::handle about, nb::handle args, const nb::dict& kwargs, nb::handle result,
           TorchTensors written, bool cuts) {
    TorchTensors given;
    for (const nb::handle leaf : leaves_of(nb::make_tuple(args, kwargs)))
      if (is_tensor(leaf)) given.push_back(as_tensor(leaf));
    const nb::object stand_in = about.attr("stand_in");
    RecordedCallOut call{.op = stand_in.is_none() ? nb::borrow(op) : stand_in,
                         .is_custom = is_true(about.attr("is_custom")),
                         .is_fallback = !is_true(about.attr("belongs_in_pytorch"))};
    call.is_collective = is_collective(call.op);

    // A user's operator sees its own writes in all its arguments.
    Roots shared = call.is_custom ? written_and_shared(written, given) : Roots();
    if (cuts) std::ranges::copy(pass_arguments_in_place(given, written), std::back_inserter(shared));
    Operands operands(values_, std::move(shared));
    describe_operands(call, operands, args, kwargs, written);

    const nb::list leaves = leaves_of(result);
    const Parts numbers = numbers_from_data(leaves), tensors = new_tensors(leaves, given);
    // Results get their memory before the call, so sizes from data take a call of their own, which keeps the rest.
    call.keeps_results = !numbers.empty();
    call.returned = numbers.empty() ? tensors : numbers;
    const std::string name = str_of(about.attr("name"));
    record(name, std::move(call), operands, leaves, cuts);
    if (!numbers.empty()) record(name, {.returned = tensors}, Operands(values_, {}), leaves, cuts);
  }

  /// For a function that takes no tensor and gives nothing.
  void add_effect(nb::handle function, nb::handle args, nb::handle kwargs) {
    RecordedCallOut call{.op = nb::borrow(function), .args = nb::list(args)};
    call.kwargs.update(kwargs);
    record(str_of(function.attr("__name__")), std::move(call), Operands(values_, {}), {}, false);
  }

  /// Fake kernels are careless about results that only gradients need, so those that nothing read are dropped.
  std::vector<RecordedCallOut> finish() const {
    std::vector<RecordedCallOut> finished;
    for (const auto& [call, leaves] : calls_)
      for (std::optional<ReturnedPart>& part : finished.emplace_back(call).returned)
        if (!part->is_number && !values_.was_read(leaves[part->leaf])) part.reset();
    return finished;
  }

 private:
  using Parts = std::vector<std::optional<ReturnedPart>>;

  /// The storages that are written through one of the `given` tensors, and hold another.
  Roots written_and_shared(const TorchTensors& written, const TorchTensors& given) {
    Roots roots;
    for (const TorchTensor& target : written)
      for (const TorchTensor& other : given)
        if (!other.is(target) && &values_.root(other) == &values_.root(target)) roots.push_back(&values_.root(target));
    return roots;
  }

  /// A splitting operator gets the arguments themselves, or views of them, and so writes a KV cache where it lies.
  /// Gives their roots, and takes them out of `written`.
  Roots pass_arguments_in_place(const TorchTensors& given, TorchTensors& written) {
    Roots roots;
    for (const TorchTensor& fake : given)
      if (const Root& root = values_.root(fake); root.position) roots.push_back(&root);
    for (const TorchTensor& fake : given)
      if (const Root& root = values_.root(fake); is_retyped(fake, root.fake)) std::erase(roots, &root);
    const auto is_in_place = [&](const TorchTensor& fake) { return has(roots, values_.root(fake)); };
    Tensors written_by_host;
    for (const TorchTensor& target : written)
      if (is_in_place(target)) written_by_host.push_back(values_[target]);
    values_.recording().write_back(values_.storages(), written_by_host);
    std::erase_if(written, is_in_place);
    return roots;
  }

  void describe_operands(RecordedCallOut& call, Operands& operands, nb::handle args, const nb::dict& kwargs,
                         const TorchTensors& written) {
    for (const nb::handle argument : args) call.args.append(operands.slotted(argument));
    for (const auto [name, argument] : kwargs) call.kwargs[name] = operands.slotted(argument);
    for (const TorchTensor& fake : operands.tensors) {
      call.positions.push_back(values_.unchanged_argument(fake));
      call.on_host.push_back(fake.is_on_host());
    }
    for (const TorchTensor& target : written)
      if (const size_t index = operands.index_of(target); std::ranges::count(call.written, index) == 0)
        call.written.push_back(index);
  }

  static Parts new_tensors(const nb::list& leaves, const TorchTensors& given) {
    Parts parts;
    for (size_t leaf = 0; leaf < leaves.size(); ++leaf)
      if (is_tensor(leaves[leaf]) && !has(given, leaves[leaf])) parts.emplace_back(ReturnedPart{leaf});
    return parts;
  }

  Parts numbers_from_data(const nb::list& leaves) const {
    Parts parts;
    const auto add_if_unknown = [&](const ReturnedPart& part) {
      if (values_.symbols().is_unknown(part.of(leaves))) parts.emplace_back(part);
    };
    for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
      if (is_tensor(leaves[leaf])) {
        for (size_t dim = 0; dim < as_tensor(leaves[leaf]).rank(); ++dim) add_if_unknown({leaf, dim, true});
      } else {
        add_if_unknown({leaf, std::nullopt, true});
      }
    }
    return parts;
  }

  void record(const std::string& name, RecordedCallOut call, const Operands& operands, const nb::list& leaves,
              bool cuts) {
    std::vector<StridedType> types;
    for (const size_t index : call.written) {
      const TorchTensor& target = operands.tensors[index];
      const Type type{checked_dtype(target), values_.sizes(target)};
      const bool keeps_strides = values_[target].alias->is_invertible();
      types.push_back({type, keeps_strides ? values_.strides(target) : contiguous_strides(type.sizes)});
    }
    // A result whose elements share addresses is stored without the repeats.
    std::vector<nb::object> stored;
    for (const std::optional<ReturnedPart>& part : call.returned) {
      const nb::object result = part->of(leaves);
      stored.push_back(part->is_number ? result : without_repeats(as_tensor(result)));
      types.push_back(part->is_number ? StridedType{{dtype_of_number(result), {}}, {}}
                                      : values_.type(as_tensor(stored.back())));
    }
    std::vector<StridedTensor> inputs;
    for (const TorchTensor& fake : operands.tensors) {
      inputs.push_back({values_[fake], values_.strides(fake)});
      call.is_complex.push_back(fake.is_complex());
    }
    for (const StridedType& result : types) call.is_complex.push_back(is_complex(result.type.dtype));

    Recording& recording = values_.recording();
    const Tensors made = recording.call_out(static_cast<int>(calls_.size()), name, inputs, operands.integers, types);
    if (cuts) recording.cut_around_call_out();
    calls_.emplace_back(call, leaves);
    const size_t first = call.written.size();
    for (size_t i = 0; i < first; ++i) recording.write(values_[operands.tensors[call.written[i]]], made.at(i));
    for (size_t i = 0; i < stored.size(); ++i) bind(*call.returned[i], leaves, stored[i], made.at(first + i));
  }

  void bind(const ReturnedPart& part, const nb::list& leaves, nb::handle stored, const Tensor& value) {
    Recording& recording = values_.recording();
    if (part.is_number) {
      const TraceScope trace = recording.trace();
      return values_.symbols().bind_number(stored,
                                           part.dim ? Number(read_number(value, {.lowest = 0})) : Number(value));
    }
    values_.bind(as_tensor(stored), value);
    if (const TorchTensor result = as_tensor(part.of(leaves)); !result.is(stored)) {
      const Value expanded = recording.call(operators().at("aten::expand"), {value, values_.sizes(result)});
      values_.bind(result, tensors_in(expanded).at(0));
    }
  }

  Values& values_;
  /// Each with the leaves of its fake result.
  std::vector<std::pair<RecordedCallOut, nb::list>> calls_;
};

}  // namespace

void bind_recording_call_outs(nb::module_& module) {
  nb::class_<CallOuts>(module, "CallOuts")
      .def(nb::init<Values&>(), nb::keep_alive<1, 2>())
      .def("add", &CallOuts::add, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("add_effect", &CallOuts::add_effect)
      .def("finish", &CallOuts::finish);
}

}  // namespace fusee::python
