#include <algorithm>

#include "cli/commands.h"
#include "cli/input_files.h"
#include "core/error.h"
#include "core/log.h"
#include "model/arguments.h"
#include "model/session.h"

namespace fusee::cli {
namespace {

namespace fs = std::filesystem;

Type type_of(const NamedTensor& tensor) { return {tensor.dtype, {tensor.sizes.begin(), tensor.sizes.end()}}; }

void read_state(const std::string& path, Session& session) {
  const NamedTensors tensors = read_tensors(path);
  const std::vector<StateTensor>& states = session.model().description().states;
  for (size_t i = 0; i < states.size(); ++i) {
    const auto found = std::ranges::find(tensors, states[i].name, &NamedTensor::name);
    require<BadInput>(found != tensors.end() && type_of(*found) == states[i].type,
                      "fusee: {} is not this model's state: it lacks '{}' as {}. Name another file.", path,
                      states[i].name, states[i].type.str());
    session.state()[i].write(found->bytes.data());
  }
  require<BadInput>(tensors.size() == states.size(),
                    "fusee: {} is not this model's state: it holds other tensors. Name another file.", path);
}

void write_state(const std::string& path, Session& session) {
  NamedTensors tensors;
  for (const StateTensor& state : session.model().description().states) {
    const Memory& memory = session.state()[tensors.size()];
    tensors.push_back({state.name, state.type.dtype, evaluate(state.type.sizes, {}), std::string(memory.size(), '\0')});
    memory.read(tensors.back().bytes.data());
  }
  write_tensors(path, tensors);
}

void check_files(const RunArguments& arguments, const Description& description) {
  std::vector<DType> dtypes;
  for (const Port& port : description.interface.outputs) dtypes.push_back(port.type.dtype);
  for (const Port& port : description.interface.inputs)
    if (port.is_written) dtypes.push_back(port.type.dtype);
  if (!arguments.output.empty()) check_writable(arguments.output, dtypes);
  if (!arguments.state.empty()) {
    require<BadInput>(!description.states.empty(), "fusee: the model writes no buffer, so it has no use for --state.");
    require<BadInput>(arguments.state.ends_with(".safetensors"),
                      "fusee: the name of the state must end in .safetensors.");
  }
  if (arguments.output.empty()) return;
  std::vector<std::string> kept{arguments.model, arguments.state};
  for (const std::string& word : arguments.inputs) kept.push_back(name_and_file(word).second);
  for (const std::string& file : kept)
    require<BadInput>(file.empty() || fs::weakly_canonical(fs::absolute(file)) !=
                                          fs::weakly_canonical(fs::absolute(arguments.output)),
                      "fusee: the output would replace {}. Give it another name.", file);
}

/// The outputs, and then the inputs that the model has written.
NamedTensors results_of(const Session& session, NamedTensors inputs) {
  const Interface& interface = session.model().interface();
  NamedTensors results;
  for (const TensorView& view : *session.outputs())
    results.push_back({interface.outputs[results.size()].name, view.dtype, view.sizes,
                       std::string(reinterpret_cast<const char*>(view.data), view.bytes())});
  for (NamedTensor& input : inputs) {
    if (!interface.inputs[position_of(interface.inputs, input.name, "input")].is_written) continue;
    while (std::ranges::count(results, input.name, &NamedTensor::name) > 0) input.name += ".written";
    results.push_back(std::move(input));
  }
  return results;
}

}  // namespace

Report run(const RunArguments& arguments) {
  Stopwatch watch;
  ModelOptions options{.target = arguments.target, .share = arguments.share};
  for (const std::string& plugin : arguments.plugins) options.kernels.add_plugin(plugin);
  Session session(std::make_shared<const Model>(arguments.model, options));
  const double loading = watch.lap();
  session.set_threads(arguments.threads);
  check_files(arguments, session.model().description());
  NamedTensors inputs = read_inputs(arguments.inputs, session.model().interface().inputs);
  for (NamedTensor& input : inputs) session.set_input(input.name, input.view());
  if (std::error_code ignored; fs::exists(arguments.state, ignored)) read_state(arguments.state, session);
  watch.lap();
  session.run();
  const double running = watch.lap();
  const NamedTensors results = results_of(session, std::move(inputs));
  if (!arguments.output.empty()) write_tensors(arguments.output, results);
  if (!arguments.state.empty()) write_state(arguments.state, session);

  Report report{{{"target", session.model().target()},
                 {"threads", session.threads()},
                 {"load_seconds", loading},
                 {"run_seconds", running},
                 {"outputs", nlohmann::ordered_json::array()}}};
  for (const NamedTensor& result : results) {
    report.json["outputs"].push_back(
        {{"name", result.name}, {"dtype", name_of(result.dtype)}, {"shape", result.sizes}});
    report.text += fmt::format("{}: {}\n", result.name, type_of(result).str());
  }
  report.text += fmt::format(
      "Loaded in {:.1f} ms, and ran in {:.1f} ms on {}. {}\n", loading * 1e3, running * 1e3, session.model().target(),
      arguments.output.empty() ? "--output saves these." : fmt::format("Wrote {}.", arguments.output));
  return report;
}

}  // namespace fusee::cli
