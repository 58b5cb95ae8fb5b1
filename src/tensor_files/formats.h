// Parsers throw BadFile, and say only what is wrong.
#pragma once

#include "format/files.h"
#include "tensor_files/tensor_files.h"

namespace fusee {

NamedTensors parse_safetensors(std::string_view bytes);
/// Each tensor begins at a multiple of its element's size, as readers that map the file need.
void write_safetensors(NewFile& file, const NamedTensors& tensors);

NamedTensor parse_npy(std::string_view bytes);
std::string npy_header(const NamedTensor& tensor);
bool numpy_has(DType dtype);

}  // namespace fusee
