#include <algorithm>

#include "cli/commands.h"
#include "core/error.h"
#include "core/join.h"
#include "core/log.h"
#include "model/arguments.h"
#include "model/session.h"
#include "tensor_files/tensor_files.h"

namespace fusee::cli {
namespace {

namespace fs = std::filesystem;

bool exists(const std::string& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

/// A file's own name may have an equals sign.
std::pair<std::string, std::string> name_and_file(const std::string& given) {
  const size_t sign = given.find('=');
  if (sign == std::string::npos || exists(given)) return {"", given};
  return {given.substr(0, sign), given.substr(sign + 1)};
}

/// `numpy.savez` calls the arrays that it gets by position arr_0, arr_1 and so on.
std::string input_for(const std::string& name, const std::string& file, const std::vector<Port>& ports) {
  if (!name.empty() && std::ranges::count(ports, name, &Port::name) > 0) return name;
  for (size_t i = 0; i < ports.size(); ++i)
    if (name == fmt::format("arr_{}", i) ||
        (name.empty() && (ports.size() == 1 || fs::path(file).stem() == ports[i].name)))
      return ports[i].name;
  require<BadInput>(!name.empty(), "fusee: say which input {0} is, as in --input NAME={0}. The model takes {1}.", file,
                    ports.empty() ? "none" : join(ports, &Port::name));
  return name;
}

NamedTensors read_inputs(const std::vector<std::string>& given, const std::vector<Port>& ports) {
  NamedTensors inputs;
  for (const std::string& word : given) {
    const auto [name, file] = name_and_file(word);
    NamedTensors tensors = read_tensors(file);
    require<BadInput>(name.empty() || tensors.size() == 1, "fusee: {} holds {} tensors, so it cannot be input '{}'.",
                      file, tensors.size(), name);
    for (NamedTensor& tensor : tensors) {
      tensor.name = name.empty() ? input_for(tensor.name, file, ports) : name;
      position_of(ports, tensor.name, "input");
      require<BadInput>(std::ranges::count(inputs, tensor.name, &NamedTensor::name) == 0,
                        "fusee: input '{}' is given twice.", tensor.name);
      inputs.push_back(std::move(tensor));
    }
  }
  return inputs;
}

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
  ModelOptions options{.target = arguments.target};
  for (const std::string& plugin : arguments.plugins) options.kernels.add_plugin(plugin);
  Session session(std::make_shared<const Model>(arguments.model, options));
  const double loading = watch.lap();
  session.set_threads(arguments.threads);
  check_files(arguments, session.model().description());
  NamedTensors inputs = read_inputs(arguments.inputs, session.model().interface().inputs);
  for (NamedTensor& input : inputs) session.set_input(input.name, input.view());
  if (exists(arguments.state)) read_state(arguments.state, session);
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
