#include "kernel/generate.h"

#include <fmt/core.h>

#include "kernel/templates.h"

namespace fusee::kernel {
namespace {

/// What a profile shows: the main operation and its sizes.
std::string name_for(const Group& group, size_t number) {
  const Node& root = group.root();
  const Node& main = group.anchor != nullptr ? *group.anchor : root.op == Prim::copy ? *root.operands[0] : root;
  Shape sizes = main.sizes();
  if (main.op == Prim::matmul) sizes.push_back(main.operands[0]->sizes().back());
  std::string shape;
  for (const Sym& size : sizes)
    if (size != 1) shape += (shape.empty() ? "_" : "x") + (size.is_constant() ? size.str() : "n");
  return fmt::format("fusee_{}{}_{}", main.is(Family::view) || main.op == Prim::input ? "copy" : main.traits().name,
                     shape, number);
}

}  // namespace

Kernel generate(const Group& group, size_t number, const Target& target, Subroutines& subroutines) {
  Emitter out(name_for(group, number), group, target, subroutines);
  if (group.anchor == nullptr) {
    emit_loop_nest(out);
  } else if (group.anchor->op == Prim::matmul) {
    emit_matmul(out);
  } else if (group.anchor->op == Prim::attention) {
    emit_attention(out);
  } else {
    emit_rows(out);
  }
  return {out.finish(), out.task_count(), out.scratch_bytes()};
}

}  // namespace fusee::kernel
