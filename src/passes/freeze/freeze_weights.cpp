#include "passes/freeze/freeze_weights.h"

#include <algorithm>
#include <map>

#include "core/counters.h"
#include "dispatch/trace.h"
#include "graph/index_values.h"
#include "graph/resemblance.h"
#include "graph/rewrite.h"
#include "graph/spans.h"
#include "ops/arithmetic.h"
#include "ops/experts.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "passes/analysis/signs.h"
#include "passes/freeze/cell_layout.h"
#include "passes/freeze/frozen_inputs.h"
#include "passes/freeze/packed_weights.h"
#include "passes/freeze/weight_formats.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

struct Projection {
  Node* matmul = nullptr;
  /// [depth, columns], or [groups, depth, columns].
  const Node* weights = nullptr;
  /// The last node that the merged matmul stands for, and the row that is added on the way there.
  Node* end = matmul;
  const Node* bias = nullptr;

  bool is_grouped() const { return matmul->op == Prim::grouped_matmul; }
  const Sym& columns() const { return weights->sizes().back(); }
};

/// Projections of the same activations that become one matmul.
struct Bundle {
  std::vector<Projection> members;
  /// It may be null on a GPU, where weights without scales are a plain matrix.
  const WeightFormat* format = nullptr;
  /// Set for integers on a CPU.
  std::optional<CellLayout> cells;
  Tensors packed;
  Tensors bias;
};

/// Whether a graph writes to slots of an input that a table names, as a step of generation does.
bool fills_cache(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const auto& node) {
    return node->op == Prim::update && node->operands[0]->op == Prim::input && node->operands[1]->op == Prim::gather;
  });
}

/// Whether the number of rows must change no bit of a product. A sequence is promised the same bits in any batch. And
/// before a quantised layer, a last bit that depended on the batch would become a whole step.
bool needs_sums_in_order(const Graph& graph, const Freezing& freezing, const Target& target) {
  // AMX has an order of its own, and is too fast to give up.
  if (freezing.format == "bf16" && target.has_matrix_unit) return false;
  return freezing.format.starts_with("int") || encodes_sequences(graph) || fills_cache(graph);
}

/// [groups, depth, columns] as one matrix [columns, depth], in which each group starts a panel.
Tensor stacked(const Tensor& matrices) {
  const Sym columns = round_up(matrices.size(2), WeightFormat::panel_width);
  return reshape(pad(transpose(matrices, 1, 2), 1, 0, columns - matrices.size(2), 0.0),
                 {matrices.size(0) * columns, matrices.size(1)});
}

/// Of the runs of equal `numbers`. Those beyond the last are empty.
Tensor bounds_of_runs(const Tensor& numbers, const Sym& groups) {
  const Sym& count = numbers.size(0);
  const Tensor starts = cast(less(take(numbers, 0, maximum(iota(count) - 1, 0)), numbers), DType::i64);
  return count_below(call_primitive(Prim::scan, {starts}, {Shape{0}, std::string("sum")}), min(count, groups) + 1);
}

class Freezer {
 public:
  Freezer(Graph& graph, const Freezing& freezing, const Target& target, std::vector<WeightNote>& notes)
      : graph_(graph),
        freezing_(freezing),
        target_(target),
        notes_(notes),
        users_(users_of(graph)),
        frozen_(graph, freezing.inputs),
        sums_in_order_(needs_sums_in_order(graph, freezing, target)) {}

  int run(const FreezingSwitches& switches) {
    find_bundles(switches);
    int count = 0;
    for (Bundle& bundle : bundles_) {
      if (bundle.members.size() > 1) take_in_users(bundle.members);
      pack(bundle);
      count += static_cast<int>(bundle.members.size());
      counter("rewrites.merge_projections") += static_cast<double>(bundle.members.size() - 1);
    }
    const TraceScope trace(graph_);
    rewrite_many(graph_, [&](Node& node, Replacements& replacements) { replace(node, replacements); });
    remove_dead_code(graph_);
    frozen_.empty_unread_sources();
    return count;
  }

 private:
  /// The format that keeps a projection's results as they are, or null if there is none.
  static const WeightFormat* exact_format(const Projection& projection) {
    const DType dtype = projection.weights->type.dtype;
    // Beside packed bf16, some processors would round wider activations to bf16.
    const bool has_one =
        dtype == DType::f32 || (dtype == DType::bf16 && projection.matmul->operands[0]->type.dtype == dtype);
    return has_one ? &weight_format(name_of(dtype)) : nullptr;
  }

  const WeightFormat& stored_format(const std::string& name, bool has_unsigned_rows) const {
    if (name == "int8" && has_unsigned_rows) return weight_format("i8");
    return weight_format(name == "int4" && !target_.is_gpu() ? "int4_normal" : name);
  }

  void find_bundles(const FreezingSwitches& switches) {
    const WeightFormats formats(graph_, freezing_, target_, frozen_);
    std::map<std::tuple<const Node*, const WeightFormat*, DType>, size_t> numbers;
    for (const auto& node : graph_.nodes) {
      const Node* weights = packable_weights(*node, frozen_);
      if (weights == nullptr) continue;
      // Only a convolution's matmul has a layout by now.
      const bool is_convolution = !target_.is_gpu() && !node->layout.order.empty();
      if (is_convolution && !switches.packs_convolutions) continue;
      const Projection projection{node.get(), weights};
      const std::vector<WeightNote> chosen = formats.choose(*node, *projection.weights);
      for (const WeightNote& each : chosen)
        if (!freezing_.format.empty() && std::ranges::count(notes_, each) == 0) notes_.push_back(each);
      const WeightNote& note = chosen[0];
      // Packed as floats, these would grow.
      if (note.format.empty() && frozen_.are_quantized(weights)) continue;
      const WeightFormat* format =
          note.format.empty() ? exact_format(projection)
                              : &stored_format(note.format, is_convolution && is_never_negative(*node->operands[0]));
      if (target_.is_gpu() ? projection.is_grouped() : format == nullptr) continue;
      counter("rewrites.pack_convolutions") += is_convolution ? 1 : 0;
      // Each convolution has an epilogue of its own.
      const bool merges = switches.merges_projections && !is_convolution && !projection.is_grouped();
      const auto key = std::tuple(merges ? node->operands[0] : node.get(), format, projection.weights->type.dtype);
      const size_t number = numbers.try_emplace(key, bundles_.size()).first->second;
      if (number == bundles_.size()) bundles_.push_back({.format = format});
      if (!target_.is_gpu() && format->is_integer())
        bundles_[number].cells = choose_cells(*node->operands[0], *format, target_, is_convolution);
      bundles_[number].members.push_back(projection);
    }
    // A GPU reads a lone matrix well where it lies.
    std::erase_if(bundles_, [&](const Bundle& bundle) {
      const bool shrinks =
          bundle.format != nullptr && bundle.format->bits < 8 * byte_size(bundle.members[0].weights->type.dtype);
      return target_.is_gpu() && bundle.members.size() == 1 && !shrinks;
    });
  }

  /// A bias and a rounding that follow every member follow the merged matmul instead, as its epilogue.
  void take_in_users(std::vector<Projection>& members) const {
    const auto only_user = [&](const Projection& member) {
      return users_.at(member.end).size() == 1 ? users_.at(member.end)[0] : nullptr;
    };
    const auto bias_of = [&](const Projection& member) -> const Node* {
      const Node* add = only_user(member);
      if (add == nullptr || add->op != Prim::add) return nullptr;
      const Node* row = repeated_value(add->operands[add->operands[0] == member.end ? 1 : 0], 1);
      return frozen_.holds(row) ? row : nullptr;
    };
    if (std::ranges::all_of(members, bias_of))
      for (Projection& member : members)
        std::tie(member.bias, member.end) = std::pair(bias_of(member), only_user(member));
    const auto rounds_alike = [&](const Projection& member) {
      const Node* user = only_user(member);
      return user != nullptr && user->op == Prim::cast && user->type.dtype == only_user(members[0])->type.dtype;
    };
    if (std::ranges::all_of(members, rounds_alike))
      for (Projection& member : members) member.end = only_user(member);
  }

  bool is_plain(const Bundle& bundle) const {
    return target_.is_gpu() && (bundle.format == nullptr || !bundle.format->has_scales());
  }

  Tensors pack_matrix(const Tensor& matrix, const Bundle& bundle) const {
    const WeightFormat& format = *bundle.format;
    if (target_.is_gpu()) return pack_weights(matrix, format, 1, format.is_integer() ? WeightFormat::group : 0);
    constexpr int width = WeightFormat::panel_width;
    if (!bundle.cells) return pack_weights(matrix, format, width);
    // A slice of the panels can pass back through the rotation, but not through padding.
    const Tensor whole_panels = pad(matrix, 0, 0, round_up(matrix.size(0), width) - matrix.size(0), 0.0);
    return pack_weights(weights_for_cells(whole_panels, *bundle.cells), format, width,
                        format.has_cell_scales() ? bundle.cells->cell : 0);
  }

  void pack(Bundle& bundle) {
    std::vector<const Node*> matrices;
    std::vector<const Node*> rows;
    for (const Projection& member : bundle.members) {
      matrices.push_back(member.weights);
      if (member.bias != nullptr) rows.push_back(member.bias);
    }
    bundle.packed = frozen_.add_packing(matrices, [&](Tensors parts) -> Tensors {
      for (Tensor& part : parts) part = part.rank() == 3 ? stacked(part) : transpose(part, 0, 1);
      const Tensor matrix = concat(parts, 0);
      if (!is_plain(bundle)) return pack_matrix(matrix, bundle);
      return {bundle.format != nullptr && bundle.format->name == "bf16" ? cast(matrix, DType::bf16) : matrix};
    });
    if (!rows.empty())
      bundle.bias = frozen_.add_packing(rows, [](const Tensors& parts) { return Tensors{concat(parts, 0)}; });
    by_first_member_[bundle.members[0].matmul] = &bundle;
    const Node* weights = bundle.members[0].weights;
    if (bundle.members.size() == 1 && weights->op == Prim::permute && weights->dims() == Dims{1, 0})
      by_table_[weights->operands[0]] = &bundle;
  }

  /// [columns, depth].
  Tensor matrix_of(const Bundle& bundle, const Type& type) const {
    return is_plain(bundle) ? cast(bundle.packed[0], type.dtype) : unpack_weights(bundle.packed, *bundle.format, type);
  }

  /// An embedding that shares its weights with the last layer reads them packed, so that nothing needs the originals.
  /// It gives null if it cannot.
  Node* gather_from(const Bundle& bundle, const Node& gather) const {
    const Type& table = gather.operands[0]->type;
    if (!bundle.cells) return graph_.replay(gather, matrix_of(bundle, table).node);
    // Only whole rows can be rotated back.
    const int last = gather.rank() - 1;
    const Index index = every_position(gather.sizes());
    if (last < 0 || gather.sizes()[last] != table.sizes[1] || index_value(*gather.operands[2], index) != index[last] ||
        !is_constant_along(gather.operands[1], last))
      return nullptr;
    const Tensor numbers = squeeze(slice(traced_tensor(gather.operands[1]), last, 0, 1), {last});
    const Tensor padded =
        matrix_of(bundle, {DType::f32, {table.sizes[0], round_up(table.sizes[1], bundle.cells->cell)}});
    return cast(weights_from_cells(take(padded, 0, numbers), *bundle.cells), table.dtype).node;
  }

  /// [rows, columns].
  Tensor product_with(const Bundle& bundle, const Node& matmul, const Sym& columns) const {
    const Shape& sizes = matmul.operands[0]->sizes();
    const Sym rows = product(std::span(sizes).first(sizes.size() - 1));
    std::vector<Node*> operands{bundle.cells ? in_cells(graph_, matmul.operands[0], *bundle.cells, *bundle.format)
                                             : graph_.reshape(matmul.operands[0], {rows, sizes.back()})};
    if (target_.is_gpu()) {
      const Tensor matrix = matrix_of(bundle, {matmul.operands[1]->type.dtype, {columns, sizes.back()}});
      return traced_tensor(graph_.add(Prim::matmul, {operands[0], transpose(matrix, 0, 1).node}));
    }
    // A column's one scale is left to the epilogue.
    const bool scales_later = bundle.cells && !bundle.format->has_cell_scales();
    for (const Tensor& part : std::span(bundle.packed).first(scales_later ? 1 : bundle.packed.size()))
      operands.push_back(part.node);
    const bool is_grouped = matmul.op == Prim::grouped_matmul;
    const Sym groups = is_grouped ? matmul.operands[1]->sizes()[0] : 1;
    if (is_grouped)
      operands.insert(operands.end(),
                      {matmul.operands[2], bounds_of_runs(traced_tensor(matmul.operands[2]), groups).node});
    counter("rewrites.pack_experts") += is_grouped ? 1 : 0;
    const Attributes attributes{std::string(bundle.format->name), columns, Sym(bundle.cells ? bundle.cells->cell : 0),
                                sums_in_order_};
    const Tensor sums = traced_tensor(graph_.add(Prim::packed_matmul, operands, attributes));
    if (!scales_later) return sums;
    const Tensor scales = slice(reshape(bundle.packed[1], {groups, bundle.packed[1].numel() / groups}), 1, 0, columns);
    return sums * (is_grouped ? take(scales, 0, traced_tensor(matmul.operands[2])) : squeeze(scales, {0}));
  }

  void replace(Node& node, Replacements& replacements) {
    if (node.op == Prim::gather && by_table_.contains(node.operands[0]))
      if (Node* rows = gather_from(*by_table_.at(node.operands[0]), node)) replacements[&node] = rows;
    if (!by_first_member_.contains(&node)) return;

    const Bundle& bundle = *by_first_member_.at(&node);
    Sym columns = 0;
    for (const Projection& member : bundle.members) columns = columns + member.columns();
    Tensor merged = product_with(bundle, node, columns);
    if (!bundle.bias.empty()) merged = merged + bundle.bias[0];
    merged = cast(merged, bundle.members[0].end->type.dtype);
    Sym start = 0;
    for (const Projection& member : bundle.members) {
      replacements[member.end] = reshape(slice(merged, 1, start, member.columns()), member.end->sizes()).node;
      start = start + member.columns();
    }
  }

  Graph& graph_;
  const Freezing& freezing_;
  const Target& target_;
  std::vector<WeightNote>& notes_;
  const Users users_;
  FrozenInputs frozen_;
  const bool sums_in_order_;
  std::vector<Bundle> bundles_;
  std::unordered_map<const Node*, const Bundle*> by_first_member_;
  std::unordered_map<const Node*, const Bundle*> by_table_;
};

}  // namespace

int freeze_weights(Graph& graph, const Freezing& freezing, const Target& target, const FreezingSwitches& switches,
                   std::vector<WeightNote>& notes) {
  return Freezer(graph, freezing, target, notes).run(switches);
}

}  // namespace fusee
