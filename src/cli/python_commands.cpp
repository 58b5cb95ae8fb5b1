#include "cli/python_commands.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "core/error.h"

namespace fusee::cli {
namespace {

/// Python would look for modules in the working directory first.
constexpr const char* program = R"(import importlib.util, sys
sys.path = [folder for folder in sys.path if folder]
if not importlib.util.find_spec("fusee"):
    print(f"fusee: this command needs Fusee's Python package, which {sys.executable} lacks.", file=sys.stderr)
    sys.exit(4)
from fusee._command.main import main
main(*sys.argv[1:]))";

}  // namespace

void run_in_python(const char* command, const nlohmann::json& arguments) {
  std::string text;
  try {
    text = arguments.dump();
  } catch (const nlohmann::json::type_error&) {
    fail<BadInput>("fusee: the arguments of this command must be UTF-8.");
  }
  const auto try_python = [&](const char* python) {
    execlp(python, python, "-c", program, command, text.c_str(), nullptr);
  };
  // A self-contained wheel keeps this program among its packages, and starts it under the name of a script in `bin`.
  for (const std::filesystem::path name : {"/proc/self/exe", static_cast<const char*>(program_invocation_name)}) {
    std::error_code error;
    const std::filesystem::path found = std::filesystem::canonical(name, error);
    if (!error && name.has_parent_path()) try_python((found.parent_path() / "python3").c_str());
  }
  try_python("python3");
  fail<Unsupported>("fusee: this command needs Python, and there is no python3 on the PATH.");
}

}  // namespace fusee::cli
