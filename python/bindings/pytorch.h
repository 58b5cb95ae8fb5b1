#pragma once

#include <nanobind/nanobind.h>

#include "runtime/device.h"

namespace fusee {

/// A name for lookups that are made at every call. It is never freed.
inline nanobind::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// PyTorch's private names. The import raises a clear error if this version lacks one.
nanobind::module_ torch_internals();

/// Quicker than nanobind's call of an attribute, which makes a bound method.
nanobind::object call_method(nanobind::handle object, nanobind::handle name);

/// What a call needs of PyTorch, without libtorch: the entry points that it keeps for Inductor's generated code, which
/// skip the dispatcher. All but the deleter of `allocate`'s memory need the GIL.
class PyTorch {
 public:
  /// `dtypes` holds PyTorch's dtype for each of ours. `cuda_index` is -1 if tensors are on the CPU.
  PyTorch(nanobind::list dtypes, int cuda_index);

  /// Makes the CUDA device the thread's for a while, as allocating and call-outs need.
  class DeviceScope {
   public:
    explicit DeviceScope(const PyTorch& torch);
    DeviceScope(const DeviceScope&) = delete;
    ~DeviceScope();

   private:
    const PyTorch& torch_;
    nanobind::object previous_;
  };

  static void* address(nanobind::handle tensor);
  /// Changes when one of the tensors at these positions is replaced, or written other than through `.data`.
  static nanobind::bytes stamp(nanobind::handle tensors, std::span<const size_t> positions);
  /// A function that tells whether a tensor has this one's class, dtype, device, layout, flags, sizes and strides.
  static nanobind::object guard_for(nanobind::handle tensor);
  /// The sizes, strides and dtype, as `empty` takes them.
  nanobind::tuple layout(DType dtype, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) const;
  nanobind::object empty(const nanobind::tuple& layout, bool on_host) const;
  DeviceMemory allocate(size_t bytes) const;
  /// The view's address, device, bytes and `layout`.
  nanobind::tuple describe(const TensorView& view) const;
  nanobind::list describe(const std::vector<TensorView>& views) const;
  void* stream() const;
  int threads() const { return nanobind::cast<int>(thread_count_()); }
  bool is_profiling() const { return nanobind::cast<bool>(is_profiling_()); }
  bool is_cuda() const { return cuda_index_.is_valid(); }

 private:
  nanobind::list dtypes_;
  nanobind::object device_;
  nanobind::object empty_on_host_;
  nanobind::object thread_count_;
  nanobind::object is_profiling_;
  nanobind::object cuda_index_;
  nanobind::object empty_on_cuda_;
  nanobind::object current_stream_;
  nanobind::object enter_device_;
  nanobind::object leave_device_;
};

}  // namespace fusee
