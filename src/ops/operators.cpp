#include "ops/operators.h"

#include "dispatch/functionalize.h"

namespace fusee {

Registry& operators() {
  // Never destroyed: other threads may still be compiling when the process exits.
  static Registry* const registry = [] {
    auto* ops = new Registry;
    ops->fallback(Key::functionalize, functionalize);
    for (const auto define : {define_primitives, define_unary, define_activations, define_binary, define_selection,
                              define_factories, define_views, define_copies, define_indexing, define_reductions,
                              define_sorting, define_norms, define_products, define_pooling, define_transformer})
      define(*ops);
    return ops;
  }();
  return *registry;
}

}  // namespace fusee
