#include "values.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "dispatch/possible_view.h"
#include "ops/operators.h"

namespace fusee::python {
namespace {

/// How many elements after the first of its storage a view begins, given the storage's strides.
Sym offset_in_storage(const Tensor& view, const Shape& strides) {
  const std::vector<Node*>& steps = view.alias->steps;
  Index index(steps.empty() ? strides.size() : steps.back()->rank());
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    require<Unsupported>((*step)->is(Family::view), "a view's offset depends on data");
    index = source_index(**step, index);
  }
  require<Unsupported>(index.size() == strides.size(), "a view's offset depends on data");
  return offset_of(index, strides);
}

/// `ravel` and `contiguous` need certain strides, where `reshape` takes any that allow a view.
void note_choice(Values& values, const TorchTensor& operand, const TorchTensor& result, const std::string& function) {
  const Shape sizes = values[operand].sizes(), strides = values.strides(operand), new_sizes = values[result].sizes();
  const Shape wanted = function == "contiguous" ? values.strides(result) : contiguous_strides(sizes);
  const bool reshapes = function != "contiguous" && function != "ravel";
  const TraceScope scope = values.recording().trace();
  note_possible_view(values[operand], values[result], [=] {
    return reshapes ? answers_for_reshape(sizes, strides, new_sizes) : answers_for_layout(sizes, strides, wanted);
  });
}

}  // namespace

void Values::add_input(const TorchTensor& fake, size_t position, bool is_whole_storage) {
  Tensor value = recording().add_input(type(fake));
  if (fake.is_conj()) value = tensors_in(recording().call(operators().at("aten::_conj"), {value})).at(0);
  bind(fake, value);
  Root& made = roots_.back();
  made.position = position;
  made.is_whole_storage = is_whole_storage;
  inputs_.push_back(&made);
}

void Values::bind(const TorchTensor& fake, const Tensor& value) {
  Pair& pair = pairs_[fake.ptr()];
  pair.fake = fake;
  pair.value = value;
  devices_.add(fake.device());
  if (Root*& root = roots_by_storage_[value.alias->storage.get()]; root == nullptr)
    root = &roots_.emplace_back(Root{value, fake});
}

void Values::bind_result(const TorchTensor& fake, const Tensor& value) {
  bind(fake, value);
  if (!recording().control_flow().reads_numbers()) return;
  require<Unsupported>(std::cmp_equal(nb::len(fake.sizes()), value.rank()), "the data change its result's rank");
  for (int dim = 0; const nb::handle size : fake.sizes()) {
    if (is_symbolic(size)) symbols_.bind_number(size, value.size(dim));
    ++dim;
  }
  if (const nb::object offset = fake.offset(); symbols_.is_unknown(offset)) {
    const TorchTensor base = root(fake).fake;
    symbols_.bind_number(offset, offset_in_storage(value, strides(base)) + symbols_.integer(base.offset()));
  }
}

const Tensor& Values::operator[](const TorchTensor& fake) {
  const auto found = pairs_.find(fake.ptr());
  require<Unsupported>(found != pairs_.end(),
                       "a tensor is neither an input of the graph nor a result that has a kernel");
  found->second.was_read = true;
  return found->second.value;
}

std::optional<Tensor> Values::peek(nb::handle fake) const {
  const auto found = pairs_.find(fake.ptr());
  return found != pairs_.end() ? std::optional(found->second.value) : std::nullopt;
}

bool Values::was_read(nb::handle fake) const {
  const auto found = pairs_.find(fake.ptr());
  return found != pairs_.end() && found->second.was_read;
}

Root& Values::root(const TorchTensor& fake) { return *roots_by_storage_.at((*this)[fake].alias->storage.get()); }

Tensors Values::storages() const {
  Tensors tensors;
  for (const Root& root : roots_) tensors.push_back(root.value);
  return tensors;
}

std::optional<size_t> Values::unchanged_argument(const TorchTensor& fake) const {
  for (size_t i = 0; i < inputs_.size(); ++i)
    if (inputs_[i]->fake.is(fake) && !recording().has_pending_writes(i)) return inputs_[i]->position;
  return std::nullopt;
}

Sym Values::offset(const TorchTensor& fake, const Root& root) const {
  nb::object start = root.fake.offset();
  if (fake.element_bytes() != root.fake.element_bytes())
    start = (start * nb::int_(root.fake.element_bytes())).floor_div(nb::int_(fake.element_bytes()));
  return symbols_.integer(fake.offset() - start);
}

void bind_values(nb::module_& module) {
  nb::class_<Root>(module, "Root").def_ro("fake", &Root::fake).def_ro("position", &Root::position);
  nb::class_<Values>(module, "Values")
      .def(nb::init<Symbols&>(), nb::keep_alive<1, 2>())
      .def_prop_ro("symbols", &Values::symbols, nb::rv_policy::reference)
      .def("add_input", &Values::add_input, nb::arg(), nb::arg(), nb::arg("is_whole_storage") = false)
      .def("bind", &Values::bind)
      .def("bind_result", &Values::bind_result)
      .def("__getitem__", &Values::operator[], nb::rv_policy::copy)
      .def("assume_size_is_one",
           [](Values& values, const TorchTensor& fake, int dim) {
             const Sym size = values[fake].size(dim);
             return values.recording().assume_at_most(size, 1) && values.recording().assume_at_most(1, size);
           })
      .def("rely_on_strides",
           [](Values& values, const TorchTensor& fake) {
             const TraceScope scope = values.recording().trace();
             rely_on_strides(values[fake]);
           })
      .def("note_possible_view", note_choice)
      .def("peek", &Values::peek, nb::arg().none())
      .def("root", &Values::root, nb::rv_policy::copy)
      .def_prop_ro("inputs", &Values::inputs, nb::rv_policy::copy)
      .def_prop_ro("devices", &Values::devices)
      .def("sizes", &Values::sizes);
}

}  // namespace fusee::python
