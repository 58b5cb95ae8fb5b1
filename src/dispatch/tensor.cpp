#include "dispatch/tensor.h"

#include "core/error.h"

namespace fusee {

const std::string& Tensor::bytes() const {
  if (!data) fail("this {} is not a host tensor, so it has no bytes", type.str());
  return *data;
}

std::byte* Tensor::address() const {
  if (lent != nullptr || numel() == 0) return lent;
  return reinterpret_cast<std::byte*>(const_cast<char*>(bytes().data()));
}

size_t Tensor::count_as(size_t element_bytes, bool is_real) const {
  const bool holds_reals = dtype() == DType::f32 || dtype() == DType::f64;
  if (std::cmp_not_equal(element_bytes, byte_size(dtype())) || is_real != holds_reals || !numel().is_constant())
    fail("a {} does not hold {} of {} bytes", type.str(), is_real ? "reals" : "integers", element_bytes);
  return numel().constant();
}

Tensor host_tensor(Type type, std::string row_major_bytes) {
  if (product(type.sizes) * byte_size(type.dtype) != std::ssize(row_major_bytes))
    fail("{} bytes do not make a {}", row_major_bytes.size(), type.str());
  return {
      .type = std::move(type), .keys = {Key::cpu}, .data = std::make_shared<std::string>(std::move(row_major_bytes))};
}

Tensor empty_tensor(const Type& type) {
  const Sym count = product(type.sizes);
  if (!count.is_constant()) fail("a host tensor cannot be a {}", type.str());
  return host_tensor(type, std::string(count.constant() * byte_size(type.dtype), '\0'));
}

Tensor meta_tensor(Type type) { return {.type = std::move(type), .keys = {Key::meta}}; }

Tensor traced_tensor(Node* node) { return {.type = node->type, .keys = {Key::trace}, .node = node}; }

}  // namespace fusee
