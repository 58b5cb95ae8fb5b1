#include "runtime/cpu/loader.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "core/environment.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "core/interrupts.h"
#include "runtime/cpu/scheduler.h"

namespace fusee {
namespace {

void write_perf_map(const Code& code, const std::byte* base) {
  std::ofstream map(fmt::format("/tmp/perf-{}.map", getpid()), std::ios::app);  // The place where perf looks.
  for (const Code::Symbol& function : code.functions)
    map << fmt::format("{:x} {:x} {}\n", reinterpret_cast<uintptr_t>(base + function.offset), function.size,
                       function.name);
}

}  // namespace

Pages load_code(const Code& code) {
  const DelayFork delay;
  static void* const math_library = dlopen(LIBM_SO, RTLD_NOW);  // Its dependency, libc, is searched too.
  Pages pages(code.bytes.size());
  std::ranges::copy(code.bytes, pages.data());
  for (const Code::Symbol& import : code.imports) {
    const void* address = import.name == interrupt_import ? reinterpret_cast<const void*>(&is_run_interrupted)
                                                          : dlsym(math_library, import.name.c_str());
    require(address != nullptr, "generated code calls {}, which the C library lacks", import.name);
    std::memcpy(pages.data() + import.offset, static_cast<const void*>(&address), sizeof address);
  }
  pages.make_executable();
  if (read_environment().perf_map) write_perf_map(code, pages.data());
  return pages;
}

}  // namespace fusee
