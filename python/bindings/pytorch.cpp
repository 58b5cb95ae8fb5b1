#include "pytorch.h"

#include <nanobind/stl/vector.h>

#include <array>

#include "gil.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// The GIL guards it.
void* (*data_ptr)(PyObject*) = nullptr;

}  // namespace

nb::module_ torch_internals() { return nb::module_::import_("fusee._core.internals"); }

nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

void* PyTorch::address(nb::handle tensor) {
  if (data_ptr == nullptr)
    data_ptr = reinterpret_cast<decltype(data_ptr)>(nb::cast<uintptr_t>(torch_internals().attr("data_ptr_address")));
  return data_ptr(tensor.ptr());
}

nb::object PyTorch::guard_for(nb::handle tensor) {
  return torch_internals()
      .attr("TensorGuards")(tensor, nb::arg("dynamic_dims_sizes") = nb::none(),
                            nb::arg("dynamic_dims_strides") = nb::none())
      .attr("check");
}

nb::bytes PyTorch::stamp(nb::handle tensors, std::span<const size_t> positions) {
  static const nb::handle version = nb::object(torch_internals().attr("VERSION")).release();
  static const nb::handle is_inference = interned("is_inference");
  // An inference tensor has no version, and is slow to say so by raising. The question is asked once one was met.
  static bool has_met_inference = false;
  const auto version_of = [&](nb::handle tensor) -> uintptr_t {
    if (!has_met_inference) {
      const nb::object found = nb::getattr(tensor, version, nb::none());
      if (!found.is_none()) return nb::cast<uintptr_t>(found);
      has_met_inference = true;
    }
    return nb::cast<bool>(call_method(tensor, is_inference)) ? 0 : nb::cast<uintptr_t>(nb::getattr(tensor, version));
  };
  std::vector<std::array<uintptr_t, 3>> words;
  words.reserve(positions.size());
  for (size_t position : positions) {
    const nb::object tensor = tensors[position];
    words.push_back(
        {version_of(tensor), reinterpret_cast<uintptr_t>(tensor.ptr()), reinterpret_cast<uintptr_t>(address(tensor))});
  }
  return nb::bytes(words.data(), std::span(words).size_bytes());
}

PyTorch::PyTorch(nb::list dtypes, int cuda_index) : dtypes_(std::move(dtypes)) {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::module_ names = torch_internals();
  device_ = cuda_index < 0 ? torch.attr("device")("cpu") : torch.attr("device")("cuda", cuda_index);
  empty_on_host_ = names.attr("empty_strided_cpu");
  thread_count_ = torch.attr("get_num_threads");
  is_profiling_ = names.attr("is_profiling");
  if (cuda_index < 0) return;
  // The entry points below take this for granted.
  torch.attr("cuda").attr("init")();
  cuda_index_ = nb::int_(cuda_index);
  const nb::object cuda = names.attr("cuda_entry_points")();
  empty_on_cuda_ = cuda[0];
  current_stream_ = cuda[1];
  enter_device_ = cuda[2];
  leave_device_ = cuda[3];
}

PyTorch::DeviceScope::DeviceScope(const PyTorch& torch) : torch_(torch) {
  if (!torch.is_cuda()) return;
  previous_ = torch.enter_device_(torch.cuda_index_);
  if (previous_.equal(torch.cuda_index_)) previous_.reset();
}

PyTorch::DeviceScope::~DeviceScope() {
  if (!previous_.is_valid()) return;
  const nb::object result = nb::steal(PyObject_CallOneArg(torch_.leave_device_.ptr(), previous_.ptr()));
  if (!result.is_valid()) PyErr_WriteUnraisable(nullptr);
}

nb::tuple PyTorch::layout(DType dtype, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) const {
  return nb::make_tuple(nb::tuple(nb::cast(sizes)), nb::tuple(nb::cast(strides)), dtypes_[static_cast<size_t>(dtype)]);
}

nb::object PyTorch::empty(const nb::tuple& layout, bool on_host) const {
  PyObject* tensor = PyObject_Call((on_host ? empty_on_host_ : empty_on_cuda_).ptr(), layout.ptr(), nullptr);
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

DeviceMemory PyTorch::allocate(size_t bytes) const {
  nb::object tensor = empty(layout(DType::u8, {static_cast<int64_t>(bytes)}, {1}), false);
  void* data = address(tensor);
  return {data, [owner = tensor.release()](void*) {
            const WithGil locked;
            owner.dec_ref();
          }};
}

nb::tuple PyTorch::describe(const TensorView& view) const {
  return nb::make_tuple(reinterpret_cast<intptr_t>(view.data), device_, view.bytes(),
                        layout(view.dtype, view.sizes, view.strides));
}

nb::list PyTorch::describe(const std::vector<TensorView>& views) const {
  nb::list descriptions;
  for (const TensorView& view : views) descriptions.append(describe(view));
  return descriptions;
}

void* PyTorch::stream() const {
  return is_cuda() ? reinterpret_cast<void*>(nb::cast<uintptr_t>(current_stream_(cuda_index_))) : nullptr;
}

}  // namespace fusee
