// Parsers throw BadFile, and say only what is wrong.
#pragma once

#include "tensor_files/tensor_files.h"

namespace fusee {

NamedTensors parse_safetensors(std::string_view bytes);
/// What comes before the tensors' bytes.
std::string safetensors_header(const NamedTensors& tensors);

NamedTensor parse_npy(std::string_view bytes);
std::string npy_header(const NamedTensor& tensor);
bool numpy_has(DType dtype);

}  // namespace fusee
