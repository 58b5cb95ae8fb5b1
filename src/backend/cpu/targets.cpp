#include "backend/cpu/targets.h"

#include <unistd.h>

#include <algorithm>

#include "core/environment.h"
#include "core/error.h"
#include "core/join.h"

namespace fusee::cpu {
namespace {

int64_t level2_bytes() {
  constexpr int64_t usual = 512 << 10;  // Arm systems seldom tell.
  const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported > 0 ? reported : usual;
}

/// Within an architecture, each can do all that the later ones can.
std::vector<InstructionSet> known_sets() {
  const int64_t cache = level2_bytes();
  using enum kernel::Target::Bf16Pairs;
  return {
      {{"avx512bf16", 64, 32, true, true, cache, {}, native},
       "x86_64-unknown-linux-gnu",
       "x86-64-v4",
       "-prefer-256-bit,+avx512bf16"},
      {{"avx512bf16-emulated", 64, 32, true, true, cache, {}, emulated},
       "x86_64-unknown-linux-gnu",
       "x86-64-v4",
       "-prefer-256-bit"},
      {{"avx512", 64, 32, true, true, cache}, "x86_64-unknown-linux-gnu", "x86-64-v4", "-prefer-256-bit"},
      {{"avx2", 32, 16, true, false, cache}, "x86_64-unknown-linux-gnu", "x86-64-v3", "+fast-gather"},
      {{"neon", 16, 32, false, false, cache}, "aarch64-unknown-linux-gnu", "generic", "+neon"},
  };
}

}  // namespace

std::vector<std::string> host_instruction_sets() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return {};
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq"))
    return {"avx2"};
  if (__builtin_cpu_supports("avx512bf16")) return {"avx512bf16", "avx512", "avx2"};
  return {"avx512", "avx2"};
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {};
#endif
}

InstructionSet instruction_set_named(const std::string& name) {
  const std::vector<InstructionSet> sets = known_sets();
  const auto name_of = [](const InstructionSet& set) { return set.target.name; };
  const auto found = std::ranges::find(sets, name, name_of);
  require(found != sets.end(), "there is no instruction set '{}' (FUSEE_CPU); the names are {}", name,
          join(sets, name_of));
  return *found;
}

InstructionSet default_instruction_set() {
  const std::vector<std::string> available = host_instruction_sets();
  require<Unsupported>(!available.empty(), "this processor has neither AVX2 nor NEON");
  const InstructionSet best = instruction_set_named(available.front());
  const std::string cap = read_environment().cpu;
  if (cap.empty()) return best;
  const InstructionSet capped = instruction_set_named(cap);
  require(std::string_view(capped.triple) == best.triple, "FUSEE_CPU is {}, but this processor runs {}", cap,
          join(available));
  const bool fits = capped.target.vector_bytes <= best.target.vector_bytes;
  return fits && capped.target.bf16_pairs != kernel::Target::Bf16Pairs::native ? capped : best;
}

}  // namespace fusee::cpu
