#include "dispatch/tensor.h"

#include "core/error.h"

namespace fusee {

const std::string& Tensor::bytes() const {
  if (!data) fail("this {} is not a host tensor, so it has no bytes", type.str());
  return *data;
}

Tensor host_tensor(Type type, std::string row_major_bytes) {
  if (product(type.sizes) * byte_size(type.dtype) != std::ssize(row_major_bytes))
    fail("{} bytes do not make a {}", row_major_bytes.size(), type.str());
  return {.type = std::move(type),
          .keys = {Key::cpu},
          .data = std::make_shared<const std::string>(std::move(row_major_bytes))};
}

Tensor meta_tensor(Type type) { return {.type = std::move(type), .keys = {Key::meta}}; }

Tensor traced_tensor(Node* node) { return {.type = node->type, .keys = {Key::trace}, .node = node}; }

}  // namespace fusee
