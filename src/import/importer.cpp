#include "import/importer.h"

#include <algorithm>

#include "core/interrupts.h"
#include "dispatch/alias.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/control_flow.h"
#include "dispatch/functionalize.h"
#include "dispatch/recording.h"
#include "dispatch/trace.h"
#include "import/autocast.h"
#include "import/custom_calls.h"
#include "import/sharing.h"
#include "import/vmap.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee::pt2 {
namespace {

using Kind = Argument::Kind;

/// A `torch.tensor(...)` of up to so many elements goes into the graph, where it can be folded.
constexpr int64_t most_folded_elements = 1024;

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return name.starts_with(start); });
}

/// `aten::add.Tensor` for `aten::add_.Tensor`, or null.
const Operator* functional_form(std::string name) {
  constexpr std::string_view augmented = "aten::__i";
  const size_t end = std::min(name.find('.'), name.size());
  if (name.starts_with(augmented)) return find_exported_operator(name.erase(augmented.size() - 1, 1));
  if (!name.starts_with("aten::") || name[end - 1] != '_') return nullptr;
  name.erase(end - 1, 1);
  if (name.starts_with("aten::pow.")) name.insert(end, "Tensor_");
  return find_exported_operator(name);
}

/// `aten::add.Tensor` for a node of `aten::add.out`, or null.
const Operator* form_without_out(const Node& node) {
  if (node.inputs.empty() || node.inputs.back().first != "out" || !node.target.ends_with("out")) return nullptr;
  const std::string stem = node.target.substr(0, node.target.size() - std::string_view(".out").size());
  const auto positional = std::ranges::count(node.inputs, "", [](const auto& input) { return input.first; });
  for (const char* overload : {"", ".Tensor", ".self", ".int", ".dim"})
    if (const Operator* op = find_exported_operator(stem + overload))
      if (std::ranges::count(op->schema().arguments, false, &fusee::Argument::is_keyword_only) >= positional) return op;
  return nullptr;
}

Tensor as_value(const Held& held) {
  return std::holds_alternative<Tensor>(held) ? present_value(std::get<Tensor>(held))
                                              : tensor_of(std::get<Number>(held));
}

/// Ends a recording whose guesses have been revised.
struct RecordAgain {};

class Importer {
 public:
  Importer(const Program& program, FunctionRef<std::string(const StoredTensor&)> read, const Signature& signature,
           CustomOperators& custom, DType default_float, Guesser& guesser)
      : program_(program),
        read_(read),
        signature_(signature),
        custom_(custom),
        default_float_(default_float),
        guesser_(guesser),
        recording_(default_float, guesser.guesses()) {}

  /// What PyTorch made of the first result that is of the default dtype here, but another float there.
  std::optional<DType> other_default() const { return other_default_; }
  size_t failures() const { return missing_.size(); }

  Recorded run(std::span<const int64_t> examples) {
    const TraceScope trace = recording_.trace();
    for (const SizeRange& range : signature_.interface.sizes)
      sizes_.push_back(recording_.add_size(range.lowest, examples[sizes_.size()]));
    Scope scope(program_.graph, signature_, sizes_);
    add_inputs(scope);
    result_.guard_origins.resize(recording_.graph().guards.size());
    record_nodes(scope.graph().nodes, scope);
    refuse_missing();
    sharing_.guard();
    recording_.set_origin("the graph's outputs");
    const std::vector<StridedTensor> outputs = take_outputs(scope);
    for (size_t i = 0; i < inputs_.size(); ++i) result_.is_written.push_back(recording_.is_written(i));
    result_.other_guesses = recording_.control_flow().other_guesses();
    result_.graph = recording_.finish(outputs);
    result_.guard_origins.resize(result_.graph.guards.size());
    return std::move(result_);
  }

 private:
  void add_input(const Type& type) { inputs_.push_back(recording_.add_input({type, contiguous_strides(type.sizes)})); }

  void bind(Scope& scope, const Argument& name, const Held& value) {
    if (const auto* tensor = std::get_if<Tensor>(&value); tensor != nullptr && name.kind == Kind::tensor) {
      roots_.try_emplace(tensor->alias->storage, &scope.meta(name));
      const DType declared = scope.meta(name).dtype.value_or(default_float_);
      if (!other_default_ && tensor->dtype() == default_float_ && declared != default_float_ && is_float(declared))
        other_default_ = declared;
      if (const std::vector<Size>& sizes = scope.meta(name).sizes; std::ssize(sizes) == tensor->rank())
        for (int dim = 0; dim < tensor->rank(); ++dim) sharing_.note_size(sizes[dim], tensor->size(dim));
    }
    if (const auto* number = std::get_if<Number>(&value);
        number != nullptr && number->dtype == DType::i64 && scope.graph().integers.contains(name.name))
      sharing_.note_size(scope.graph().integers.at(name.name), integer_of(*number));
    scope.bind(name, value);
  }

  void add_inputs(Scope& scope) {
    const std::vector<Argument>& names = program_.graph.inputs;
    for (size_t i = 0; i < names.size(); ++i) {
      if (program_.parameters[i].stored || names[i].kind == Kind::constant) continue;
      const bool is_integer = names[i].kind == Kind::number;
      add_input(is_integer ? Type{DType::i64} : scope.declared_type(names[i]));
      bind(scope, names[i],
           is_integer ? Number(scope.evaluate(program_.graph.integers.at(names[i].name))) : Held(inputs_.back()));
    }
    const size_t first = inputs_.size();
    for (const StoredTensor& stored : program_.stored) {
      add_input({stored.dtype, {stored.sizes.begin(), stored.sizes.end()}});
      stored_[read(inputs_.back())] = &stored;
    }
    for (size_t i = 0; i < names.size(); ++i)
      if (program_.parameters[i].stored) bind(scope, names[i], inputs_[first + *program_.parameters[i].stored]);
  }

  std::vector<StridedTensor> take_outputs(Scope& scope) {
    std::vector<StridedTensor> outputs;
    std::vector<std::pair<Tensor, Tensor>> writes;
    for (size_t i = 0; i < program_.results.size(); ++i) {
      const Argument& name = program_.graph.outputs[i];
      if (name.kind == Kind::constant) continue;
      const Tensor value = as_value(scope.held(name));
      if (const std::optional<size_t> target = program_.results[i].overwrites) {
        writes.emplace_back(scope.tensor(program_.graph.inputs[*target]), value);
      } else {
        Port& port = result_.outputs.emplace_back(Port{program_.results[i].name, value.type});
        std::ranges::replace_if(port.type.sizes, depends_on_data, Port::from_data);
        outputs.push_back({value, contiguous_strides(value.sizes())});
      }
    }
    for (const auto& [target, value] : writes) write(target, broadcast_to(value, target.sizes()));
    return outputs;
  }

  void refuse_missing() const {
    if (missing_.empty()) return;
    std::string list;
    for (const auto& [name, reason] : missing_) list += fmt::format("\n  {}", reason);
    throw MissingOperators(
        fmt::format("these operators would need PyTorch:{}\nExport it again without them, or as custom operators. "
                    "run_decompositions() on the exported program removes some",
                    list),
        missing_.begin()->second);
  }

  void record_nodes(std::span<const Node> nodes, Scope& scope) {
    while (!nodes.empty()) {
      poll_interrupts();
      const Node& node = nodes[0];
      const std::span<const Node> mapped = leading_vmap(nodes);
      nodes = nodes.subspan(std::max<size_t>(mapped.size(), 1));
      origin_ = node.line.empty() ? node.target : fmt::format("{} at {}", node.target, node.line);
      const std::string origin = origin_;
      recording_.set_origin(origin);
      const std::vector<const Argument*> names = leaves_of(node.outputs);
      if (!names.empty() && names[0]->kind == Kind::tensor) recording_.follow_cuda(scope.meta(*names[0]).is_on_cuda);
      try {
        if (!mapped.empty()) record_vmap(mapped, scope, [&](auto inner) { record_nodes(inner, scope); });
        const Helds results = mapped.empty() ? results_of(node, scope) : Helds();
        // A kernel may leave out the last results, if they serve only gradients.
        for (size_t i = 0; i < std::min(names.size(), results.size()); ++i) bind(scope, *names[i], results[i]);
      } catch (const std::bad_alloc&) {
        throw;
      } catch (const std::exception& error) {
        if (guesser_.revise(recording_.control_flow())) throw RecordAgain();
        // A node that lacks an operand is no news.
        const auto is_bound = [&](const auto& input) { return scope.has(input.second); };
        if (missing_.empty() || std::ranges::all_of(node.inputs, is_bound))
          missing_.try_emplace(node.target, fmt::format("{}: {}", origin, without_prefix(error.what())));
        stand_in(names, scope);
      }
      result_.guard_origins.resize(recording_.graph().guards.size(), origin);
    }
  }

  /// Recording goes on after a failure, to find the others.
  void stand_in(const std::vector<const Argument*>& names, Scope& scope) try {
    for (const Argument* name : names)
      if (name->kind == Kind::tensor) bind(scope, *name, in_new_storage(full(scope.likely_type(*name), 0)));
  } catch (const Unsupported&) {  // NOLINT(bugprone-empty-catch): what reads them is then passed over.
  }

  Helds results_of(const Node& node, Scope& scope) {
    const std::string& name = node.target;
    if (starts_with_any(name, {"profiler::", "aten::_assert_tensor_metadata", "aten::sym_constrain_range"})) return {};
    if (name.ends_with(".lazy_load_decompositions")) return {};
    if (starts_with_any(name, {"aten::_assert_scalar", "aten::_assert_async"})) return assert_true(node, scope);
    if (name.starts_with("higher_order::")) return call_bodies(node, scope);
    if (name.starts_with("aten::sym_")) return {measure(node, scope)};
    if (name == "aten::item" || name == "aten::_local_scalar_dense") return {scope.number(node.inputs.at(0).second)};
    if (is_arithmetic(name)) {
      std::vector<Number> operands;
      for (const auto& [keyword, input] : node.inputs)
        for (const std::vector inputs{input}; const Argument* leaf : leaves_of(inputs))
          operands.push_back(scope.number(*leaf));
      return {calculate(name, operands)};
    }
    const Tensors tensors = tensors_of(node, scope);
    return {tensors.begin(), tensors.end()};
  }

  Tensors tensors_of(const Node& node, Scope& scope) {
    const std::string& name = node.target;
    if (name.starts_with("aten::as_strided")) return {as_strided(node, scope)};
    if (name == "aten::lift_fresh_copy") return {constant_copy(scope.tensor(node.inputs.at(0).second))};
    if (is_conversion(name)) return {sharing_.choose(node, scope, scope.tensor(node.inputs.at(0).second))};
    if (const Operator* op = operator_for(node, scope)) {
      const Tensors results = call(*op, node, scope);
      return is_reshape(name) ? Tensors{sharing_.choose(node, scope, results.at(0))} : results;
    }
    if (const Operator* op = functional_form(name)) {
      const Tensor value = call(*op, node, scope).at(0);
      // Later nodes name the result of `unsqueeze_` and the like, and not its operand.
      if (op->schema().aliasing == Schema::Aliasing::view) return {value};
      const Tensor target = scope.tensor(node.inputs.at(0).second);
      write(target, value);
      return {target};
    }
    if (const Operator* op = form_without_out(node)) {
      const Tensor target = scope.tensor(node.inputs.back().second);
      const Tensor value = call(*op, node, scope).at(0);
      require<Unsupported>(value.dtype() == target.dtype(), "it has no kernel for an output argument of another dtype");
      write(target, value);
      return {target};
    }
    if (is_custom(name)) return call_custom(node, scope, recording_, custom_);
    missing_.try_emplace(name, origin_);
    fail<Unsupported>("it has no kernel");
  }

  Tensors call(const Operator& op, const Node& node, Scope& scope) {
    const auto attempt = [&](bool fixes) {
      Stack positional;
      Keywords keywords;
      for (const auto& [keyword, argument] : node.inputs) {
        if (keyword == "out") continue;
        Value value = scope.value(argument, fixes);
        cast_as_autocast_did(node, scope, op.schema(), value);
        if (keyword.empty()) positional.push_back(value);
        if (!keyword.empty()) keywords.emplace_back(keyword, std::move(value));
      }
      return tensors_in(recording_.call(op, std::move(positional), std::move(keywords)));
    };
    try {
      return attempt(false);
    } catch (const NeedsNumber&) {
      return attempt(true);
    }
  }

  static Number measure(const Node& node, Scope& scope) {
    const Tensor x = scope.tensor(node.inputs.at(0).second);
    if (node.target == "aten::sym_numel") return x.numel();
    if (node.target == "aten::sym_size.int")
      return x.size(wrap_dim(unbox<int>(scope.value(node.inputs.at(1).second, true)), x.rank()));
    const Argument& result = node.outputs.at(0);
    if (result.kind == Kind::constant) return scope.number(result);
    require<Unsupported>(scope.graph().integers.contains(result.name), "it has no kernel");
    return scope.evaluate(scope.graph().integers.at(result.name));
  }

  Tensor constant_copy(const Tensor& x) {
    const auto found = stored_.find(read(x));
    if (found == stored_.end() || x.numel().constant() > most_folded_elements) return in_new_storage(x);
    return recording_.add_constant(host_tensor(x.type, read_(*found->second)));
  }

  /// Also `as_strided_copy`, and `as_strided_scatter`, which writes to a copy of the whole storage.
  Tensor as_strided(const Node& node, Scope& scope) {
    const auto input = [&](size_t i) {
      return i < node.inputs.size() ? scope.value(node.inputs[i].second, false) : Value();
    };
    Tensor x = unbox<Tensor>(input(0));
    const TensorMeta& own = scope.meta(node.inputs[0].second);
    require<Unsupported>(roots_.contains(x.alias->storage), "it has no kernel for an operand or a result of vmap");
    const TensorMeta& root = *roots_.at(x.alias->storage);
    require<Unsupported>(root.dtype == own.dtype, "it has no kernel for a view as another dtype");
    const bool scatters = node.target == "aten::as_strided_scatter";
    require<Unsupported>(!is_negated(x), "it has no kernel for a tensor that is conjugated or negated");
    if (scatters) x = from_pairs(with_new_storage(x.alias->storage->contents), x.dtype());
    x.alias->storage->strides = scope.evaluate(root.strides);
    const auto view = [&](const Value& sizes, const Value& strides, const Value& offset) {
      const Sym start = offset.is_none() ? scope.evaluate(own.offset) : unbox<Sym>(offset);
      return unbox<Tensor>(recording_.call(*find_exported_operator("aten::as_strided"),
                                           {x, sizes, strides, start - scope.evaluate(root.offset)}));
    };
    if (!scatters) {
      const Tensor result = view(input(1), input(2), input(3));
      return node.target == "aten::as_strided_copy" ? in_new_storage(result) : result;
    }
    write(view(input(2), input(3), input(4)), unbox<Tensor>(input(1)));
    return in_new_storage(view(unbox<Tensor>(input(0)).sizes(), scope.evaluate(own.strides), {}));
  }

  Helds assert_true(const Node& node, Scope& scope) {
    const Number condition = scope.number(node.inputs.at(0).second);
    const auto* text = node.inputs.size() > 1 ? node.inputs[1].second.constant.get_if<std::string>() : nullptr;
    assert_that(margin_of(condition), fmt::format("an assertion has failed: {}", text != nullptr ? *text : ""));
    return {};
  }

  Helds call_body(const Argument& body, const Helds& operands) {
    require<BadFile>(body.kind == Kind::graph && body.graph->inputs.size() == operands.size(),
                     "its body does not fit its operands");
    Scope scope(*body.graph, signature_, sizes_);
    for (size_t i = 0; i < operands.size(); ++i) bind(scope, body.graph->inputs[i], operands[i]);
    record_nodes(scope.graph().nodes, scope);
    Helds results;
    for (const Argument* name : leaves_of(body.graph->outputs))
      results.push_back(name->kind == Kind::constant && name->constant.is_none() ? Number(Sym(0)) : scope.held(*name));
    return results;
  }

  Helds call_bodies(const Node& node, Scope& scope) {
    const auto input = [&](size_t i) -> const Argument& { return node.inputs.at(i).second; };
    const auto operands_from = [&](size_t first) { return scope.operands_of(node, first); };
    if (node.target == "higher_order::wrap_with_set_grad_enabled") return call_body(input(1), operands_from(2));
    if (node.target == "higher_order::wrap_with_autocast") return call_body(input(4), operands_from(5));
    // The operands that a body gets from the operator come before those that it captures.
    const auto list = [&](size_t i) { return scope.operands_of(node, i, i + 1); };
    const auto body = [&](size_t graph, size_t captured) {
      return [&, graph, captured](Helds operands) {
        std::ranges::copy(list(captured), std::back_inserter(operands));
        return call_body(input(graph), operands);
      };
    };
    if (node.target == "higher_order::cond") return record_cond(scope.held(input(0)), body(1, 3), body(2, 3));
    if (node.target == "higher_order::while_loop") return record_while_loop(list(2), body(0, 3), body(1, 3));
    if (node.target == "higher_order::scan") return record_scan(list(1), list(2), body(0, 3));
    require<Unsupported>(node.target == "higher_order::map_impl", "it has no kernel");
    return record_scan({}, list(1), body(0, 2));
  }

  const Program& program_;
  FunctionRef<std::string(const StoredTensor&)> read_;
  const Signature& signature_;
  CustomOperators& custom_;
  DType default_float_;
  std::optional<DType> other_default_;
  Guesser& guesser_;
  Recording recording_;
  Shape sizes_;
  SharingChoices sharing_{signature_, sizes_};
  Tensors inputs_;
  std::string origin_;
  std::map<const fusee::Node*, const StoredTensor*> stored_;
  /// The first tensor of each storage.
  std::map<std::shared_ptr<Storage>, const TensorMeta*> roots_;
  /// By operator: where it first failed, and why.
  std::map<std::string, std::string> missing_;
  Recorded result_;
};

Recorded record_with(const Program& program, FunctionRef<std::string(const StoredTensor&)> read,
                     const Signature& signature, std::span<const int64_t> examples, CustomOperators& custom,
                     Guesser& guesser) {
  Importer usual(program, read, signature, custom, DType::f32, guesser);
  try {
    return usual.run(examples);
  } catch (const Unsupported&) {
    // An archive does not say what `torch.get_default_dtype` gave, but the dtypes of its results show it.
    if (!usual.other_default()) throw;
    Importer other(program, read, signature, custom, *usual.other_default(), guesser);
    try {
      return other.run(examples);
    } catch (const Unsupported&) {
      if (other.failures() < usual.failures()) throw;
    }
    throw;
  }
}

}  // namespace

Recorded record(const Program& program, FunctionRef<std::string(const StoredTensor&)> read, const Signature& signature,
                std::span<const int64_t> examples, CustomOperators& custom, const Guesses& guesses) {
  for (Guesser guesser(guesses);;) try {
      return record_with(program, read, signature, examples, custom, guesser);
    } catch (const RecordAgain&) {  // NOLINT(bugprone-empty-catch): the guesser ends the loop.
    }
}

}  // namespace fusee::pt2
