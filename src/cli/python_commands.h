#pragma once

#include <nlohmann/json.hpp>

namespace fusee::cli {

/// Replaces this process by a Python that runs one of the commands of `fusee._command`. It takes the Python beside this
/// program, as in a virtual environment, or else the one on the PATH.
[[noreturn]] void run_in_python(const char* command, const nlohmann::json& arguments);

}  // namespace fusee::cli
