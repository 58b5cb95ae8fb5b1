#include "runtime/call.h"

#include <algorithm>

#include "core/error.h"

namespace fusee {
namespace {

TensorView view_of(void* data, const Type& type, const Shape& strides, std::span<const int64_t> sizes) {
  return {static_cast<std::byte*>(data), type.dtype, evaluate(type.sizes, sizes), evaluate(strides, sizes)};
}

}  // namespace

size_t TensorView::bytes() const {
  if (std::ranges::count(sizes, 0) != 0) return 0;
  int64_t elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) elements += (sizes[dim] - 1) * strides[dim];
  return elements * byte_size(dtype);
}

std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> sizes) {
  std::vector<int64_t> values(shape.size());
  std::ranges::transform(shape, values.begin(), [&](const Sym& size) { return size.evaluate(sizes); });
  return values;
}

bool all_hold(const std::vector<Guard>& guards, std::span<const int64_t> sizes) {
  return std::ranges::all_of(guards, [&](const Guard& guard) {
    const int64_t value = guard.value.evaluate(sizes);
    return guard.is_equality ? value == 0 : value >= 0;
  });
}

std::vector<size_t> argument_bytes(const Program& program, std::span<const int64_t> sizes) {
  std::vector<size_t> bytes;
  bytes.reserve(program.inputs.size() + program.outputs.size());
  for (const Input& input : program.inputs) bytes.push_back(view_of(nullptr, input.type, input.strides, sizes).bytes());
  for (const BufferView& output : program.outputs)
    bytes.push_back(view_of(nullptr, output.type, output.strides, sizes).bytes());
  return bytes;
}

CallOut describe(const CallOutStep& step, std::span<const int64_t> sizes, FunctionRef<void*(BufferId)> address) {
  const auto views = [&](const std::vector<BufferView>& planned) {
    std::vector<TensorView> result;
    result.reserve(planned.size());
    for (const BufferView& view : planned)
      result.push_back(view_of(address(view.buffer), view.type, view.strides, sizes));
    return result;
  };
  return {step.id, views(step.operands), views(step.results), evaluate(step.integers, sizes), step.phase};
}

void raise(const Fault& fault, std::string_view remark) {
  if (fault.kind == Fault::Kind::index_out_of_range)
    fail<IndexOutOfRange>("fusee: index out of range in {}{}", fault.origin, remark);
  fail("fusee: ZeroDivisionError: integer division by zero in {}{}", fault.origin, remark);
}

}  // namespace fusee
