#include "explain/explanation.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>

#include "compile/ceilings.h"
#include "core/error.h"
#include "core/join.h"

namespace fusee::explain {
namespace {

/// The CPU's, each measured when it is first needed.
class Ceilings {
 public:
  Ceilings(Team team, double model_bytes) : team_(team), model_bytes_(model_bytes) {}

  double flops_per_second() {
    if (flops_per_second_ == 0) flops_per_second_ = measure_flops_per_second(team_);
    return flops_per_second_;
  }

  /// From the level of the memory that holds so many bytes.
  double bytes_per_second(double held) {
    const auto bytes = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::clamp(held, 0x1p16, 0x1p29))));
    if (!reading_.contains(bytes)) reading_[bytes] = measure_bytes_per_second(bytes, team_);
    return reading_[bytes];
  }

  /// Between two reads of a weight lies the whole model, but other buffers were just written.
  void bound(Kernel& kernel, const Note& note) {
    const double arithmetic = note.flops * (note.computes_in_f64 ? 2 : 1) / flops_per_second();
    const double memory =
        note.input_bytes / bytes_per_second(model_bytes_) + note.other_bytes / bytes_per_second(note.other_bytes);
    kernel.least_seconds = std::max(arithmetic, memory);
    kernel.bound_by = arithmetic > memory ? "arithmetic" : "memory";
  }

 private:
  Team team_;
  double model_bytes_;
  double flops_per_second_ = 0;
  std::map<int64_t, double> reading_;
};

/// From "aten::add at model.py:12" or "aten::add at an unknown line". Other texts name no operator.
std::optional<Origin> parse_origin(std::string_view text, SourceReader source) {
  constexpr std::string_view at = " at ";
  constexpr std::string_view aten = "aten::";
  const size_t space = text.find(' ');
  if (space == 0 || space == text.npos || !text.substr(space).starts_with(at)) return std::nullopt;
  const std::string_view name = text.substr(0, space);
  const std::string_view place = text.substr(space + at.size());
  Origin origin{std::string(name.substr(name.starts_with(aten) ? aten.size() : 0))};
  if (place == "an unknown line") return origin;
  const size_t colon = place.rfind(':');
  const char* const end = place.data() + place.size();
  if (colon == place.npos || std::from_chars(place.data() + colon + 1, end, origin.line).ptr != end)
    return std::nullopt;
  origin.file = place.substr(0, colon);
  origin.source = source(origin.file, origin.line);
  return origin;
}

template <class Seconds>
double median_of(const Measurement& measurement, Seconds seconds_of) {
  std::vector<double> times;
  std::ranges::transform(measurement.repeats, std::back_inserter(times), seconds_of);
  require(!times.empty(), "a program was not timed");
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

CompiledGraph graph_of(const Measurement& measured, Ceilings& ceilings, SourceReader source) {
  const bool is_on_cpu = measured.device.empty();
  CompiledGraph graph{is_on_cpu ? "cpu" : measured.device, measured.calls, 0, {}, measured.memory, measured.padding};
  if (!is_on_cpu) graph.seconds = median_of(measured, [](const auto& repeat) { return repeat.first; });
  size_t call_outs = 0;
  for (const Note& note : measured.notes) {
    const size_t step = graph.kernels.size();
    Kernel& kernel = graph.kernels.emplace_back(Kernel{note.operation, "kernel"});
    for (const std::string& text : note.origins)
      if (std::optional<Origin> origin = parse_origin(text, source)) kernel.origins.push_back(std::move(*origin));
    double seconds = 0;
    if (note.call_out >= 0) {
      bool is_fallback = false;
      if (call_outs < measured.call_outs.size()) std::tie(seconds, is_fallback) = measured.call_outs[call_outs++];
      kernel.kind = is_fallback ? "fallback" : "call-out";
    } else if (is_on_cpu) {
      seconds = median_of(measured, [&](const auto& repeat) { return repeat.second.at(step); });
    }
    graph.seconds += seconds;
    if (is_on_cpu) kernel.seconds = seconds;
    // Of a user's own kernel only the name is known.
    if (note.call_out >= 0 || (note.other_bytes == 0 && note.sizes.empty())) continue;
    const auto spell = [](int64_t size) { return std::to_string(size); };
    kernel.name += fmt::format(" {}[{}]", name_of(note.dtype), join(note.sizes, spell));
    kernel.flops = note.flops;
    kernel.bytes = note.input_bytes + note.other_bytes;
    // The amounts are those of the whole padded batch.
    if (is_on_cpu && measured.padding.skipped == 0) ceilings.bound(kernel, note);
  }
  return graph;
}

}  // namespace

std::string Origin::place() const {
  return file.empty() ? "inside PyTorch" : fmt::format("{}:{}", file.substr(file.rfind('/') + 1), line);
}

std::optional<double> Kernel::share_of_ceiling() const {
  return seconds > 0 && least_seconds ? std::optional(*least_seconds / *seconds) : std::nullopt;
}

std::vector<std::pair<Origin, std::vector<std::string>>> Kernel::lines() const {
  std::vector<std::pair<Origin, std::vector<std::string>>> found;
  for (const Origin& origin : origins) {
    auto line = std::ranges::find_if(
        found, [&](const auto& each) { return each.first.file == origin.file && each.first.line == origin.line; });
    if (line == found.end()) line = found.insert(line, {origin, {}});
    line->second.push_back(origin.operator_name);
  }
  return found;
}

std::vector<std::pair<int, Kernel>> CompiledGraph::totals() const {
  std::vector<std::pair<int, Kernel>> rows;
  for (const Kernel& kernel : kernels) {
    const auto row = std::ranges::find_if(rows, [&](const auto& each) { return each.second.is_like(kernel); });
    if (row == rows.end()) {
      rows.emplace_back(1, kernel);
      continue;
    }
    auto& [count, total] = *row;
    ++count;
    total.flops += kernel.flops;
    total.bytes += kernel.bytes;
    if (total.seconds) *total.seconds += kernel.seconds.value_or(0);
    if (total.least_seconds) *total.least_seconds += kernel.least_seconds.value_or(0);
  }
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second.seconds.value_or(0); });
  return rows;
}

void add_graphs(Explanation& explanation, std::span<const Measurement> measurements, Team team, SourceReader source) {
  double model_bytes = 0;
  for (const Measurement& measured : measurements) {
    const Footprint& memory = measured.memory;
    model_bytes += static_cast<double>(memory.inputs + memory.outputs + memory.constants + memory.arena);
  }
  Ceilings ceilings(team, model_bytes);
  explanation.threads = team.threads;
  for (const Measurement& measured : measurements) {
    explanation.graphs.push_back(graph_of(measured, ceilings, source));
    if (!measured.device.empty()) continue;
    explanation.flops_per_second = ceilings.flops_per_second();
    explanation.bytes_per_second = ceilings.bytes_per_second(model_bytes);
  }
}

}  // namespace fusee::explain
