// The operators that PyTorch breaks up before the recorder sees them, such as `linear`. An exported graph keeps them
// whole. They are in a registry of their own, so that calls from PyTorch go on being broken up by PyTorch.
#pragma once

#include "dispatch/registry.h"

namespace fusee {

/// One of these, or of `operators()`, also by another of its names. Null if there is none.
const Operator* find_exported_operator(std::string_view name);
const Registry& composites();

/// Calls `aten::<name>`, with the keyword-only arguments by position too.
Value call_aten(std::string_view name, Stack arguments);

template <class... Arguments>
Tensor aten(std::string_view name, const Arguments&... arguments) {
  return tensors_in(call_aten(name, {Value(arguments)...})).at(0);
}

/// For an operator of which more than the first result is wanted.
template <class... Arguments>
Tensors aten_all(std::string_view name, const Arguments&... arguments) {
  return tensors_in(call_aten(name, {Value(arguments)...}));
}

/// A parameter that a kernel only passes on.
using Any = const Value&;
template <>
inline bool Boxing<Value>::fits(const ArgumentType&) {
  return true;
}
template <>
inline Value Boxing<Value>::unbox(const Value& value) {
  return value;
}

void define_shape_composites(Registry& ops);
void define_layer_composites(Registry& ops);
void define_image_composites(Registry& ops);
void define_math_composites(Registry& ops);
void define_product_composites(Registry& ops);
void define_loss_composites(Registry& ops);
void define_linalg_composites(Registry& ops);
void define_sampled_composites(Registry& ops);
void define_fourier_composites(Registry& ops);
/// It comes after the composites that it gives kernels to.
void define_complex_composites(Registry& ops);
void define_torchao_composites(Registry& ops);

}  // namespace fusee
