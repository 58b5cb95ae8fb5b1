#include <nanobind/stl/string.h>

#include "bindings.h"
#include "core/counters.h"
#include "core/error.h"
#include "core/log.h"

namespace nb = nanobind;
using namespace fusee;

namespace {

nb::dict counters() {
  nb::dict totals;
  for (const auto& [name, total] : read_counters())
    totals[nb::cast(name)] = name.ends_with("seconds") ? nb::cast(total) : nb::cast(static_cast<int64_t>(total));
  return totals;
}

void translate_error(const std::exception_ptr& thrown, void* bad_file) {
  const auto raise = [](void* type, std::string_view message) {
    const nb::object text = nb::steal(PyUnicode_DecodeFSDefaultAndSize(message.data(), std::ssize(message)));
    PyErr_SetObject(static_cast<PyObject*>(type), text.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const IndexOutOfRange& error) {
    raise(PyExc_IndexError, error.what());
  } catch (const BadFile& error) {
    raise(bad_file, error.what());
  } catch (const BadInput& error) {
    raise(PyExc_ValueError, error.what());
  }
}

[[maybe_unused]] void explain_missing_names(nb::module_& module, const char* reason) {
  module.def("__getattr__", [reason](const std::string& name) {
    throw nb::attribute_error(fmt::format("fusee: this build lacks {}. {}", name, reason).c_str());
  });
}

}  // namespace

NB_MODULE(_native, module) {
  // Dynamo's caches keep compiled graphs alive until the interpreter is gone.
  nb::set_leak_warnings(false);

  // Translators are tried newest first, so a derived exception comes after its base.
  const nb::exception<Unsupported> unsupported(module, "Unsupported", PyExc_RuntimeError);
  PyObject* bad_file = PyErr_NewException("fusee._native.BadFile", PyExc_ValueError, nullptr);
  module.attr("BadFile") = nb::handle(bad_file);
  nb::register_exception_translator(translate_error, bad_file);

  module.def("counters", counters, "This process's running totals.");
  module.def("count", [](const std::string& name, double amount) { counter(name) += amount; });
  module.def("log", [](const std::string& message) { log_line(message); });
  bind_signals();
  bind_generating(module);
#ifdef FUSEE_WITHOUT_FILES
  explain_missing_names(module, "With FUSEE_FILES=OFF or FUSEE_CACHE=OFF there are no files, tuning or measuring.");
#else
  bind_measuring(module);
  bind_loaded_model(module);
#endif
#ifdef FUSEE_WITHOUT_COMPILER
  explain_missing_names(module, "fusee-runtime only runs files. To compile, install fusee in its place.");
#else
  bind_compiler(module, unsupported);
#endif
}
