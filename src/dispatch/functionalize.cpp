#include "dispatch/functionalize.h"

#include <algorithm>

#include "dispatch/alias.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/possible_view.h"
#include "dispatch/trace.h"

namespace fusee {
namespace {

void unwrap(Tensor& tensor) {
  if (!tensor.alias) return;
  tensor.node = std::exchange(tensor.alias, nullptr)->read();
  tensor.keys = tensor.keys - KeySet{Key::functionalize};
}

Value call_below(const Operator& op, KeySet keys, Stack& arguments) {
  for (Value& argument : arguments) for_each_tensor(argument, &unwrap);
  const KeyScope below({.excluded = {Key::functionalize}});
  return op.redispatch(keys.below(Key::functionalize), arguments);
}

Value call_and_write(const Operator& op, KeySet keys, Stack& arguments) {
  const Schema& schema = op.schema();
  const Tensors written = schema.written(arguments);
  const Tensors values = tensors_in(call_below(op, keys, arguments));
  require(values.size() >= written.size(), "{} must give the new contents of each tensor that it writes", schema.name);
  Tensors fresh;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i < written.size())
      write(written[i], values[i]);
    else
      fresh.push_back(in_new_storage(values[i]));
  }
  return schema.packed(schema.returns_written ? written : fresh);
}

}  // namespace

Node* read(const Tensor& tensor) { return tensor.alias ? tensor.alias->read() : node_of(as_pairs(tensor)); }

Tensor present_value(const Tensor& tensor) { return from_pairs(traced_tensor(read(tensor)), tensor.dtype()); }

Tensor in_new_storage(const Tensor& tensor) { return from_pairs(with_new_storage(read(tensor)), tensor.dtype()); }

void write(const Tensor& target, const Tensor& value) {
  require(target.alias != nullptr, "only a tensor with the Functionalize key can be written");
  require<Unsupported>(std::ranges::equal(target.sizes(), value.sizes(), assume_equal),
                       "a write would resize its target");
  require<Unsupported>(is_complex(value.dtype()) == is_complex(target.dtype()), "it writes {} into {}",
                       name_of(value.dtype()), name_of(target.dtype()));
  Node* contents = read(value);
  if (value.dtype() != target.dtype())
    contents = traced_graph().add(Prim::cast, {contents}, {part_type(target.dtype())});
  target.alias->write(contents);
  spread_write(target.alias->storage);
}

Value functionalize(const Operator& op, KeySet keys, Stack& arguments) {
  const Schema::Aliasing aliasing = op.schema().aliasing;
  if (aliasing == Schema::Aliasing::write) return call_and_write(op, keys, arguments);
  const Tensor first = aliasing == Schema::Aliasing::none ? Tensor() : unbox<Tensor>(arguments[0]);
  require(aliasing == Schema::Aliasing::none || first.alias, "{} needs a tensor with the Functionalize key",
          op.schema().name);
  Value results = call_below(op, keys, arguments);
  for_each_tensor(results, [&](Tensor& result) {
    result = first.alias ? from_pairs(view_of(*first.alias, node_of(result)), result.dtype()) : in_new_storage(result);
  });
  return results;
}

}  // namespace fusee
