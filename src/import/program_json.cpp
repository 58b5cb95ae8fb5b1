// The signature of an exported program, and the tensors that are stored beside its graph.

#include <algorithm>

#include "import/archive.h"
#include "import/argument_trees.h"
#include "import/graph_json.h"
#include "runtime/strided.h"

namespace fusee::pt2 {
namespace {

/// A change of the minor version only adds fields.
constexpr int64_t schema_version = 8;
constexpr uint64_t most_json_bytes = uint64_t{512} << 20;
/// Only a tensor that repeats its elements can be larger than its entry.
constexpr uint64_t most_expanded_bytes = uint64_t{1} << 30;

Json parse(const Entries& entries, const std::string& name) {
  require<Unsupported>(entries.size(name) <= most_json_bytes, "its entry {} has more than {} bytes", name,
                       most_json_bytes);
  return Json::parse(entries.read(name));
}

void check_version(const Json& program) {
  const int64_t major = integer_in(program.at("schema_version").at("major"));
  const Json* version = member(program, "torch_version");
  require<Unsupported>(major == schema_version,
                       "it has version {} of the schema, from PyTorch {}, but Fusee reads {}. {}", major,
                       version != nullptr ? text_in(*version) : "of old", schema_version,
                       major > schema_version ? "Upgrade Fusee, or export with an earlier PyTorch"
                                              : "Export it again with PyTorch 2.11 or later");
}

void check_extent(const StoredTensor& tensor, uint64_t entry_bytes) {
  const std::optional<size_t> bytes = checked_bytes(tensor.dtype, tensor.sizes);
  require<BadFile>(bytes && *bytes <= std::max(entry_bytes, most_expanded_bytes), "'{}' has impossible sizes",
                   tensor.name);
  if (*bytes == 0) return;
  require<Unsupported>(entry_bytes > 0, "'{}' was saved without its data. Export a model that has real weights",
                       tensor.name);
  __int128 last = tensor.offset;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) last += __int128{tensor.sizes[dim] - 1} * tensor.strides[dim];
  require<BadFile>(tensor.offset >= 0 &&
                       std::ranges::all_of(tensor.strides, [](int64_t stride) { return stride >= 0; }) &&
                       (last + 1) * byte_size(tensor.dtype) <= entry_bytes,
                   "'{}' reaches outside its entry", tensor.name);
}

class Payloads {
 public:
  Payloads(const std::string& model, const Entries& entries)
      : entries_(entries),
        weights_(parse(entries, fmt::format("data/weights/{}_weights_config.json", model))),
        constants_(parse(entries, fmt::format("data/constants/{}_constants_config.json", model))) {}

  /// Its number in `stored`.
  size_t add(const std::string& name, std::vector<StoredTensor>& stored) {
    const bool is_weight = weights_.at("config").contains(name);
    const Json& payload = (is_weight ? weights_ : constants_).at("config").at(name);
    require<Unsupported>(
        payload.at("use_pickle") == false,
        "'{}' is pickled, as a subclass of Tensor is, and Fusee never unpickles. Export plain tensors: "
        "run_decompositions({{}}) on the exported program unwraps those of torchao",
        name);
    const TensorMeta meta = read_tensor_meta(payload.at("tensor_meta"));
    require<Unsupported>(meta.dtype.has_value(), "'{}' has a dtype or a layout that Fusee lacks", name);
    const auto number = [&](const Size& size) {
      require<BadFile>(size.expression.empty(), "'{}' has a symbolic size", name);
      return *size.example;
    };
    StoredTensor tensor{name, (is_weight ? "data/weights/" : "data/constants/") + text_in(payload.at("path_name")),
                        *meta.dtype};
    std::ranges::transform(meta.sizes, std::back_inserter(tensor.sizes), number);
    std::ranges::transform(meta.strides, std::back_inserter(tensor.strides), number);
    tensor.offset = number(meta.offset);
    check_extent(tensor, entries_.size(tensor.entry));
    const auto [entry, is_new] =
        numbers_.try_emplace({tensor.entry, tensor.dtype, tensor.sizes, tensor.strides, tensor.offset}, stored.size());
    if (is_new) stored.push_back(std::move(tensor));
    return entry->second;
  }

 private:
  const Entries& entries_;
  Json weights_;
  Json constants_;
  std::map<std::tuple<std::string, DType, std::vector<int64_t>, std::vector<int64_t>, int64_t>, size_t> numbers_;
};

/// PyTorch unwraps a subclass `a.weight` into `a.parametrizations.weight.original0` and so on. Both names count.
void add_names(const std::string& name, std::vector<std::string>& names) {
  constexpr std::string_view infix = "parametrizations.";
  const size_t start = name.rfind(infix);
  const size_t end = name.rfind(".original");
  if (start != std::string::npos && end != std::string::npos && end > start + infix.size())
    names.push_back(name.substr(0, end).erase(start, infix.size()));
  names.push_back(name);
}

void read_signature(const Json& module, Payloads& payloads, Program& program) {
  const Json::array_t& inputs = items_of(module.at("signature").at("input_specs"));
  const Json::array_t& outputs = items_of(module.at("signature").at("output_specs"));
  require<BadFile>(inputs.size() == program.graph.inputs.size() && outputs.size() == program.graph.outputs.size(),
                   "its signature does not fit its graph");
  program.parameters.resize(inputs.size());
  program.results.resize(outputs.size());
  // By the kind of input and its name.
  std::map<std::string, size_t> positions;
  Leaves arguments;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [kind, spec] = choice_in(inputs[i]);
    if (kind == "user_input" || kind == "constant_input") {
      arguments.emplace_back(&program.graph.inputs[i], &program.parameters[i].name);
      positions["user_input " + program.graph.inputs[i].name] = i;
      continue;
    }
    require<Unsupported>(kind == "parameter" || kind == "buffer" || kind == "tensor_constant",
                         "its graph takes a {}, which only PyTorch can run", kind);
    const std::string& name = text_in(spec.at(kind + "_name"));
    const size_t stored = payloads.add(name, program.stored);
    program.parameters[i].stored = stored;
    if (kind == "parameter") add_names(name, program.stored[stored].parameter_names);
    positions[(kind == "parameter" ? "parameter " : "buffer ") + name] = i;
  }
  Leaves results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto& [kind, spec] = choice_in(outputs[i]);
    if (kind == "user_output" || kind == "loss_output") {
      results.emplace_back(&program.graph.outputs[i], &program.results[i].name);
      continue;
    }
    require<Unsupported>(kind.ends_with("_mutation"), "its graph gives a {}, but Fusee only runs inference", kind);
    const std::string written = kind.substr(0, kind.rfind('_'));
    const auto position = positions.find(written + ' ' + text_in(spec.at(written + "_name")));
    require<BadFile>(position != positions.end(), "it writes something that it does not take");
    program.results[i].overwrites = position->second;
  }
  program.structure = name_leaves(module, arguments, results);
}

}  // namespace

Program read_program(const std::string& model, const Entries& entries) try {
  const Json json = parse(entries, fmt::format("models/{}.json", model));
  check_version(json);
  Program program{read_graph(json.at("graph_module").at("graph"))};
  Payloads payloads(model, entries);
  read_signature(json.at("graph_module"), payloads, program);
  for (const auto& [symbol, range] : members_of(json.at("range_constraints"))) {
    SizeRange& own = program.ranges[symbol];
    if (const Json* lowest = member(range, "min_val")) own.lowest = integer_in(*lowest);
    if (const Json* highest = member(range, "max_val")) own.highest = std::min(integer_in(*highest), own.highest);
  }
  if (const Json* guards = member(json, "guards_code"))
    for (const Json& guard : items_of(*guards)) program.guards.push_back(text_in(guard));
  return program;
} catch (const Json::exception& error) {
  fail<BadFile>("its JSON is not what PyTorch writes ({})", reason_of(error));
}

}  // namespace fusee::pt2
