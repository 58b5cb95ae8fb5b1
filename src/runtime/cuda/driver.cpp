#include "runtime/cuda/driver.h"

#include "core/error.h"
#include "runtime/shared_library.h"

namespace fusee::cuda {
namespace {

Driver load() {
  const SharedLibrary library({"libcuda.so.1"}, "NVIDIA's driver is not installed, so nothing can run on CUDA");
  Driver functions;
  // Edges with data came with CUDA 12.3: without them, the kernels of a graph only start later. Timing came with 12.8.
  const auto is_optional = [&](const char* symbol) {
    return symbol == functions.add_edges.symbol || symbol == functions.milliseconds_between.symbol;
  };
#define FUSEE_BIND(name, ...)                                                                \
  if (!is_optional(functions.name.symbol) || library.find(functions.name.symbol) != nullptr) \
    library.bind(functions.name.unchecked, functions.name.symbol);
  FUSEE_CUDA_FUNCTIONS(FUSEE_BIND)
#undef FUSEE_BIND
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver functions = load();
  return functions;
}

int driver_version() {
  int version = 0;
  driver().version(&version);
  return version;
}

void fail_call(const char* symbol, Status status) {
  const char* name = nullptr;
  const char* text = nullptr;
  driver().error_name.unchecked(status, &name);
  driver().error_text.unchecked(status, &text);
  fail("fusee: CUDA's {} failed: {} ({})", symbol, text != nullptr ? text : "unknown error",
       name != nullptr ? name : std::to_string(status));
}

ContextScope::ContextScope(Context context) : context_(context) {
  driver().get_context(&previous_);
  if (previous_ != context_) driver().set_context(context_);
}

ContextScope::~ContextScope() {
  if (previous_ != context_) driver().set_context.unchecked(previous_);
}

bool is_being_captured(Stream stream) {
  int status = not_capturing;
  driver().capture_status(stream, &status);
  return status != not_capturing;
}

}  // namespace fusee::cuda
