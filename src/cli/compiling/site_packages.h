#pragma once

#include <filesystem>
#include <vector>

namespace fusee::cli {

/// The folders where pip may have put packages for this command: those of PYTHONPATH, of the Python environment that
/// holds the command, of the active one, and of the user. It starts no Python.
std::vector<std::filesystem::path> site_packages();

}  // namespace fusee::cli
