// A call of a `.fusee` file on PyTorch's tensors or NumPy's arrays. `_files/arrays.py` handles those of an unusual
// kind.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>

#include "bindings.h"
#include "core/error.h"
#include "model/generator.h"
#include "named_settings.h"
#include "pytorch.h"
#include "runtime/cpu/processor.h"
#include "structure.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// Asks for no format, which NumPy cannot give for every dtype.
class ArrayBuffer {
 public:
  explicit ArrayBuffer(nb::handle array) {
    if (PyObject_GetBuffer(array.ptr(), &buffer_, PyBUF_STRIDES) != 0) throw nb::python_error();
  }
  ArrayBuffer(const ArrayBuffer&) = delete;
  ~ArrayBuffer() { PyBuffer_Release(&buffer_); }

  const Py_buffer* operator->() const { return &buffer_; }

 private:
  Py_buffer buffer_{};
};

std::vector<int64_t> integers_in(const nb::object& tuple) {
  std::vector<int64_t> integers(PyTuple_GET_SIZE(tuple.ptr()));
  for (size_t i = 0; i < integers.size(); ++i) integers[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return integers;
}

/// The GIL guards its members.
class LoadedModel {
 public:
  /// `arrays` is the module `_arrays`.
  LoadedModel(const nb::bytes& path, std::string target, const std::vector<nb::bytes>& plugins, bool share,
              nb::object arrays)
      : model(path.c_str(), options_for(std::move(target), plugins, share)),
        state(model.new_state()),
        structure_(model.interface()),
        arrays_(std::move(arrays)),
        usual_(model.interface().inputs.size()) {}

  /// Takes `forward`'s arguments and gives its results: tensors if it is given any, and else arrays.
  /// `threads` is 0 for the default.
  nb::object call(const nb::tuple& args, const nb::dict& kwargs, int threads) {
    const nb::tuple values = structure_.inputs_of(args, kwargs);
    const std::vector<Port>& ports = model.interface().inputs;
    std::vector<std::optional<TensorView>> inputs(ports.size());
    std::vector<Held> held(ports.size());
    for (size_t i = 0; i < ports.size(); ++i)
      if (!values[i].is(nb::ellipsis())) inputs[i] = view_of(i, values[i], held[i]);
    const bool gives_tensors =
        std::ranges::any_of(held, &Held::is_tensor) || (std::ranges::none_of(held, &Held::is_array) && has_torch());

    const PlannedCall planned = model.plan(inputs);
    nb::list outputs;
    const auto allocate = [&](std::vector<TensorView>& views) {
      const WithGil locked;
      for (TensorView& output : views) outputs.append(gives_tensors ? new_tensor(output) : new_array(output));
    };
    if (threads == 0) threads = gives_tensors ? torch_->threads() : cores_;
    {
      const WithoutGil unlocked;
      model.run(planned, state, {gives_tensors ? launch_on_openmp : launch_on_own_threads, threads}, allocate);
    }
    for (size_t i = 0; i < ports.size(); ++i)
      if (ports[i].is_written && held[i].is_tensor)
        nb::module_::import_("torch.autograd.graph").attr("increment_version")(values[i]);
    return structure_.results_from(outputs);
  }

  const Model model;
  State state;

 private:
  /// What owns an input's memory during a call.
  struct Held {
    nb::object value;
    int64_t number = 0;
    bool is_tensor = false;
    bool is_array = false;
  };

  /// The class and the dtype that an input had when Python last looked at it.
  struct Usual {
    nb::object type;
    nb::object dtype;
    DType native = DType::f32;
    bool is_tensor = false;
  };

  static ModelOptions options_for(std::string target, const std::vector<nb::bytes>& plugins, bool share) {
    ModelOptions options{.target = std::move(target), .share = share};
    for (const nb::bytes& plugin : plugins) options.kernels.add_plugin(plugin.c_str());
    return options;
  }

  bool has_torch() {
    if (torch_) return true;
    PyObject* torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (torch == nullptr || torch == Py_None) return false;
    strided_ = nb::getattr(torch, "strided");
    tensor_class_ = nb::getattr(torch, "Tensor");
    // Another thread may get here first.
    PyTorch made(nb::cast<nb::list>(arrays_.attr("tensor_dtypes")()), -1);
    if (!torch_) torch_.emplace(std::move(made));
    return true;
  }

  TensorView view_of(size_t input, nb::handle value, Held& held) {
    const Port& port = model.interface().inputs[input];
    if (port.value && nb::try_cast(value, held.number)) return {reinterpret_cast<std::byte*>(&held.number), DType::i64};
    Usual usual = usual_[input];
    if (!value.type().is(usual.type) || !nb::getattr(value, dtype_).is(usual.dtype) || !is_plain(value, usual, port)) {
      const nb::object plain = arrays_.attr("made_plain")(port.name, value, port.is_written);
      value = held.value = plain[0];
      usual = usual_[input] = {nb::borrow(value.type()), nb::getattr(value, dtype_),
                               static_cast<DType>(nb::cast<int>(plain[1])),
                               has_torch() && nb::isinstance(value, tensor_class_)};
    }
    (usual.is_tensor ? held.is_tensor : held.is_array) = true;
    if (usual.is_tensor)
      return {static_cast<std::byte*>(PyTorch::address(value)), usual.native, integers_in(nb::getattr(value, shape_)),
              integers_in(call_method(value, stride_))};
    const ArrayBuffer array(value);
    TensorView view{static_cast<std::byte*>(array->buf),
                    usual.native,
                    {array->shape, array->shape + array->ndim},
                    {array->strides, array->strides + array->ndim}};
    for (int64_t& stride : view.strides) stride /= array->itemsize;
    return view;
  }

  /// Whether `made_plain` would give the value itself.
  bool is_plain(nb::handle value, const Usual& usual, const Port& port) const {
    const nb::bool_ yes(true);
    if (usual.is_tensor)
      return nb::getattr(value, is_cpu_).is(yes) && nb::getattr(value, layout_).is(strided_) &&
             !nb::getattr(value, is_nested_).is(yes) && !call_method(value, is_neg_).is(yes) &&
             !(is_complex(usual.native) && call_method(value, is_conj_).is(yes));
    const ArrayBuffer array(value);
    return (!port.is_written || array->readonly == 0) &&
           std::all_of(array->strides, array->strides + array->ndim,
                       [&](auto stride) { return stride % array->itemsize == 0; });
  }

  nb::object new_tensor(TensorView& output) const {
    nb::object tensor = torch_->empty(torch_->layout(output.dtype, output.sizes, output.strides), true);
    output.data = static_cast<std::byte*>(PyTorch::address(tensor));
    return tensor;
  }

  nb::object new_array(TensorView& output) {
    nb::object& dtype = array_dtypes_[output.dtype];
    if (!dtype.is_valid()) {
      empty_array_ = nb::module_::import_("numpy").attr("empty");
      dtype = arrays_.attr("array_dtype")(static_cast<int>(output.dtype));
    }
    nb::object array = empty_array_(output.sizes, dtype);
    output.data = static_cast<std::byte*>(ArrayBuffer(array)->buf);
    return array;
  }

  const Structure structure_;
  const int cores_ = usable_cores();
  nb::object arrays_;
  std::vector<Usual> usual_;
  std::optional<PyTorch> torch_;
  nb::object tensor_class_, strided_, empty_array_;
  std::map<DType, nb::object> array_dtypes_;
  nb::handle dtype_ = interned("dtype"), is_cpu_ = interned("is_cpu"), layout_ = interned("layout"),
             is_nested_ = interned("is_nested"), is_neg_ = interned("is_neg"), is_conj_ = interned("is_conj"),
             shape_ = interned("shape"), stride_ = interned("stride");
};

}  // namespace

void bind_loaded_model(nb::module_& module) {
  nb::class_<LoadedModel>(module, "LoadedModel")
      .def(nb::init<const nb::bytes&, std::string, const std::vector<nb::bytes>&, bool, nb::object>())
      .def_prop_ro("target", [](const LoadedModel& loaded) { return loaded.model.target(); })
      .def_prop_ro("has_state", [](const LoadedModel& loaded) { return !loaded.state.empty(); })
      .def("reset", [](LoadedModel& loaded) { loaded.state = loaded.model.new_state(); })
      .def("call", &LoadedModel::call);
  module.def("usable_cores", usable_cores);
  module.def("attachments_of", [](const nb::bytes& path) {
    const Attachments attachments = ModelFile(path.c_str()).attachments();
    nb::dict all;
    for (const auto& [name, bytes] : attachments.bytes) all[name.c_str()] = nb::bytes(bytes.data(), bytes.size());
    return all;
  });
  nb::class_<Generator>(module, "Generator")
      .def("__init__",
           [](Generator* self, const nb::bytes& path, std::string target, bool share, int threads,
              const generate::EngineLimits& limits) {
             const ModelOptions options{.target = std::move(target), .share = share};
             new (self) Generator(std::make_shared<const Model>(path.c_str(), options), threads, limits);
           })
      .def_prop_ro("engine", &Generator::engine, nb::rv_policy::reference_internal)
      .def("job_for", [](const Generator& generator, generate::Tokens prompt, nb::handle settings) {
        return generator.job_for(std::move(prompt), named_settings_in(settings));
      });
}

}  // namespace fusee
