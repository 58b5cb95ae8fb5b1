#include "package/run_examples.h"

#include <algorithm>

#include "calibrate/calibrator.h"
#include "model/arguments.h"
#include "runtime/cpu/processor.h"

namespace fusee {
namespace {

/// Its inputs point into `tensors`.
GraphCall call_on(NamedTensors& tensors, const Interface& interface) {
  std::vector<std::optional<TensorView>> views(interface.inputs.size());
  for (NamedTensor& tensor : tensors) views[position_of(interface.inputs, tensor.name, "input")] = tensor.view();
  GraphCall call{.sizes = sizes_for(interface, views), .team = {.threads = usable_cores()}};
  for (const std::optional<TensorView>& view : views) call.inputs.push_back(view->data);
  return call;
}

const Graph& graph_for(const std::vector<int64_t>& sizes, const Variants& variants) {
  const auto found = std::ranges::find_if(
      variants.recordings, [&](const pt2::Recorded& recording) { return all_hold(recording.graph.guards, sizes); });
  require<BadInput>(found != variants.recordings.end(), "the model was not built for its sizes.");
  return found->graph;
}

}  // namespace

Calibration run_examples(const std::vector<Example>& examples, const Variants& variants,
                         const std::vector<Weights::Elements>& stored, const CompileOptions& options,
                         const InputNames& names) {
  Calibrator calibrator(true);
  std::map<const Graph*, size_t> numbers;
  for (const Example& example : examples) {
    NamedTensors tensors = example.read(variants.interface);
    const auto refuse = [&](const Error& error) {
      fail<BadInput>("fusee: the model cannot take {}: {}", example.name, without_prefix(error.what()));
    };
    GraphCall call;
    const Graph* graph = nullptr;
    try {
      call = call_on(tensors, variants.interface);
      graph = &graph_for(call.sizes, variants);
    } catch (const BadInput& error) {
      refuse(error);
    }
    for (const Weights::Elements& elements : stored) call.inputs.push_back(const_cast<char*>(elements.bytes().data()));
    if (!numbers.contains(graph)) numbers[graph] = calibrator.add_graph(*graph, options, names);
    calibrator.begin_example(example.name);
    try {
      calibrator.observe(numbers.at(graph), std::move(call));
    } catch (const IndexOutOfRange& error) {
      refuse(error);
    }
    calibrator.end_example();
  }
  return calibrator.finish();
}

}  // namespace fusee
