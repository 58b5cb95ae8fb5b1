#include "cli/trace.h"

#include "format/files.h"
#include "measure/statistics.h"
#include "runtime/module.h"

namespace fusee::cli {
namespace {

using Json = nlohmann::json;

constexpr int calls = 9;

Json event_for(const Program& program, size_t step, bool has_example_sizes, double seconds) {
  if (const auto* launch = std::get_if<LaunchStep>(&program.steps[step]))
    return {{"name", program.device_functions[launch->function].name}};
  if (program.device != DeviceKind::cpu)
    return {{"name", std::holds_alternative<MatmulStep>(program.steps[step]) ? "cuBLASLt" : "a custom operator"}};
  const Note& note = program.notes.at(step);
  Json event{{"name", note.operation}, {"args", {{"origins", note.origins}}}};
  if (!has_example_sizes || seconds <= 0) return event;
  event["name"] = note.operation + ' ' + Type{note.dtype, {note.sizes.begin(), note.sizes.end()}}.str();
  event["args"]["GFLOP/s"] = note.flops / seconds / 1e9;
  event["args"]["GB/s"] = (note.input_bytes + note.other_bytes) / seconds / 1e9;
  return event;
}

}  // namespace

void Trace::add(const std::string& name, Session& session) {
  const Program& program = session.program();
  std::vector<std::pair<const Program*, size_t>> steps;
  for (const Program& part : parts_of(program))
    for (size_t step = 0; step < part.steps.size(); ++step) steps.emplace_back(&part, step);
  const bool has_example_sizes = session.model().interface().sizes.empty() && !program.module;
  std::vector<std::vector<double>> samples(steps.size());
  std::vector<double> seconds(steps.size());
  for (int call = 0; call < calls; ++call) {
    session.run(seconds);
    for (size_t step = 0; step < seconds.size(); ++step) samples[step].push_back(seconds[step]);
  }
  const Json track{{"pid", 1}, {"tid", ++tracks_}};
  events_.emplace_back(track).update({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", name}}}});
  // Whole nanoseconds, so that rounding cannot make neighbours overlap.
  int64_t start = 0;
  for (size_t step = 0; step < samples.size(); ++step) {
    const double median = measure::median_of(samples[step]).middle;
    const int64_t length = std::llround(median * 1e9);
    Json& event = events_.emplace_back(event_for(*steps[step].first, steps[step].second, has_example_sizes, median));
    event.update(track);
    event.update({{"ph", "X"}, {"ts", static_cast<double>(start) / 1e3}, {"dur", static_cast<double>(length) / 1e3}});
    start += length + 1;
  }
}

void Trace::write(const std::string& path) const {
  NewFile file(path);
  file.append(Json{{"traceEvents", events_}}.dump(1, ' ', false, Json::error_handler_t::replace) + '\n');
  file.finish();
}

}  // namespace fusee::cli
