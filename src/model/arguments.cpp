#include "model/arguments.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/join.h"
#include "runtime/strided.h"

namespace fusee {
namespace {

/// A size of an input, or the value of an integer.
struct Measure {
  const Port& port;
  /// -1 for an integer.
  int dim;
  const Sym& expected;
  int64_t actual;

  std::string text() const {
    return dim < 0 ? fmt::format("input '{}' is {}", port.name, actual)
                   : fmt::format("input '{}' has size {} in dimension {}", port.name, actual, dim);
  }
};

void check_type(const Port& port, const TensorView& tensor, const Interface& interface) {
  if (tensor.dtype != port.type.dtype || tensor.sizes.size() != port.type.sizes.size() ||
      !checked_bytes(tensor.dtype, tensor.sizes))
    fail<BadInput>("fusee: input '{}' is {}, but the model takes {}. {} it first.", port.name,
                   Type{tensor.dtype, {tensor.sizes.begin(), tensor.sizes.end()}}.str(),
                   describe_type(port.type, interface), tensor.dtype != port.type.dtype ? "Convert" : "Reshape");
  require<BadInput>(tensor.data != nullptr || tensor.bytes() == 0, "fusee: input '{}' has no data.", port.name);
}

std::vector<Measure> measures_of(const Interface& interface, std::span<const std::optional<TensorView>> inputs) {
  std::vector<Measure> measures;
  std::vector<std::string> missing;
  for (size_t i = 0; i < inputs.size(); ++i)
    if (!inputs[i]) missing.push_back(fmt::format("'{}'", interface.inputs[i].name));
  if (!missing.empty())
    fail<BadInput>("fusee: {} {} {} missing. The model takes {}.", missing.size() == 1 ? "input" : "inputs",
                   join(missing), missing.size() == 1 ? "is" : "are", join(interface.inputs, &Port::name));
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = interface.inputs[i];
    check_type(port, *inputs[i], interface);
    for (int dim = 0; dim < port.type.rank(); ++dim)
      measures.push_back({port, dim, port.type.sizes[dim], inputs[i]->sizes[dim]});
    if (!port.value) continue;
    int64_t value = 0;
    std::memcpy(&value, inputs[i]->data, sizeof value);
    measures.push_back({port, -1, *port.value, value});
  }
  return measures;
}

int64_t solve(const Measure& measure, const SizeRange& range) {
  const __int128 step = measure.expected.terms()[0].coefficient;
  const __int128 offset = measure.expected.constant();
  const auto at = [&](int64_t value) { return static_cast<int64_t>(step * value + offset); };
  const __int128 steps = measure.actual - offset;
  if (steps > step * range.highest)
    fail<BadInput>("fusee: {}, but the model was built for at most {}. Export it again with a larger maximum.",
                   measure.text(), at(range.highest));
  if (steps < step * range.lowest)
    fail<BadInput>("fusee: {}, but the model was built for at least {}.{}", measure.text(), at(range.lowest),
                   range.lowest > 1 ? " Export it again with a smaller minimum." : "");
  if (steps % step != 0)
    fail<BadInput>("fusee: {}, but the model takes {}, {} and so on, in steps of {}.", measure.text(), at(range.lowest),
                   at(range.lowest) + static_cast<uint64_t>(step), static_cast<int64_t>(step));
  return static_cast<int64_t>(steps / step);
}

}  // namespace

size_t position_of(const std::vector<Port>& ports, std::string_view name, std::string_view role) {
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found == ports.end())
    fail<BadInput>("fusee: the model has no {} '{}'. It has {}.", role, name,
                   ports.empty() ? "none" : join(ports, &Port::name));
  return found - ports.begin();
}

std::vector<int64_t> sizes_for(const Interface& interface, std::span<const std::optional<TensorView>> inputs) {
  const std::vector<Measure> measures = measures_of(interface, inputs);
  std::vector<int64_t> sizes(interface.sizes.size());
  std::vector<bool> is_known(sizes.size());
  for (const Measure& measure : measures)
    if (const Atom* symbol = lone_symbol(measure.expected); symbol != nullptr && !is_known[symbol->id]) {
      sizes[symbol->id] = solve(measure, interface.sizes[symbol->id]);
      is_known[symbol->id] = true;
    }
  for (const Measure& measure : measures) {
    const int64_t expected = measure.expected.evaluate(sizes);
    if (expected == measure.actual) continue;
    if (measure.expected.is_constant())
      fail<BadInput>("fusee: {}, but the model was built for exactly {}. To let it vary, export with dynamic_shapes.",
                     measure.text(), expected);
    fail<BadInput>("fusee: {}, but that must equal {}, which is {}.", measure.text(),
                   describe_size(measure.expected, interface), expected);
  }
  for (const Condition& condition : interface.conditions)
    if (condition.value.evaluate(sizes) < 0)
      fail<BadInput>("fusee: the inputs break what exporting assumed: {}. Export it again with sizes like these.",
                     condition.text);
  return sizes;
}

std::string describe_type(const Type& type, const Interface& interface) {
  return fmt::format("{}[{}]", name_of(type.dtype),
                     join(type.sizes, [&](const Sym& size) { return describe_size(size, interface); }));
}

}  // namespace fusee
