#include "import/signature.h"

#include <algorithm>
#include <set>

#include "dispatch/trace.h"
#include "ops/numbers/expressions.h"

namespace fusee::pt2 {
namespace {

constexpr size_t most_sizes = 1024;
/// How far from its example a size is tried, for a guard that is no polynomial.
constexpr int64_t furthest_try = 1 << 14;

Number no_argument(const std::vector<std::string>&, std::optional<int64_t>) {
  fail<BadFile>("a size names an argument");
}

const Size& value_of_integer(const Graph& graph, const Argument& number, const std::string& name) {
  require<Unsupported>(graph.integers.contains(number.name), "its argument '{}' is a float or a bool that varies",
                       name);
  return graph.integers.at(number.name);
}

/// Adds the symbol of a size that is `a * symbol + b`.
void solve(const Size& size, bool is_integer, const Program& program, Signature& signature) {
  if (size.expression.empty() || !size.example) return;
  std::vector<std::string> names;
  const auto symbol = [&](const std::string& name) {
    names.push_back(name);
    return Number(Sym::size(0, 0, 2));
  };
  const Sym value = integer_of(evaluate_expression(size.expression, {symbol, &no_argument}));
  if (names.size() != 1 || lone_symbol(value) == nullptr || signature.symbols.contains(names[0])) return;
  require<Unsupported>(signature.symbols.size() < most_sizes, "more than {} of its sizes vary", most_sizes);
  SizeRange range = program.ranges.contains(names[0]) ? program.ranges.at(names[0]) : SizeRange();
  // PyTorch traces as if no size were 0 or 1, and then lets those through.
  if (range.lowest <= 2 && is_integer) range.lowest = std::clamp<int64_t>(range.lowest, -SizeRange::unbounded, 1);
  if (range.lowest <= 2 && !is_integer) range.lowest = range.lowest == 1 ? 1 : 0;
  const __int128 example = (__int128{*size.example} - value.constant()) / value.terms()[0].coefficient;
  require<Unsupported>(example >= range.lowest && example <= range.highest,
                       "the size {} of its example is outside its range", *size.example);
  range.example = static_cast<int64_t>(example);
  signature.symbols[names[0]] = static_cast<int>(signature.interface.sizes.size());
  signature.interface.sizes.push_back(range);
}

/// The spellings of an argument's name, by how PyTorch traced `forward`.
std::vector<std::string> spellings_of(std::span<const std::string> keys) {
  const auto dotted = [](std::string start, std::span<const std::string> rest) {
    for (const std::string& key : rest) start += '.' + key;
    return start;
  };
  if (keys.empty()) return {};
  if (keys.size() == 1) return {keys[0]};
  return {dotted(keys[0], keys.subspan(1)), dotted(keys[0] + '_' + keys[1], keys.subspan(2)),
          dotted(keys[1], keys.subspan(2))};
}

class Guards {
 public:
  Guards(const Program& program, const Interface& interface) : interface_(interface) {
    for (const Port& port : interface.inputs) ports_[port.name] = &port;
    for (size_t i = 0; i < program.parameters.size(); ++i) {
      if (program.parameters[i].stored) continue;
      flat_names_[std::to_string(flat_names_.size())] = program.parameters[i].name;
      if (const auto* integer = program.graph.inputs[i].constant.get_if<Sym>())
        integers_[program.parameters[i].name] = *integer;
    }
  }

  /// Empty if it always holds.
  std::vector<Condition> conditions_in(const std::string& text, std::vector<std::string>& notes) const {
    // The runtime gives each program row-major inputs, and no result depends on their strides.
    if (text.find(".stride()") != std::string::npos || text.find(".storage_offset()") != std::string::npos) return {};
    fusee::Graph assumed;
    const TraceScope trace(assumed);
    std::set<int> ids;
    const Sym margin = margin_in(text, [&](const Atom& size) {
      ids.insert(size.id);
      return std::optional<Sym>();
    });
    // Arithmetic that a Sym cannot hold, such as a square root, has fixed its operands.
    const bool fixes_sizes = std::ranges::any_of(assumed.guards, &Guard::is_equality);
    require<Unsupported>(assume_at_most(0, margin), "its example breaks its own guard `{}`", text);
    if (fixes_sizes && ids.size() == 1) return interval_for(text, *ids.begin());
    std::vector<Condition> conditions;
    for (const auto& [value, is_equality] : assumed.guards) {
      const std::string said =
          is_equality ? fmt::format("{} == 0, which the guard `{}` needs fixed", describe_size(value, interface_), text)
                      : text;
      if (is_equality) notes.push_back("calls must have " + said);
      conditions.push_back({is_equality ? min(value, -value) : value, said});
    }
    return conditions;
  }

 private:
  /// The guard holds where this is not negative. `replacement` may give a size's value.
  Sym margin_in(const std::string& text, FunctionRef<std::optional<Sym>(const Atom&)> replacement) const {
    const auto no_symbol = [](const std::string&) -> Number { fail<BadFile>("a guard names a symbol"); };
    const auto argument = [&](const std::vector<std::string>& keys, std::optional<int64_t> dim) {
      return Number(substitute(measure(keys, dim, text), replacement));
    };
    return margin_of(evaluate_expression(text, {no_symbol, argument}));
  }

  /// For a guard on one size: the values around the example's for which it holds, found by trying each.
  std::vector<Condition> interval_for(const std::string& text, int id) const {
    const SizeRange& range = interface_.sizes[id];
    const auto holds_at = [&](int64_t value) {
      if (value < range.lowest || value > range.highest || std::abs(value - range.example) > furthest_try) return false;
      try {
        return margin_in(text, [&](const Atom&) { return std::optional<Sym>(value); }).hint() >= 0;
      } catch (const Error&) {
        return false;
      }
    };
    int64_t lowest = range.example;
    int64_t highest = range.example;
    while (holds_at(lowest - 1)) --lowest;
    while (holds_at(highest + 1)) ++highest;
    const Sym size = Sym::size(id, range.lowest, range.example);
    return {{min(size - lowest, highest - size),
             fmt::format("{}, so {} from {} to {}", text, describe_size(size, interface_), lowest, highest)}};
  }

  Sym measure(const std::vector<std::string>& keys, std::optional<int64_t> dim, const std::string& text) const {
    std::vector<std::string> names = spellings_of(keys);
    if (keys.size() == 2 && keys[0] == "flat_args" && flat_names_.contains(keys[1]))
      names.push_back(flat_names_.at(keys[1]));
    for (const std::string& name : names) {
      if (!dim && integers_.contains(name)) return integers_.at(name);
      if (!ports_.contains(name)) continue;
      const Port& port = *ports_.at(name);
      if (!dim && port.value) return *port.value;
      if (dim && *dim >= 0 && *dim < port.type.rank()) return port.type.sizes[*dim];
    }
    fail<Unsupported>("Fusee cannot tell which argument the guard `{}` is about", text.substr(0, 200));
  }

  const Interface& interface_;
  std::map<std::string, const Port*> ports_;
  std::map<std::string, Sym> integers_;
  std::map<std::string, std::string> flat_names_;
};

/// Guards may leave a size no value but its example's, though PyTorch still has it as a symbol.
void note_fixed_sizes(Signature& signature) {
  const Interface& interface = signature.interface;
  std::map<int, std::vector<const Condition*>> by_size;
  for (const Condition& condition : interface.conditions) {
    std::set<int> ids;
    substitute(condition.value, [&](const Atom& size) {
      ids.insert(size.id);
      return std::optional<Sym>();
    });
    if (ids.size() == 1) by_size[*ids.begin()].push_back(&condition);
  }
  for (const auto& [id, conditions] : by_size) {
    const auto [lowest, highest, example] = interface.sizes[id];
    std::vector<int64_t> values(interface.sizes.size());
    const Condition* obstacle = nullptr;
    const auto admits = [&](int64_t value) {
      // PyTorch's guards say nothing of 0 and 1.
      if (value < std::max<int64_t>(lowest, 2) || value > highest) return false;
      values[id] = value;
      const auto broken =
          std::ranges::find_if(conditions, [&](const Condition* it) { return it->value.evaluate(values) < 0; });
      if (broken != conditions.end() && obstacle == nullptr) obstacle = *broken;
      return broken == conditions.end();
    };
    bool varies = example < SizeRange::unbounded / 2 && admits(2 * example);
    for (int64_t step = 1; !varies && step <= furthest_try; ++step)
      varies = admits(example - step) || admits(example + step);
    if (varies || obstacle == nullptr || std::ranges::count(signature.notes, "calls must have " + obstacle->text) > 0)
      continue;
    signature.notes.push_back(fmt::format("calls must have {} == {}, which the guard `{}` needs fixed",
                                          describe_size(Sym::size(id, 0, 0), interface), example, obstacle->text));
  }
}

Port port_for(const Graph& graph, const Argument& input, const std::string& name, const Signature& signature,
              const Shape& values) {
  if (input.kind == Argument::Kind::number)
    return {name, {DType::i64, {}}, false, evaluate_size(value_of_integer(graph, input, name), signature, values)};
  const TensorMeta& meta = meta_of(graph, input);
  require<Unsupported>(meta.dtype.has_value(), "its argument '{}' has a dtype or a layout that Fusee lacks", name);
  Port port{name, {*meta.dtype}};
  for (const Size& size : meta.sizes) port.type.sizes.push_back(evaluate_size(size, signature, values));
  return port;
}

}  // namespace

const TensorMeta& meta_of(const Graph& graph, const Argument& tensor) {
  require<BadFile>(tensor.kind == Argument::Kind::tensor && graph.tensors.contains(tensor.name),
                   "its graph does not describe the tensor '{}'", tensor.name);
  return graph.tensors.at(tensor.name);
}

Sym evaluate_size(const Size& size, const Signature& signature, const Shape& values,
                  const std::function<Sym(const std::string&)>& from_data) {
  if (size.expression.empty()) return *size.example;
  const auto symbol = [&](const std::string& name) {
    if (from_data && !signature.symbols.contains(name)) return Number(from_data(name));
    require<Unsupported>(signature.symbols.contains(name), "it has a size that depends on data");
    const int id = signature.symbols.at(name);
    return Number(signature.interface.sizes[id].highest == 0 ? specialize(values[id]) : values[id]);
  };
  return integer_of(evaluate_expression(size.expression, {symbol, &no_argument}));
}

Signature signature_of(const Program& program) {
  const Graph& graph = program.graph;
  std::vector<std::pair<const Argument&, const std::string&>> arguments;
  for (size_t i = 0; i < graph.inputs.size(); ++i)
    if (!program.parameters[i].stored && graph.inputs[i].kind != Argument::Kind::constant)
      arguments.emplace_back(graph.inputs[i], program.parameters[i].name);

  fusee::Graph unused;
  const TraceScope trace(unused);
  Signature signature{.interface = {.structure = program.structure}};
  for (const auto& [input, name] : arguments)
    if (input.kind != Argument::Kind::number)
      for (const Size& size : meta_of(graph, input).sizes) solve(size, false, program, signature);
  for (const auto& [input, name] : arguments)
    if (input.kind == Argument::Kind::number) solve(value_of_integer(graph, input, name), true, program, signature);

  Interface& interface = signature.interface;
  Shape values;
  for (const SizeRange& range : interface.sizes)
    values.push_back(Sym::size(static_cast<int>(values.size()), range.lowest, range.example));
  for (const auto& [input, name] : arguments)
    interface.inputs.push_back(port_for(graph, input, name, signature, values));
  const Guards guards(program, interface);
  for (const std::string& text : program.guards)
    for (Condition& condition : guards.conditions_in(text, signature.notes))
      interface.conditions.push_back(std::move(condition));
  note_fixed_sizes(signature);
  return signature;
}

}  // namespace fusee::pt2
