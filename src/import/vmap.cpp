#include "import/vmap.h"

#include "dispatch/alias.h"
#include "dispatch/functionalize.h"
#include "ops/batching.h"
#include "ops/composite/composites.h"

namespace fusee::pt2 {
namespace {

bool calls(const Node& node, std::string_view name) {
  constexpr std::string_view module = "torch._functorch.predispatch.";
  return node.target.starts_with(module) && std::string_view(node.target).substr(module.size()) == name;
}

Tensor moved(const Tensor& x, int from, int to) { return aten("movedim.int", present_value(x), from, to); }

}  // namespace

std::span<const Node> leading_vmap(std::span<const Node> nodes) {
  if (!calls(nodes[0], "_vmap_increment_nesting")) return {};
  for (size_t end = 0, depth = 0; end < nodes.size(); ++end) {
    if (calls(nodes[end], "_vmap_increment_nesting")) ++depth;
    if (calls(nodes[end], "_vmap_decrement_nesting") && --depth == 0) return nodes.first(end + 1);
  }
  return {};
}

void record_vmap(std::span<const Node> nodes, Scope& scope, FunctionRef<void(std::span<const Node>)> record) {
  const auto tensor = [&](const Node* node) { return scope.tensor(node->inputs.at(0).second); };
  const auto dim = [&](const Node* node, size_t input) {
    return unbox<int>(scope.value(node->inputs.at(input).second, true));
  };
  const auto count = unbox<Sym>(scope.value(nodes[0].inputs.at(0).second, false));
  std::span<const Node> body = nodes.subspan(1, nodes.size() - 2);
  std::vector<const Node*> operands;
  Tensors batches;
  for (; !body.empty() && calls(body[0], "_add_batch_dim"); body = body.subspan(1))
    batches.push_back(moved(tensor(operands.emplace_back(&body[0])), dim(&body[0], 1), 0));

  std::vector<const Node*> results;
  std::vector<const Node*> written;
  const Tensors values = map_rows(count, batches, [&](const Tensors& rows) {
    for (size_t i = 0; i < rows.size(); ++i) scope.bind(operands[i]->outputs.at(0), in_new_storage(rows[i]));
    Tensors outputs;
    while (!body.empty()) {
      const size_t length = std::max<size_t>(leading_vmap(body).size(), 1);
      if (calls(body[0], "_remove_batch_dim"))
        outputs.push_back(tensor(results.emplace_back(&body[0])));
      else
        record(body.first(length));
      body = body.subspan(length);
    }
    for (const Node* operand : operands)
      if (const Tensor row = scope.tensor(operand->outputs[0]); row.alias->storage->writes > 0) {
        written.push_back(operand);
        outputs.push_back(row);
      }
    return outputs;
  });
  for (size_t i = 0; i < written.size(); ++i)
    write(tensor(written[i]), moved(values[results.size() + i], 0, dim(written[i], 1)));
  for (size_t i = 0; i < results.size(); ++i)
    scope.bind(results[i]->outputs.at(0), in_new_storage(moved(values[i], 0, dim(results[i], 3))));
}

}  // namespace fusee::pt2
