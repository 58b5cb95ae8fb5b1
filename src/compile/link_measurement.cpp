#include "compile/link_measurement.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/log.h"

namespace fusee {
namespace {

constexpr const char* kinds[] = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "shift"};
constexpr int64_t few_bytes = 1 << 13;
constexpr int repeats = 6;

/// The mean, since a model pays for the slow ones too.
double seconds_of(const LinkProbes& probes, const LinkProbes::Work& work) {
  work();
  probes.synchronize();
  Stopwatch stopwatch;
  for (int i = 0; i < repeats; ++i) work();
  probes.synchronize();
  return stopwatch.lap() / repeats;
}

double seconds_to_send(const LinkProbes& probes, const std::string& kind, int64_t bytes) {
  const LinkProbes::Start start = probes.prepare(kind, bytes);
  return seconds_of(probes, [&] { start()(); });
}

/// The share of a shift's time that products started beside it hide.
double hidden_share(const LinkProbes& probes, double sending, double product) {
  const LinkProbes::Start start = probes.prepare("shift", probes.many_bytes);
  const auto compute = [&] {
    for (int i = 0; i <= static_cast<int>(sending / product); ++i) probes.multiply();
  };
  const double alone = seconds_of(probes, compute);
  const double together = seconds_of(probes, [&] {
    const LinkProbes::Work finish = start();
    compute();
    finish();
  });
  return std::clamp(1 - (together - alone) / sending, 0.0, 1.0);
}

}  // namespace

Link measure_link(const LinkProbes& probes) {
  // One latency for all kinds, since it is mostly the luck of the scheduler, which must not pass for a difference.
  double latency = 0;
  for (const char* kind : kinds) latency += seconds_to_send(probes, kind, few_bytes) / std::size(kinds);
  Link link;
  const auto many = static_cast<double>(probes.many_bytes);
  for (const char* kind : kinds) {
    link.prices[kind] = {latency, std::max(seconds_to_send(probes, kind, probes.many_bytes) - latency, 0.0) / many};
    log_line(
        fmt::format("{} takes {:.3g} s, and {:.3g} s per byte", kind, latency, link.prices[kind].seconds_per_byte));
  }
  const double product = seconds_of(probes, probes.multiply);
  link.flops_per_second = probes.multiply_flops / product;
  link.memory_bytes_per_second = probes.read_bytes / seconds_of(probes, probes.read);
  link.hidden = hidden_share(probes, latency + link.prices["shift"].seconds_per_byte * many, product);
  log_line(fmt::format("computing hides {:.0f}% of a collective's time", 100 * link.hidden));
  return link;
}

}  // namespace fusee
