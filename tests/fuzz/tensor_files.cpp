// safetensors, `.npy` and `.npz`.

#include "tensor_files/tensor_files.h"

#include "core/error.h"
#include "runtime/strided.h"

using namespace fusee;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  for (const NamedTensor& tensor : parse_tensors({reinterpret_cast<const char*>(data), size}, "it"))
    if (checked_bytes(tensor.dtype, tensor.sizes) != tensor.bytes.size()) std::abort();
  return 0;
} catch (const BadFile&) {
  return 0;
}
