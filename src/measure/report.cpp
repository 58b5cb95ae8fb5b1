#include "measure/report.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "runtime/cpu/processor.h"

namespace fusee::measure {
namespace {

using Json = nlohmann::ordered_json;

constexpr int report_version = 1;

Json json_of(const Interval& interval) {
  return {{"median", interval.middle}, {"low", interval.low}, {"high", interval.high}};
}

std::string verdict_of(const Outcome& outcome) {
  if (outcome.standings.size() < 2) return "";
  if (!outcome.is_clear || !outcome.fastest) return "  no clear winner\n";
  return fmt::format("  winner: {}\n", outcome.standings[*outcome.fastest].name);
}

}  // namespace

std::string describe_seconds(double seconds) {
  const char* const units[] = {"s", "ms", "us", "ns"};
  size_t unit = 0;
  for (; seconds < 0.9995 && unit + 1 < std::size(units); ++unit) seconds *= 1000;
  return fmt::format("{:.{}f} {}", seconds, seconds < 9.995 ? 2 : seconds < 99.95 ? 1 : 0, units[unit]);
}

std::string as_table(const std::vector<Heat>& heats) {
  size_t width = 0;
  for (const Heat& heat : heats)
    for (const Standing& standing : heat.outcome.standings) width = std::max(width, standing.name.size());
  std::string text =
      fmt::format("  {:{}}{:>11}{:>22}{:>9}  {}\n", "", width, "median", "95% interval", "samples", "over the fastest");
  for (const auto& [size, outcome] : heats) {
    if (!size.empty()) text += size + '\n';
    for (size_t i = 0; i < outcome.standings.size(); ++i) {
      const auto& [name, end, calls, samples, seconds, ratio] = outcome.standings[i];
      text += fmt::format("  {:{}}{:>11}{:>22}{:>9}", name, width, describe_seconds(seconds.middle),
                          describe_seconds(seconds.low) + " to " + describe_seconds(seconds.high), samples.size());
      text += outcome.fastest == i ? "\n"
                                   : fmt::format("  {:.2f} ({:.2f} to {:.2f})\n", ratio.middle, ratio.low, ratio.high);
    }
    text += verdict_of(outcome);
  }
  return text;
}

std::string as_json(const std::vector<Heat>& heats, const std::string& device) {
  Json results = Json::array();
  for (const auto& [size, outcome] : heats) {
    Json contestants = Json::array();
    for (const Standing& standing : outcome.standings)
      contestants.push_back({{"name", standing.name},
                             {"seconds", json_of(standing.seconds)},
                             {"over_fastest", json_of(standing.over_fastest)},
                             {"calls_per_sample", standing.calls_per_sample},
                             {"samples", standing.samples}});
    results.push_back({{"size", size.empty() ? Json() : Json(size)},
                       {"winner", outcome.is_clear && outcome.fastest ? contestants[*outcome.fastest]["name"] : Json()},
                       {"contestants", contestants}});
  }
  const Json hardware{{"processor", processor_name()},
                      {"cores", usable_cores()},
                      {"instruction_sets", host_instruction_sets()},
                      {"device", device.empty() ? Json() : Json(device)}};
  return Json{{"version", report_version}, {"hardware", hardware}, {"results", results}}.dump(
      2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace fusee::measure
