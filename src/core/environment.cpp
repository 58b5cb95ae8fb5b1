#include "core/environment.h"

#include <charconv>
#include <cstdlib>

#include "core/error.h"

namespace fusee {
namespace {

std::string text(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool flag(const char* name) { return !text(name).empty() && text(name) != "0"; }

std::string cache_folder() {
  if (!text("FUSEE_CACHE_DIR").empty()) return text("FUSEE_CACHE_DIR");
  if (text("XDG_CACHE_HOME").starts_with('/')) return text("XDG_CACHE_HOME") + "/fusee";
  return text("HOME").empty() ? "" : text("HOME") + "/.cache/fusee";
}

std::string tuning_folder() {
  if (!text("FUSEE_TUNING_DIR").empty()) return text("FUSEE_TUNING_DIR");
  return cache_folder().empty() ? "" : cache_folder() + "/tuning";
}

}  // namespace

Environment read_environment() {
  return {.cache_bytes = text("FUSEE_CACHE_BYTES"),
          .cache_dir = cache_folder(),
          .cpu = text("FUSEE_CPU"),
          .dump_dir = text("FUSEE_DUMP_DIR"),
          .matmul = text("FUSEE_MATMUL"),
          .tuning_dir = tuning_folder(),
          .log = flag("FUSEE_LOG"),
          .opencl_copy = flag("FUSEE_OPENCL_COPY"),
          .perf_map = flag("FUSEE_PERF_MAP")};
}

uint64_t cache_limit() {
  const std::string given = read_environment().cache_bytes;
  uint64_t limit = uint64_t{1} << 30;
  const auto [end, error] = std::from_chars(given.data(), given.data() + given.size(), limit);
  require(given.empty() || (error == std::errc() && end == given.data() + given.size()),
          "fusee: FUSEE_CACHE_BYTES is '{}', but must be a whole number of bytes, or 0 for no cache", given);
  return limit;
}

}  // namespace fusee
