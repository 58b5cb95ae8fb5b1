#include "core/environment.h"

#include <cstdlib>

namespace fusee {
namespace {

std::string text(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool flag(const char* name) { return !text(name).empty() && text(name) != "0"; }

}  // namespace

Environment read_environment() {
  return {.cpu = text("FUSEE_CPU"),
          .dump_dir = text("FUSEE_DUMP_DIR"),
          .matmul = text("FUSEE_MATMUL"),
          .log = flag("FUSEE_LOG"),
          .opencl_copy = flag("FUSEE_OPENCL_COPY"),
          .perf_map = flag("FUSEE_PERF_MAP")};
}

}  // namespace fusee
