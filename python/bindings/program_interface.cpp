#include "program_interface.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "example_layouts.h"
#include "graph/specialize.h"
#include "outputs.h"
#include "signature.h"
#include "values.h"

namespace fusee::python {
namespace {

using Kind = OutputSource::Kind;

/// Decides which tensors the program stores, and which integers it works out, so that the outputs get eager's aliasing.
class OutputPlan {
 public:
  OutputPlan(Values& values, const nb::list& outputs, const nb::list& arguments) : values_(values) {
    for (size_t position = 0; position < arguments.size(); ++position) positions_[arguments[position].ptr()] = position;
    std::unordered_map<PyObject*, size_t> places;
    std::vector<nb::handle> distinct;
    for (const nb::handle output : outputs) {
      if (places.emplace(output.ptr(), distinct.size()).second) distinct.push_back(output);
      sources_.order.push_back(places[output.ptr()]);
    }
    for (const nb::handle output : distinct)
      if (is_tensor(output)) ++outputs_in_[&values.root(as_tensor(output))];
    for (const nb::handle output : distinct) sources_.distinct.push_back(source_of(output));
    sources_.result_count = stored_.size();
  }

  const OutputSources& sources() const { return sources_; }
  const std::vector<StridedTensor>& stored() const { return stored_; }
  /// Of those, the ones that eager has on the CPU.
  const std::vector<size_t>& on_host() const { return on_host_; }
  const Shape& integers() const { return integers_; }

 private:
  OutputSource source_of(nb::handle output) {
    Symbols& symbols = values_.symbols();
    if (is_tensor(output)) return tensor_source(as_tensor(output));
    if (is_a(output, torch().sym_int)) {
      integers_.push_back(symbols.integer(output));
      return {Kind::size, integers_.size() - 1};
    }
    if (is_symbolic(output)) {
      const std::optional<Tensor> from_data = example_of(output).is_none() ? symbols.real(output) : std::nullopt;
      if (!from_data) return {.constant = symbols.fix(output)};
      return {Kind::item, store({*from_data, {}}, true)};
    }
    const bool is_constant = output.is_none() || nb::isinstance<nb::int_>(output) ||
                             nb::isinstance<nb::float_>(output) || nb::isinstance<nb::str>(output) ||
                             is_a(output, torch().dtype) || is_a(output, torch().device);
    require<Unsupported>(is_constant, "the graph returns a {}", str_of(output.type().attr("__name__")));
    return {.constant = nb::borrow(output)};
  }

  OutputSource tensor_source(const TorchTensor& fake) {
    if (const auto given = positions_.find(fake.ptr()); given != positions_.end())
      return {Kind::argument, given->second};
    const Root& root = values_.root(fake);
    if (root.position) return view_of({Kind::argument, *root.position}, fake, root);
    const Tensor& value = values_[fake];
    if (outputs_in_[&root] == 1 && value.alias->covers_storage()) return result(value, fake);
    require<Unsupported>(!root.fake.is_conj(),
                         "several outputs share a result that PyTorch gives with its conjugate bit");
    if (outputs_in_[&root] == 1) values_.recording().clear_around(value, root.value);
    if (!stored_roots_.contains(&root)) stored_roots_[&root] = result(root.value, root.fake);
    return fake.is(root.fake) ? stored_roots_[&root] : view_of(stored_roots_[&root], fake, root);
  }

  OutputSource view_of(OutputSource base, const TorchTensor& fake, const Root& root) {
    base.view = {.start = integers_.size(),
                 .rank = fake.rank(),
                 .dtype = fake.dtype(),
                 .requires_grad = is_true(fake.attr("requires_grad")),
                 .is_conj = fake.is_conj(),
                 .is_neg = fake.is_neg()};
    integers_.push_back(values_.offset(fake, root));
    for (const Shape& part : {values_.sizes(fake), values_.strides(fake)})
      integers_.insert(integers_.end(), part.begin(), part.end());
    return base;
  }

  OutputSource result(const Tensor& value, const TorchTensor& fake) {
    if (!has_sizes_of(value, fake))
      fail("an output has shape {}, but {} in PyTorch", str_of(nb::cast(value).attr("example_sizes")),
           str_of(example_sizes(fake)));
    require<Unsupported>(!is_expanded(fake), "an output was allocated with elements that share one address");
    return {fake.is_complex() ? Kind::complex_result : Kind::result,
            store({value, values_.strides(fake)}, fake.is_on_host())};
  }

  size_t store(StridedTensor tensor, bool is_on_host) {
    if (is_on_host) on_host_.push_back(stored_.size());
    stored_.push_back(std::move(tensor));
    return stored_.size() - 1;
  }

  Values& values_;
  std::unordered_map<PyObject*, size_t> positions_;
  /// How many distinct outputs lie in each storage.
  std::unordered_map<const Root*, int> outputs_in_;
  std::unordered_map<const Root*, OutputSource> stored_roots_;
  OutputSources sources_;
  std::vector<StridedTensor> stored_;
  std::vector<size_t> on_host_;
  Shape integers_;
};

/// By their places among the inputs.
std::vector<size_t> written_inputs(Values& values) {
  std::vector<size_t> written;
  for (size_t input = 0; input < values.inputs().size(); ++input) {
    if (!values.recording().is_written(input)) continue;
    if (!values.recording().has_distinct_elements(input)) throw NeedsExample(values.inputs()[input]->position);
    written.push_back(input);
  }
  return written;
}

/// The number of bytes from a tensor's first element to the end of its last.
Sym extent_of(const Values& values, const TorchTensor& fake) {
  const Shape sizes = values.sizes(fake), strides = values.strides(fake);
  if (std::ranges::count(sizes, Sym(0)) != 0) return 0;
  Sym elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) elements = elements + (sizes[dim] - 1) * strides[dim];
  return elements * fake.element_bytes();
}

/// `guards` are those that PyTorch has added during the recording.
Signature signature_of(Values& values, const OutputPlan& outputs, const std::vector<size_t>& written, nb::handle guards,
                       bool runs_on_host) {
  Signature signature{.sizes = values.symbols().size_positions(), .written = written, .integers = outputs.integers()};
  for (const Root* input : values.inputs()) {
    if (!runs_on_host && input->fake.is_on_host()) signature.host_inputs.push_back(signature.inputs.size());
    if (!written.empty()) signature.extents.push_back(extent_of(values, input->fake));
    signature.inputs.push_back(input->position.value());
  }
  for (const auto& [position, value] : values.symbols().fixed_floats(guards))
    signature.fixed_floats.emplace_back(std::ranges::find(signature.inputs, position) - signature.inputs.begin(),
                                        value);
  if (!runs_on_host) signature.host_outputs = outputs.on_host();
  return signature;
}

FinishedGraph finish_graph(Values& values, const OutputPlan& outputs) {
  values.recording().set_origin("the graph's outputs");
  const std::map<int, Sym> replaced = values.symbols().replaced_sizes();
  Graph graph = values.recording().finish(outputs.stored());
  return {std::make_shared<const Graph>(replaced.empty() ? std::move(graph) : specialize(graph, replaced))};
}

}  // namespace

void bind_program_interface(nb::module_& module) {
  nb::class_<OutputPlan>(module, "OutputPlan")
      .def(nb::init<Values&, const nb::list&, const nb::list&>(), nb::keep_alive<1, 2>())
      .def("sources", &OutputPlan::sources, nb::rv_policy::copy);
  module.def("written_inputs", written_inputs);
  module.def("signature_of", signature_of);
  module.def("finish_graph", finish_graph);
}

}  // namespace fusee::python
