#include "compile/ceilings.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cpu/codegen.h"
#include "core/log.h"
#include "kernel/ir/builder.h"
#include "runtime/cpu/loader.h"

namespace fusee {
namespace {

using namespace kernel;

/// A kernel whose one buffer is `data`, and whose sizes are `turns` and `share`.
struct Probe : Builder {
  explicit Probe(const Target& target) : Builder("fusee_probe"), vector{DType::f32, target.lanes()} {
    const Value buffers = parameter(pointer_type);
    const Value sizes = parameter(pointer_type);
    const Value task = parameter();
    scratch = parameter(pointer_type);
    turns = load(sizes, {});
    share = load(advance(sizes, 8), {});
    data = advance(load(buffers, pointer_type), task * share);
  }

  /// Each starts from other memory, so that LLVM cannot merge them.
  std::vector<Variable> sums(int count) const {
    std::vector<Variable> variables;
    for (int64_t i = 0; i < count; ++i) variables.emplace_back(load(advance(data, 4 * i), vector));
    return variables;
  }

  void keep(const std::vector<Variable>& variables) const {
    Value total = variables[0].get();
    for (const Variable& variable : std::span(variables).subspan(1)) total = total + variable.get();
    store(scratch, total);
  }

  const ValueType vector;
  Value scratch, turns, share, data;
};

/// The shortest of several runs, in each of which every thread has `share` bytes of its own.
double best_seconds(Probe& probe, const cpu::InstructionSet& set, int64_t turns, int64_t share, Team team) {
  const Function function = probe.finish();
  const Code code = cpu::generate_code({&function, 1}, set);
  const Pages loaded = load_code(code);
  constexpr size_t scratch_bytes = 128;
  const Pages scratch(scratch_bytes * team.threads);
  const Pages data(share * team.threads);
  // Pages that were never written would all be one page.
  std::memset(data.data(), 0, data.size());
  void* const buffer = data.data();
  const Launch launch{reinterpret_cast<KernelFunction>(loaded.data() + code.functions[0].offset), &buffer,
                      team.threads};
  const int64_t sizes[] = {turns, share};
  double best = HUGE_VAL;
  // Runs are short and many, so that even on a busy machine one is not interrupted.
  constexpr double enough_seconds = 0.04;
  double total = 0;
  for (int run = 0; run < 4 || total < enough_seconds; ++run) {
    Stopwatch watch;
    run_launches({&launch, 1}, sizes, {scratch.data(), scratch_bytes}, team);
    const double seconds = watch.lap();
    best = std::min(best, seconds);
    total += seconds;
  }
  return best;
}

}  // namespace

double measure_flops_per_second(Team team) {
  const cpu::InstructionSet set = cpu::default_instruction_set();
  Probe probe(set.target);
  // More independent sums than latency times units, and few enough to stay in registers.
  const int chains = set.target.vector_registers * 3 / 4;
  const std::vector<Variable> sums = probe.sums(chains);
  const Value factor = load(probe.data, probe.vector);
  probe.repeat(probe.integer(0), probe.turns, [&](Value) {
    for (const Variable& sum : sums) sum.set(fma(sum.get(), factor, sum.get()));
  });
  probe.keep(sums);
  constexpr int64_t turns = 100'000;
  return 2.0 * probe.vector.lanes * chains * turns * team.threads / best_seconds(probe, set, turns, 4096, team);
}

double measure_bytes_per_second(int64_t bytes, Team team) {
  const cpu::InstructionSet set = cpu::default_instruction_set();
  Probe probe(set.target);
  // One stream alone would leave the prefetchers half idle. An odd number of lines keeps them in different cache sets.
  constexpr int streams = 8;
  constexpr int64_t cache_line = 64;
  const int64_t length = ((bytes / team.threads / streams / cache_line) | 1) * cache_line;
  const std::vector<Variable> sums = probe.sums(streams);
  probe.repeat(probe.integer(0), probe.turns, [&](Value) {
    probe.repeat(probe.integer(0), probe.integer(length / set.target.vector_bytes), [&](Value step) {
      const Value place = advance(probe.data, step * set.target.vector_bytes);
      for (int stream = 0; stream < streams; ++stream)
        sums[stream].set(sums[stream].get() + load(advance(place, stream * length), probe.vector));
    });
  });
  probe.keep(sums);
  const int64_t share = streams * length;
  const int64_t turns = std::max<int64_t>((16 << 20) / share, 1);
  return static_cast<double>(share * turns * team.threads) / best_seconds(probe, set, turns, share, team);
}

}  // namespace fusee
