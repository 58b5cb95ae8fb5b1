#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace fusee {

/// Asks Linux to let this process use AMX, whose registers make signal frames larger. False if it has none to give.
bool claim_matrix_unit();

/// The names of the instruction sets that this host can run, best first.
std::vector<std::string> host_instruction_sets();

/// The same for all processors of one design, and for no others.
std::string processor_name();

/// How many threads can run at once, given the affinity and a container's quota.
int usable_processors();
/// The same, but the hardware threads of one core count as one: they share its vector units and caches.
int usable_cores();

/// How many cores these processors lie on. Tests give another `root`.
int count_cores(const std::vector<int>& processors, const std::filesystem::path& root = "/");

/// The cores' worth of time that the process's control groups allow, rounded up. Tests give another `root`.
std::optional<int> core_quota(const std::filesystem::path& root = "/");

}  // namespace fusee
