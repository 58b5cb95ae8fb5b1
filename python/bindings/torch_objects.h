// PyTorch's tensors, dtypes and symbolic numbers, read through Python. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/function_ref.h"
#include "python_objects.h"

namespace fusee::python {

namespace nb = nanobind;

/// Looked up once, and never freed.
struct TorchNames {
  nb::handle module, internals;
  nb::handle tensor, size, sym_int, sym_float, sym_bool, dtype, device, layout, memory_format;
  /// PyTorch's dtype for each of ours.
  std::vector<nb::handle> dtypes;
};

const TorchNames& torch();

inline bool is_a(nb::handle object, nb::handle type) { return derives_from(object.type(), type); }
inline bool is_tensor(nb::handle object) { return is_a(object, torch().tensor); }
inline bool is_sequence(nb::handle object) { return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()); }
inline std::string str_of(nb::handle object) { return nb::str(object).c_str(); }

/// Whether it is a SymInt, a SymFloat or a SymBool.
bool is_symbolic(nb::handle number);
/// The value of a number in the traced example, or None if it depends on data. Asking adds no guard.
nb::object example_of(nb::handle number);

/// A real or a fake tensor. The sizes, strides and offset of a fake are ints or SymInts.
class TorchTensor : public nb::object {
  NB_OBJECT_DEFAULT(TorchTensor, object, "torch.Tensor", is_tensor)

  nb::object sizes() const { return attr("shape"); }
  nb::object strides() const { return attr("stride")(); }
  nb::object offset() const { return attr("storage_offset")(); }
  nb::object dtype() const { return attr("dtype"); }
  nb::object device() const { return attr("device"); }
  size_t rank() const { return nb::len(sizes()); }
  int64_t element_bytes() const { return nb::cast<int64_t>(attr("element_size")()); }
  bool is_on_host() const { return str_of(device().attr("type")) == "cpu"; }
  bool is_complex() const { return is_true(attr("is_complex")()); }
  bool is_conj() const { return is_true(attr("is_conj")()); }
  bool is_neg() const { return is_true(attr("is_neg")()); }
};

using TorchTensors = std::vector<TorchTensor>;

inline TorchTensor as_tensor(nb::handle object) { return nb::borrow<TorchTensor>(object); }

/// Throws Unsupported if there are no kernels for it.
DType native_dtype(nb::handle dtype);
/// The dtype of a tensor that kernels can read. Throws Unsupported for any other.
DType checked_dtype(const TorchTensor& tensor);

/// What lies in nested lists, tuples and dicts.
nb::list leaves_of(nb::handle tree);

/// Python's `with`.
void within(nb::handle context, FunctionRef<void()> body);
void without_gradients(FunctionRef<void()> body);

void bind_torch_objects(nb::module_& module);

}  // namespace fusee::python
