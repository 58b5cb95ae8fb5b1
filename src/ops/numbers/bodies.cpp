#include "ops/numbers/bodies.h"

#include "dispatch/alias.h"
#include "dispatch/control_flow.h"
#include "dispatch/functionalize.h"

namespace fusee {
namespace {

/// Numbers enter and leave a body as tensors.
Tensors as_tensors(std::span<const Held> values) {
  Tensors tensors;
  for (const Held& value : values)
    tensors.push_back(std::holds_alternative<Tensor>(value) ? std::get<Tensor>(value)
                                                            : tensor_of(std::get<Number>(value)));
  return tensors;
}

/// Each becomes a number again if its counterpart in `like` is one.
Helds as_helds(const Tensors& tensors, const Helds& like = {}) {
  Helds values;
  for (const Tensor& tensor : tensors) {
    const bool is_number = values.size() < like.size() && std::holds_alternative<Number>(like[values.size()]);
    values.push_back(is_number ? Held(Number(tensor)) : in_new_storage(tensor));
  }
  return values;
}

Helds joined(Helds values, const Helds& more) {
  values.insert(values.end(), more.begin(), more.end());
  return values;
}

Sym margin_in(const Held& truth) {
  return margin_of(std::holds_alternative<Number>(truth) ? std::get<Number>(truth) : Number(std::get<Tensor>(truth)));
}

/// The operands are copies here, but in eager a write would reach the caller's tensors.
Helds call_without_writes(RecordBody body, const Helds& operands) {
  Helds results = body(operands);
  for (const Held& operand : operands)
    if (const auto* tensor = std::get_if<Tensor>(&operand))
      require<Unsupported>(tensor->alias->storage->writes == 0, "a loop's body writes to one of its operands");
  return results;
}

}  // namespace

Helds record_cond(const Held& condition, RecordBody if_true, RecordBody if_false) {
  Helds results;
  const Tensors merged = branch(
      margin_in(condition), [&] { return as_tensors(results = if_true({})); },
      [&] { return as_tensors(results = if_false({})); });
  return as_helds(merged, results);
}

Helds record_while_loop(const Helds& initial, RecordBody goes_on, RecordBody step) {
  const auto call = [&](RecordBody body, const Tensors& carried) {
    return call_without_writes(body, as_helds(carried, initial));
  };
  const Tensors last = loop_while(
      as_tensors(initial), [&](const Tensors& carried) { return margin_in(call(goes_on, carried).at(0)); },
      [&](const Tensors& carried) { return as_tensors(call(step, carried)); });
  return as_helds(last, initial);
}

Helds record_scan(const Helds& initial, const Helds& sequences, RecordBody step) {
  const Tensors wholes = as_tensors(sequences);
  require<Unsupported>(!wholes.empty() && wholes[0].rank() > 0, "it has no sequence to go through");
  const auto record_step = [&](const Tensors& carried, const Tensors& rows) {
    const Helds results = call_without_writes(step, joined(as_helds(carried), as_helds(rows)));
    require(results.size() >= carried.size(), "a scan's body gives too few results");
    return ScanResults{as_tensors(std::span(results).first(carried.size())),
                       as_tensors(std::span(results).subspan(carried.size()))};
  };
  const auto [carried, outputs] = scan(wholes[0].size(0), as_tensors(initial), wholes, false, record_step);
  return joined(as_helds(carried), as_helds(outputs));
}

}  // namespace fusee
