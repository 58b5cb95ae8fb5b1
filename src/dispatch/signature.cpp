// Compares typed functions with schemas.

#include <algorithm>

#include "dispatch/registry.h"

namespace fusee {
namespace {

using Gives = TypedSignature::Gives;

Gives gives_of(const std::vector<ArgumentType>& results) {
  if (results.empty()) return Gives::nothing;
  return results.size() == 1 && !results[0].is_list ? Gives::one : Gives::several;
}

/// Empty if it fits.
std::string misfit(const Schema& schema, const TypedSignature& signature, size_t fewest, Gives wanted) {
  const size_t count = signature.parameters.size();
  if (count < fewest || count > schema.arguments.size())
    return fmt::format("it takes {} arguments, not {}", count, schema.arguments.size());
  for (size_t i = 0; i < count; ++i)
    if (!signature.parameters[i](schema.arguments[i].type))
      return fmt::format("its parameter for '{}' has another type", schema.arguments[i].name);
  constexpr std::string_view names[] = {"void", "a Tensor", "Tensors"};
  return signature.gives == wanted ? "" : fmt::format("it must return {}", names[static_cast<size_t>(wanted)]);
}

void refuse_if(const std::string& problem, const Operator& op, std::string_view what, const Place& place) {
  require(problem.empty(), "the {} at {} does not fit {}, defined at {}: {}", what, place.text, op.schema().text,
          op.place().text, problem);
}

}  // namespace

void Registry::check_kernel(const Operator& op, Key key, const TypedSignature& signature, const Place& place,
                            bool takes_all) {
  const Schema& schema = op.schema();
  std::vector<ArgumentType> results = schema.returns_written ? std::vector<ArgumentType>() : schema.results;
  // A device's kernel writes in place. Below Functionalize the others are pure, and give the new contents too.
  if (key == Key::trace || key == Key::meta || key == Key::composite) {
    for (const Argument& argument : schema.arguments)
      if (argument.is_written) results.push_back(argument.type);
  } else if (!is_device(key)) {
    results = schema.results;
  }
  refuse_if(misfit(schema, signature, takes_all ? schema.arguments.size() : 0, gives_of(results)), op, "kernel", place);
}

void Operator::check_call(const TypedSignature& signature, const Place& place) const {
  size_t needed = schema_.arguments.size();
  while (needed > 0 && schema_.arguments[needed - 1].default_value) --needed;
  refuse_if(misfit(schema_, signature, needed, gives_of(schema_.results)), *this, "typed call", place);
}

}  // namespace fusee
