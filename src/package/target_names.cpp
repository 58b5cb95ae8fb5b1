#include "package/target_names.h"

#include <algorithm>
#include <cctype>

#include "backend/cpu/targets.h"
#include "core/error.h"
#include "core/join.h"
#include "model/choose_target.h"

namespace fusee {
namespace {

using Names = std::vector<std::string>;

#ifdef __aarch64__
constexpr const char* own_family = "arm64";
#else
constexpr const char* own_family = "x86";
#endif

constexpr int oldest_cuda = 75;

/// "AVX-512" is "avx512".
std::string plain(std::string name) {
  std::erase(name, '-');
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return name;
}

Names expand(const std::string& given, Products products) {
  const std::string name = plain(given);
  if (name == "x86" || name == "x8664" || name == "x86_64") {
    if (products.of_bytes) return {"amx", "avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2"};
    return products.of_bf16 ? Names{"amx", "avx512bf16", "avx512", "avx2"} : Names{"avx512", "avx2"};
  }
  if (name == "arm64" || name == "aarch64")
    return products.of_bytes ? Names{"neoni8mm", "neondot", "neon"} : Names{"neon"};
  if (name == "cpu") return expand(own_family, products);
  if (name == "native") return {cpu::default_instruction_set().target.name};
  if (name == "cuda") return {"sm_90", "sm_89", "sm_86", "sm_80"};
  const Names single{"avx2", "avxvnni", "avx512",  "avx512vnni", "avx512bf16",
                     "amx",  "neon",    "neondot", "neoni8mm",   "opencl"};
  require<BadInput>(std::ranges::count(single, name) > 0 || cuda_architecture(name) >= oldest_cuda,
                    "fusee: there is no target '{}'. The targets are x86, arm64, native, cuda, {}, and CUDA's "
                    "architectures from sm_{} on.",
                    given, join(single), oldest_cuda);
  return {name};
}

}  // namespace

Names expand_targets(const Names& names, Products products) {
  Names targets;
  for (const std::string& name : names.empty() ? Names{own_family} : names)
    for (const std::string& target : expand(name, products))
      if (std::ranges::count(targets, target) == 0) targets.push_back(target);
  return targets;
}

}  // namespace fusee
