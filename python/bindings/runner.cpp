// The per-call path from Python's arguments to a running Program. It reaches tensors only through PyTorch's Python
// methods, so the module needs no libtorch.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "bindings.h"
#include "runtime/executable.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// Where a program finds what it needs among a call's arguments, and what it assumed about them.
struct Signature {
  /// The position of the argument for each size, and for each input.
  std::vector<size_t> sizes;
  std::vector<size_t> inputs;
  /// Inputs that are written, and so must not overlap any other.
  std::vector<size_t> written;
  /// How many bytes each input spans. Empty if none is written.
  Shape extents;
  /// Inputs that hold one double, and the value that each had to be given while tracing.
  std::vector<std::pair<size_t, double>> fixed_floats;
  /// Further functions of the sizes that the caller wants to know.
  Shape integers;
};

nb::tuple as_tuple(const std::vector<int64_t>& values) { return nb::tuple(nb::cast(values)); }

class Runner {
 public:
  /// `dtypes` holds PyTorch's dtype for each of ours.
  Runner(Program program, Signature signature, nb::list dtypes)
      : executable_(std::move(program)), signature_(std::move(signature)), dtypes_(std::move(dtypes)) {
    const nb::module_ torch = nb::module_::import_("torch");
    data_ptr_ = torch.attr("Tensor").attr("data_ptr");
    empty_strided_ = torch.attr("empty_strided");
    thread_count_ = torch.attr("get_num_threads");
    cpu_ = torch.attr("device")("cpu");
  }

  /// The outputs, or None if the program does not fit these arguments.
  nb::object run(const nb::tuple& arguments, const nb::callable& call_out) const {
    const std::vector<int64_t> sizes = read_sizes(arguments);
    std::vector<void*> inputs;
    inputs.reserve(signature_.inputs.size());
    for (size_t position : signature_.inputs) inputs.push_back(address(argument(arguments, position)));
    if (!executable_.accepts(sizes) || !has_fixed_floats(inputs) || writes_overlap(inputs, sizes)) return nb::none();

    nb::list results;
    std::vector<void*> outputs;
    for (const BufferView& output : executable_.program().outputs) {
      const nb::object tensor =
          empty_strided_(as_tuple(evaluate(output.type.sizes, sizes)), as_tuple(evaluate(output.strides, sizes)),
                         nb::arg("dtype") = torch_dtype(output.type.dtype), nb::arg("device") = cpu_);
      outputs.push_back(address(tensor));
      results.append(tensor);
    }
    const Call call{
        sizes, inputs, outputs, {launch_on_openmp, nb::cast<int>(thread_count_())}, [&](const CallOut& step) {
          const nb::gil_scoped_acquire locked;
          call_out(arguments, step.id, describe(step.operands), describe(step.results), step.integers);
        }};
    {
      const nb::gil_scoped_release unlocked;
      executable_.run(call);
    }
    return results;
  }

  std::vector<int64_t> integers(const nb::tuple& arguments) const {
    return evaluate(signature_.integers, read_sizes(arguments));
  }

 private:
  static nb::handle argument(const nb::tuple& arguments, size_t position) {
    if (position >= arguments.size()) throw nb::type_error("fusee: a compiled graph was called with too few arguments");
    return arguments[position];
  }

  nb::object torch_dtype(DType dtype) const { return dtypes_[static_cast<size_t>(dtype)]; }
  void* address(nb::handle tensor) const { return PyLong_AsVoidPtr(data_ptr_(tensor).ptr()); }

  std::vector<int64_t> read_sizes(const nb::tuple& arguments) const {
    std::vector<int64_t> sizes;
    sizes.reserve(signature_.sizes.size());
    for (size_t position : signature_.sizes) sizes.push_back(nb::cast<int64_t>(argument(arguments, position)));
    return sizes;
  }

  bool has_fixed_floats(const std::vector<void*>& inputs) const {
    return std::ranges::all_of(signature_.fixed_floats, [&](const std::pair<size_t, double>& fixed) {
      return std::bit_cast<uint64_t>(*static_cast<const double*>(inputs[fixed.first])) ==
             std::bit_cast<uint64_t>(fixed.second);
    });
  }

  bool writes_overlap(const std::vector<void*>& inputs, const std::vector<int64_t>& sizes) const {
    const std::vector<int64_t> extents = evaluate(signature_.extents, sizes);
    const auto start = [&](size_t input) { return reinterpret_cast<intptr_t>(inputs[input]); };
    for (size_t written : signature_.written)
      for (size_t other = 0; other < inputs.size(); ++other)
        if (other != written && std::max(start(written), start(other)) <
                                    std::min(start(written) + extents[written], start(other) + extents[other]))
          return true;
    return false;
  }

  /// For each view: its memory (None if it has no elements), dtype, sizes and strides.
  nb::list describe(const std::vector<TensorView>& views) const {
    nb::list descriptions;
    for (const TensorView& view : views) {
      nb::object memory = nb::none();
      if (std::ranges::count(view.sizes, 0) == 0) {
        int64_t elements = 1;
        for (size_t dim = 0; dim < view.sizes.size(); ++dim) elements += (view.sizes[dim] - 1) * view.strides[dim];
        memory = nb::steal(
            PyMemoryView_FromMemory(reinterpret_cast<char*>(view.data), elements * byte_size(view.dtype), PyBUF_WRITE));
        if (!memory.is_valid()) throw nb::python_error();
      }
      descriptions.append(nb::make_tuple(memory, torch_dtype(view.dtype), view.sizes, view.strides));
    }
    return descriptions;
  }

  Executable executable_;
  Signature signature_;
  nb::list dtypes_;
  nb::object data_ptr_;
  nb::object empty_strided_;
  nb::object thread_count_;
  nb::object cpu_;
};

}  // namespace

void bind_runner(nb::module_& module) {
  nb::class_<Signature>(module, "Signature")
      .def(nb::init<>())
      .def_rw("sizes", &Signature::sizes)
      .def_rw("inputs", &Signature::inputs)
      .def_rw("written", &Signature::written)
      .def_rw("extents", &Signature::extents)
      .def_rw("fixed_floats", &Signature::fixed_floats)
      .def_rw("integers", &Signature::integers);
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<Program, Signature, nb::list>())
      .def("run", &Runner::run)
      .def("integers", &Runner::integers);
}

}  // namespace fusee
