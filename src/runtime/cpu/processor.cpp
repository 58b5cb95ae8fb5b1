#include "runtime/cpu/processor.h"
#include "core/fork_safety.h"

#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <thread>

namespace fusee {
namespace {

/// Version 2 of control groups has both numbers in one file. No limit is "max" there, and -1 in version 1.
std::optional<int64_t> quota_in(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional((quota - 1) / period + 1) : std::nullopt;
}

std::vector<int> allowed_processors() {
  std::vector<int> numbers;
  cpu_set_t allowed;
  // The call fails on a machine with more processors than the set has bits.
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    numbers.resize(std::thread::hardware_concurrency());
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }
  for (int number = 0; number < CPU_SETSIZE; ++number)
    if (CPU_ISSET(number, &allowed)) numbers.push_back(number);
  return numbers;
}

}  // namespace

bool claim_matrix_unit() {
#if defined(__x86_64__)
  constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which headers before Linux 5.16 lack.
  constexpr int tile_data = 18;
  const DelayFork delay;
  // Every processor with the tile registers multiplies bf16 and bytes in them.
  static const bool is_granted = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return is_granted;
#else
  return false;
#endif
}

std::vector<std::string> host_instruction_sets() {
  std::vector<std::string> names;
  const auto add_if = [&](bool is_there, const char* name) {
    if (is_there) names.emplace_back(name);
  };
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return {};
  const bool has_avx512 =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  add_if(has_vnni && __builtin_cpu_supports("avx512bf16") && claim_matrix_unit(), "amx");
  add_if(has_vnni && __builtin_cpu_supports("avx512bf16"), "avx512bf16");
  add_if(has_vnni, "avx512vnni");
  add_if(has_avx512, "avx512");
  add_if(__builtin_cpu_supports("avxvnni"), "avxvnni");
  add_if(true, "avx2");
#elif defined(__aarch64__)
  const bool has_dots = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  add_if(has_dots && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0, "neoni8mm");
  add_if(has_dots, "neondot");
  add_if(true, "neon");
#endif
  return names;
}

std::string processor_name() {
  std::map<std::string, std::string> fields;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();)
    if (const size_t colon = line.find(": "); colon != std::string::npos)
      fields[line.substr(0, std::min(line.find('\t'), colon))] = line.substr(colon + 2);
#if defined(__x86_64__)
  // Clouds give several generations one name.
  return fields["model name"] + ", family " + fields["cpu family"] + " model " + fields["model"];
#else
  return "Arm implementer " + fields["CPU implementer"] + " part " + fields["CPU part"];
#endif
}

std::optional<int> core_quota(const std::filesystem::path& root) {
  std::optional<int> least;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    // Each ancestor limits it too. In a container, the mount itself may be the group.
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      if (const std::optional<int64_t> quota = quota_in(mount / group))
        least = static_cast<int>(std::min<int64_t>(*quota, least.value_or(INT32_MAX)));
      if (group.empty()) break;
    }
  }
  return least;
}

int count_cores(const std::vector<int>& processors, const std::filesystem::path& root) {
  std::set<int> cores;
  for (int number : processors) {
    // A list such as "3,67" or "6-7" starts with the lowest number on the core.
    int first = 0;
    std::ifstream siblings(root / "sys/devices/system/cpu" / ("cpu" + std::to_string(number)) /
                           "topology/thread_siblings_list");
    cores.insert(siblings >> first ? first : number);
  }
  return static_cast<int>(cores.size());
}

int usable_processors() {
  const DelayFork delay;
  static const int quota = core_quota().value_or(INT32_MAX);
  return std::clamp(static_cast<int>(allowed_processors().size()), 1, quota);
}

int usable_cores() {
  // Each session asks, and counting reads a file for each processor.
  thread_local std::pair<std::vector<int>, int> counted;
  if (const std::vector<int> allowed = allowed_processors(); allowed != counted.first)
    counted = {allowed, count_cores(allowed)};
  return std::clamp(counted.second, 1, usable_processors());
}

}  // namespace fusee
