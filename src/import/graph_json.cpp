#include "import/graph_json.h"

#include <cmath>

#include "core/fork_safety.h"
#include "dispatch/complex_tensors.h"
#include "runtime/strided.h"

#include "import/layout_assertions.h"

namespace fusee::pt2 {
namespace {

using Kind = Argument::Kind;

std::optional<DType> dtype_numbered(int64_t number) {
  const DelayFork delay;
  static const std::map<int64_t, DType> dtypes{
      {1, DType::u8},    {2, DType::i8},   {3, DType::i16},      {4, DType::i32},   {5, DType::i64},  {6, DType::f16},
      {7, DType::f32},   {8, DType::f64},  {12, DType::boolean}, {13, DType::bf16}, {28, DType::u16}, {29, DType::e4m3},
      {30, DType::e5m2}, {34, DType::u32}, {35, DType::u64},     {10, DType::c64},  {11, DType::c128}};
  return dtypes.contains(number) ? std::optional(dtypes.at(number)) : std::nullopt;
}

constexpr int64_t strided_layout = 7;

/// JSON has no number for these three.
double real_in(const Json& value) {
  if (value == "Infinity") return INFINITY;
  if (value == "-Infinity") return -INFINITY;
  return value == "NaN" ? NAN : value.get<double>();
}

Size read_size(const Json& size) {
  const auto& [kind, value] = choice_in(size);
  if (kind == "as_int") return {"", integer_in(value)};
  const Json* hint = member(value, "hint");
  Size result{text_in(value.at("expr_str")),
              hint != nullptr ? std::optional(integer_in(hint->at("as_int"))) : std::nullopt};
  require<BadFile>(!result.expression.empty(), "a size has an empty expression");
  return result;
}

Argument read_argument(const Json& argument, int depth);

Argument read_as(std::string_view kind, const Json& value, int depth) {
  require<Unsupported>(depth <= most_nesting, "it nests more than {} levels deep", most_nesting);
  const auto constant = [](Value held) { return Argument{Kind::constant, std::move(held)}; };
  const auto list_of = [&](std::string_view item_kind) {
    Argument list{Kind::list};
    for (const Json& item : items_of(value)) list.items.push_back(read_as(item_kind, item, depth + 1));
    return list;
  };
  if (kind == "as_none") return {};
  if (kind == "as_tensor") return {Kind::tensor, {}, text_in(value.at("name"))};
  if (kind == "as_name") return {Kind::number, {}, text_in(value)};
  if (kind == "as_int") return constant(integer_in(value));
  if (kind == "as_float") return constant(real_in(value));
  if (kind == "as_complex") return constant(complex_number(real_in(value.at("real")), real_in(value.at("imag"))));
  if (kind == "as_bool") return constant(value.get<bool>());
  if (kind == "as_string" || kind == "as_operator") return constant(text_in(value));
  // Values have neither strides nor a device, so no operator looks at these.
  if (kind == "as_device" || kind == "as_memory_format" || (kind == "as_layout" && value == strided_layout))
    return constant("");
  if (kind == "as_scalar_type" && dtype_numbered(integer_in(value)))
    return constant(*dtype_numbered(integer_in(value)));
  if (kind == "as_sym_int" || kind == "as_sym_float" || kind == "as_sym_bool" || kind == "as_optional_tensor")
    return read_argument(value, depth + 1);
  if (kind == "as_graph")
    return {.kind = Kind::graph, .graph = std::make_shared<const Graph>(read_graph(value.at("graph"), depth + 1))};
  for (const std::string_view item : {"as_tensor", "as_int", "as_float", "as_bool", "as_string", "as_sym_int",
                                      "as_sym_float", "as_sym_bool", "as_optional_tensor"})
    if (kind.starts_with(item) && kind.substr(item.size()) == "s") return list_of(item);
  return {Kind::unknown, {}, std::string(kind)};
}

Argument read_argument(const Json& argument, int depth) {
  const auto& [kind, value] = choice_in(argument);
  return read_as(kind, value, depth);
}

std::string operator_name(std::string target) {
  constexpr std::string_view prefix = "torch.ops.";
  constexpr std::string_view no_overload = ".default";
  const size_t dot = target.find('.', prefix.size());
  if (!target.starts_with(prefix) || dot == std::string::npos) return target;
  target.replace(dot, 1, "::");
  if (target.ends_with(no_overload)) target.resize(target.size() - no_overload.size());
  return target.substr(prefix.size());
}

/// From the last `File "folder/model.py", line 7, in forward`. The folder is no business of whoever gets the model.
std::string last_line(std::string_view trace) {
  constexpr std::string_view marker = "\", line ";
  const size_t end = trace.rfind(marker);
  if (end == std::string_view::npos || end == 0) return "";
  const size_t start = trace.find_last_of("/\\\"", end - 1) + 1;
  const std::string_view number = trace.substr(end + marker.size());
  return fmt::format("{}:{}", trace.substr(start, end - start), number.substr(0, number.find_first_of(",\n")));
}

Node read_node(const Json& json, int depth) {
  constexpr int positional = 1;
  Node node{operator_name(text_in(json.at("target")))};
  for (const Json& input : items_of(json.at("inputs"))) {
    const Json* kind = member(input, "kind");
    const bool follows_keyword = !node.inputs.empty() && !node.inputs.back().first.empty();
    node.inputs.emplace_back(
        kind != nullptr && *kind == positional && !follows_keyword ? "" : text_in(input.at("name")),
        read_argument(input.at("arg"), depth));
  }
  for (const Json& output : items_of(json.at("outputs"))) node.outputs.push_back(read_argument(output, depth));
  if (const Json* trace = member(json.at("metadata"), "stack_trace")) node.line = last_line(text_in(*trace));
  return node;
}

}  // namespace

const Json::object_t::value_type& choice_in(const Json& value) {
  require<BadFile>(members_of(value).size() == 1, "a choice in it has {} members", value.size());
  return *members_of(value).begin();
}

TensorMeta read_tensor_meta(const Json& json) {
  TensorMeta meta{.offset = read_size(json.at("storage_offset")), .is_on_cuda = json.at("device").at("type") == "cuda"};
  if (json.at("layout") == strided_layout) meta.dtype = dtype_numbered(integer_in(json.at("dtype")));
  require<Unsupported>(json.at("sizes").size() <= most_dimensions, "a tensor has more than {} dimensions",
                       most_dimensions);
  for (const Json& size : items_of(json.at("sizes"))) meta.sizes.push_back(read_size(size));
  for (const Json& stride : items_of(json.at("strides"))) meta.strides.push_back(read_size(stride));
  require<BadFile>(!meta.dtype || meta.sizes.size() == meta.strides.size(), "a tensor lacks strides");
  return meta;
}

Graph read_graph(const Json& json, int depth) {
  Graph graph;
  for (const Json& input : items_of(json.at("inputs"))) graph.inputs.push_back(read_argument(input, depth));
  for (const Json& output : items_of(json.at("outputs"))) graph.outputs.push_back(read_argument(output, depth));
  for (const Json& node : items_of(json.at("nodes"))) graph.nodes.push_back(read_node(node, depth));
  for (const auto& [name, meta] : members_of(json.at("tensor_values"))) graph.tensors[name] = read_tensor_meta(meta);
  for (const auto& [name, size] : members_of(json.at("sym_int_values"))) graph.integers[name] = read_size(size);
  drop_layout_assertions(graph);
  return graph;
}

}  // namespace fusee::pt2
