#include "cli/input_files.h"

#include <algorithm>

#include "core/error.h"
#include "core/join.h"
#include "model/arguments.h"

namespace fusee::cli {
namespace {

namespace fs = std::filesystem;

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

}  // namespace

std::pair<std::string, std::string> name_and_file(const std::string& given) {
  const size_t sign = given.find('=');
  if (std::error_code ignored; sign == std::string::npos || fs::exists(given, ignored)) return {"", given};
  return {given.substr(0, sign), given.substr(sign + 1)};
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

}  // namespace fusee::cli
