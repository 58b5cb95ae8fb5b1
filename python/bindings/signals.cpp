// Runs Python's signal handlers during long native work, which ends with whatever they raise.
#include <unistd.h>

#include "bindings.h"
#include "core/interrupts.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// Carries a handler's exception past the code that catches `std::exception`.
struct RaisedByHandler {
  std::exception_ptr error;
};

void run_signal_handlers() {
  // Python runs them only on the main thread, so other threads need not wait for the GIL.
  if (gettid() != getpid()) return;
  try {
    heed_signals();
  } catch (const nb::python_error&) {
    rethrow_as_interrupt();
  }
}

}  // namespace

void rethrow_as_interrupt() {
  throw RaisedByHandler{std::current_exception()};  // NOLINT(bugprone-std-exception-baseclass)
}

void bind_signals() {
  set_interrupt_check(run_signal_handlers);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const RaisedByHandler& raised) {
      try {
        std::rethrow_exception(raised.error);
      } catch (nb::python_error& error) {
        error.restore();
      }
    }
  });
}

}  // namespace fusee
