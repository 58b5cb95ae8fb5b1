#include "cli/compiling/site_packages.h"

#include <glob.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace fusee::cli {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

/// `pattern` is relative to `folder`, whose own name is taken literally.
Paths matches(const fs::path& folder, const char* pattern) {
  std::string escaped;
  for (const char letter : folder.string()) escaped += letter == '/' ? "/" : std::string{'\\', letter};
  glob_t found{};
  Paths paths;
  if (glob((escaped + '/' + pattern).c_str(), 0, nullptr, &found) == 0)
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

/// A line of a `.pth` file names another folder, unless it is a comment or code.
void add_site(const fs::path& site, Paths& folders) {
  folders.push_back(site);
  for (const fs::path& list : matches(site, "*.pth")) {
    std::ifstream lines(list);
    for (std::string line; std::getline(lines, line);)
      if (!line.empty() && !line.starts_with('#') && !line.starts_with("import ")) folders.push_back(site / line);
  }
}

void add_prefix(const fs::path& prefix, Paths& folders) {
  for (const fs::path& site : matches(prefix, "lib*/python3*/*-packages")) add_site(site, folders);
}

/// A virtual environment may also see the packages of the Python that made it.
void add_environment(const fs::path& prefix, Paths& folders) {
  add_prefix(prefix, folders);
  constexpr std::string_view home_key = "home = ";
  fs::path home;
  bool sees_home = false;
  std::ifstream settings(prefix / "pyvenv.cfg");
  for (std::string line; std::getline(settings, line);) {
    if (line.starts_with(home_key)) home = line.substr(home_key.size());
    sees_home |= line == "include-system-site-packages = true";
  }
  if (!sees_home || home.empty()) return;
  // Debian's pip installs under /usr/local for the Python of /usr.
  add_prefix(home.parent_path() / "local", folders);
  add_prefix(home.parent_path(), folders);
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

Paths site_packages() {
  Paths folders;
  std::istringstream entries(variable("PYTHONPATH"));
  for (std::string entry; std::getline(entries, entry, ':');)
    if (!entry.empty()) folders.emplace_back(entry);
  std::error_code ignored;
  if (const fs::path command = fs::read_symlink("/proc/self/exe", ignored); !command.empty()) {
    const fs::path prefix = command.parent_path().parent_path();
    // With `pip install --target`, the packages lie beside `bin`.
    folders.push_back(prefix);
    add_environment(prefix, folders);
  }
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"})
    if (const std::string prefix = variable(name); !prefix.empty()) add_environment(prefix, folders);
  if (const fs::path home = variable("HOME"); !home.empty()) add_prefix(home / ".local", folders);
  return folders;
}

}  // namespace fusee::cli
