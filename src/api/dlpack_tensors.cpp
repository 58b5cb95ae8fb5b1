#include "api/dlpack_tensors.h"

#include <algorithm>

#include "core/error.h"
#include "runtime/strided.h"

namespace fusee {
namespace {

/// In the order of DType. DLPack 0.8 added 6 for bools, and 1.1 added 10 and 12 for fp8.
constexpr uint8_t codes[] = {6,  kDLUInt, kDLInt,   kDLInt,    kDLInt,   kDLInt,   kDLUInt,    kDLUInt,   kDLUInt,
                             10, 12,      kDLFloat, kDLBfloat, kDLFloat, kDLFloat, kDLComplex, kDLComplex};

DLDataType data_type_of(DType dtype) {
  return {codes[static_cast<size_t>(dtype)], static_cast<uint8_t>(8 * byte_size(dtype)), 1};
}

DType dtype_of(DLDataType given, std::string_view name) {
  for (size_t number = 0; number < std::size(codes); ++number) {
    const DLDataType own = data_type_of(static_cast<DType>(number));
    if (own.code == given.code && own.bits == given.bits && given.lanes == 1) return static_cast<DType>(number);
  }
  fail<BadInput>("fusee: input '{}' has the DLPack type with code {}, {} bits and {} lanes, which Fusee lacks.", name,
                 given.code, given.bits, given.lanes);
}

}  // namespace

TensorView from_dlpack(const DLTensor& tensor, std::string_view name) {
  require<BadInput>(tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost,
                    "fusee: input '{}' is on DLPack's device type {}, but must be in the host's memory (kDLCPU).", name,
                    static_cast<int>(tensor.device.device_type));
  require<BadInput>(tensor.ndim == 0 || (tensor.ndim > 0 && tensor.ndim <= most_dimensions && tensor.shape != nullptr),
                    "fusee: input '{}' needs a shape of 0 to {} dimensions.", name, most_dimensions);
  const DType dtype = dtype_of(tensor.dtype, name);
  std::vector<int64_t> sizes(tensor.shape, tensor.shape + tensor.ndim);
  require<BadInput>(checked_bytes(dtype, sizes).has_value(), "fusee: input '{}' has a negative or huge size.", name);
  auto* const data = static_cast<std::byte*>(tensor.data);
  TensorView view = row_major_view(data != nullptr ? data + tensor.byte_offset : nullptr, dtype, std::move(sizes));
  if (tensor.strides != nullptr) view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  return view;
}

DLTensor to_dlpack(const TensorView& view) {
  return {view.data,
          {kDLCPU, 0},
          static_cast<int>(view.sizes.size()),
          data_type_of(view.dtype),
          const_cast<int64_t*>(view.sizes.data()),
          view.strides.empty() ? nullptr : const_cast<int64_t*>(view.strides.data()),
          0};
}

}  // namespace fusee
