#include "backend/cpu/targets.h"

#include <unistd.h>

#include <algorithm>

#include "core/environment.h"
#include "core/error.h"
#include "core/join.h"
#include "runtime/cpu/processor.h"

namespace fusee::cpu {
namespace {

int64_t level2_bytes() {
  constexpr int64_t usual = 512 << 10;  // Arm systems seldom tell.
  const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported > 0 ? reported : usual;
}

std::vector<InstructionSet> known_sets() {
  const int64_t cache = level2_bytes();
  using Pairs = Target::Bf16Pairs;
  using Bytes = Target::ByteDots;
  const auto avx512 = [&](const char* name, Pairs pairs, Bytes bytes, const char* features) -> InstructionSet {
    return {{name, 64, 32, true, true, cache, {}, pairs, bytes}, "x86_64-unknown-linux-gnu", "x86-64-v4", features};
  };
  const auto avx2 = [&](const char* name, Bytes bytes, const char* features) -> InstructionSet {
    return {
        {name, 32, 16, true, false, cache, {}, Pairs::none, bytes}, "x86_64-unknown-linux-gnu", "x86-64-v3", features};
  };
  const auto neon = [&](const char* name, Bytes bytes, const char* features) -> InstructionSet {
    return {
        {name, 16, 32, false, false, cache, {}, Pairs::none, bytes}, "aarch64-unknown-linux-gnu", "generic", features};
  };
  const auto with_amx = [](InstructionSet set) {
    set.target.has_matrix_unit = true;
    return set;
  };
  const auto with_i8mm = [](InstructionSet set) {
    set.target.has_byte_matrices = true;
    return set;
  };
  return {
      with_amx(avx512("amx", Pairs::native, Bytes::quads,
                      "-prefer-256-bit,+avx512vnni,+avx512bf16,+amx-tile,+amx-bf16,+amx-int8")),
      avx512("avx512bf16", Pairs::native, Bytes::quads, "-prefer-256-bit,+avx512vnni,+avx512bf16"),
      // These two run the code of those without its instructions, on any processor with AVX-512.
      with_amx(avx512("amx-emulated", Pairs::emulated, Bytes::none, "-prefer-256-bit")),
      avx512("avx512bf16-emulated", Pairs::emulated, Bytes::none, "-prefer-256-bit"),
      avx512("avx512vnni", Pairs::none, Bytes::quads, "-prefer-256-bit,+avx512vnni"),
      avx512("avx512", Pairs::none, Bytes::pairs, "-prefer-256-bit"),
      avx2("avxvnni", Bytes::quads, "+fast-gather,+avxvnni"),
      avx2("avx2", Bytes::pairs, "+fast-gather"),
      with_i8mm(neon("neoni8mm", Bytes::signed_quads, "+neon,+dotprod,+i8mm")),
      neon("neondot", Bytes::signed_quads, "+neon,+dotprod"),
      neon("neon", Bytes::none, "+neon"),
  };
}

}  // namespace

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
  return std::ranges::count(available, cap.ends_with("-emulated") ? "avx512" : cap) > 0 ? capped : best;
}

}  // namespace fusee::cpu
