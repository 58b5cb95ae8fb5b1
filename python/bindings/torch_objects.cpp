#include "torch_objects.h"

#include <algorithm>

#include "core/error.h"
#include "pytorch.h"

namespace fusee::python {
namespace {

TorchNames look_up_names() {
  const nb::handle module = nb::module_::import_("torch").release();
  const auto named = [&](const char* name) { return nb::getattr(module, name).release(); };
  TorchNames names{.module = module,
                   .internals = torch_internals().release(),
                   .tensor = named("Tensor"),
                   .size = named("Size"),
                   .sym_int = named("SymInt"),
                   .sym_float = named("SymFloat"),
                   .sym_bool = named("SymBool"),
                   .dtype = named("dtype"),
                   .device = named("device"),
                   .layout = named("layout"),
                   .memory_format = named("memory_format")};
  const nb::object dtype_names = imported("fusee._core.dtype_names", "DTYPE_NAMES");
  for (const nb::handle name : dtype_names) names.dtypes.push_back(named(str_of(name).c_str()));
  return names;
}

/// Throws Unsupported unless kernels can reach the tensors of this device.
void check_device(nb::handle device) {
  constexpr std::string_view advice =
      "keep the model on the CPU and pass options={'device': 'opencl'} to run it on that GPU through OpenCL";
  const std::string kind = str_of(device.attr("type"));
  if (kind == "cpu") return;
  require<Unsupported>(kind != "xpu", "there are no kernels for xpu tensors: {}", advice);
  require<Unsupported>(kind == "cuda", "there are no kernels for the device '{}'", str_of(device));
  require<Unsupported>(torch().module.attr("version").attr("hip").is_none(),
                       "there are no kernels for ROCm's tensors: {}", advice);
}

}  // namespace

const TorchNames& torch() {
  // An import may release the GIL, so a guarded static could deadlock.
  static const TorchNames* names = nullptr;
  if (names == nullptr) names = new TorchNames(look_up_names());
  return *names;
}

bool is_symbolic(nb::handle number) {
  return is_a(number, torch().sym_int) || is_a(number, torch().sym_float) || is_a(number, torch().sym_bool);
}

nb::object example_of(nb::handle number) {
  return is_symbolic(number) ? nb::getattr(number.attr("node"), "hint") : nb::borrow(number);
}

DType native_dtype(nb::handle dtype) {
  const std::vector<nb::handle>& dtypes = torch().dtypes;
  const auto found = std::ranges::find_if(dtypes, [&](nb::handle each) { return each.is(dtype); });
  if (found == dtypes.end()) fail<Unsupported>("there are no kernels for {}", str_of(dtype));
  return static_cast<DType>(found - dtypes.begin());
}

DType checked_dtype(const TorchTensor& tensor) {
  check_device(tensor.device());
  if (const nb::object layout = tensor.attr("layout"); !layout.is(torch().module.attr("strided")))
    fail<Unsupported>("there are no kernels for the layout {}", str_of(layout));
  return native_dtype(tensor.dtype());
}

nb::list leaves_of(nb::handle tree) {
  return nb::list(is_tensor(tree) ? nb::make_tuple(tree) : torch().internals.attr("tree_leaves")(tree));
}

void within(nb::handle context, FunctionRef<void()> body) {
  const auto leave = [&] { context.attr("__exit__")(nb::none(), nb::none(), nb::none()); };
  context.attr("__enter__")();
  try {
    body();
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

void without_gradients(FunctionRef<void()> body) {
  if (!is_true(torch().module.attr("is_grad_enabled")())) return body();
  const nb::object set_enabled = torch().internals.attr("set_grad_enabled");
  set_enabled(false);
  try {
    body();
  } catch (...) {
    set_enabled(true);
    throw;
  }
  set_enabled(true);
}

void bind_torch_objects(nb::module_& module) {
  module.def("check_device", check_device);
  module.def("native_dtype", native_dtype);
  module.def("checked_dtype", checked_dtype);
  module.def("example_of", example_of, nb::arg().none());
}

}  // namespace fusee::python
