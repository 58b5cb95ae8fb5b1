// The part of a Recording that ends a piece at a splitting operator. The host gets the program's inputs themselves,
// such as a KV cache, so the piece before it must have written them, and the piece after it must read them anew.

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "core/error.h"
#include "dispatch/alias.h"
#include "dispatch/recording.h"

namespace fusee {

void Recording::write_back(const Tensors& tensors, const Tensors& written_by_host) {
  const TraceScope scope = trace();
  std::vector<Input*> changed;
  std::unordered_set<const Node*> overwritten;
  std::unordered_set<const Storage*> unchanged;
  for (Input& input : inputs_) {
    const Storage* storage = input.tensor.alias->storage.get();
    const auto is_in_it = [&](const Tensor& tensor) { return tensor.alias->storage.get() == storage; };
    if (storage->contents == input.version) unchanged.insert(storage);
    if (storage->contents == input.version && std::ranges::none_of(written_by_host, is_in_it)) continue;
    changed.push_back(&input);
    overwritten.insert(input.version);
  }
  const auto replace = [](Storage& storage, Node* contents) {
    storage.contents = contents;
    ++storage.writes;
  };
  // A clone of an input is only a view of it in the graph.
  for (const Tensor& tensor : tensors) {
    Storage& storage = *tensor.alias->storage;
    if (storage.region == 0 && !unchanged.contains(&storage) && overwritten.contains(viewed(storage.contents)))
      replace(storage, graph_.copy(storage.contents));
  }
  for (Input* input : changed) {
    Storage& storage = *input->tensor.alias->storage;
    input->version = graph_.add(Prim::update, {input->version, input->version, storage.contents}, {replacing});
    replace(storage, input->version);
  }
}

bool Recording::has_pending_writes(size_t input) const {
  return inputs_.at(input).tensor.alias->storage->contents != inputs_[input].version;
}

void Recording::cut_around_call_out() {
  auto& nodes = graph_.nodes;
  const auto last = std::ranges::find(nodes | std::views::reverse, Prim::call_out, &Node::op);
  require(last != nodes.rend(), "there is no call-out to cut around");
  const ptrdiff_t position = nodes.rend() - last - 1;
  graph_.add(Prim::cut, {});
  std::rotate(nodes.begin() + position, nodes.end() - 1, nodes.end());
  graph_.add(Prim::cut, {});
}

}  // namespace fusee
