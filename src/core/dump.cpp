#include "core/dump.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "core/environment.h"
#include "core/error.h"

namespace fusee {

Dump::Dump(std::string_view series) {
  const std::string directory = read_environment().dump_dir;
  if (directory.empty()) return;
  // A failure here shows when the first file is opened.
  for (size_t end = 0; end != std::string::npos;) {
    end = directory.find('/', end + 1);
    mkdir(directory.substr(0, end).c_str(), 0777);
  }
  prefix_ = fmt::format("{}/{}-{}", directory, getpid(), series);
}

void Dump::write(std::string_view name, const std::string& text) {
  if (!is_on()) return;
  const std::string path = fmt::format("{}-{:02}-{}", prefix_, files_++, name);
  std::FILE* file = std::fopen(path.c_str(), "w");
  const bool written = file != nullptr && std::fputs(text.c_str(), file) >= 0;
  if (file == nullptr || std::fclose(file) != 0 || !written)
    fail("fusee: cannot write {}: {}. Set FUSEE_DUMP_DIR to a writable directory.", path, std::strerror(errno));
}

}  // namespace fusee
