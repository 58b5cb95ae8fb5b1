#include <fmt/core.h>

#include <cmath>
#include <set>

#include "cli/commands.h"
#include "core/error.h"
#include "core/join.h"
#include "format/model_file.h"
#include "model/arguments.h"
#include "runtime/call.h"
#include "runtime/footprint.h"
#include "runtime/module.h"

namespace fusee::cli {
namespace {

using Json = nlohmann::ordered_json;

void add_ports(const char* title, const std::vector<Port>& ports, const Interface& interface, Report& report) {
  Json& list = report.json[title] = Json::array();
  report.text += fmt::format("\n{}:\n", title);
  for (const Port& port : ports) {
    Json shape = Json::array();
    for (const Sym& size : port.type.sizes)
      shape.push_back(size.is_constant() ? Json(size.constant()) : Json(describe_size(size, interface)));
    list.push_back(
        {{"name", port.name}, {"dtype", name_of(port.type.dtype)}, {"shape", shape}, {"written", port.is_written}});
    report.text +=
        fmt::format("  {}: {}{}\n", port.name, describe_type(port.type, interface), port.is_written ? ", written" : "");
  }
}

void add_ranges(const Interface& interface, Report& report) {
  Json& ranges = report.json["ranges"] = Json::array();
  if (!interface.sizes.empty()) report.text += "\nranges:\n";
  for (const auto& [lowest, highest, example] : interface.sizes) {
    const std::string name = describe_size(Sym::size(static_cast<int>(ranges.size()), 0, 0), interface);
    const bool is_bounded = highest < SizeRange::unbounded;
    ranges.push_back(
        {{"name", name}, {"min", lowest}, {"max", is_bounded ? Json(highest) : Json()}, {"example", example}});
    report.text += fmt::format("  {}: from {}{}\n", name, lowest, is_bounded ? fmt::format(" to {}", highest) : " up");
  }
  std::set<std::string> conditions;
  for (const Condition& condition : interface.conditions)
    if (conditions.insert(condition.text).second) report.text += fmt::format("  {}\n", condition.text);
  report.json["conditions"] = conditions;
}

void add_state(const std::vector<StateTensor>& states, Report& report) {
  Json& list = report.json["state"] = Json::array();
  uint64_t bytes = 0;
  for (const auto& [name, type, blob] : states) {
    list.push_back({{"name", name}, {"dtype", name_of(type.dtype)}, {"shape", evaluate(type.sizes, {})}});
    bytes += product(type.sizes).constant() * byte_size(type.dtype);
  }
  report.json["state_bytes"] = bytes;
  if (!states.empty())
    report.text += fmt::format("\nstate: {} in {} buffers, for each session\n", describe_bytes(bytes), states.size());
}

void add_task(const ModelFile& file, Report& report) {
  const Attachments attachments = file.attachments();
  const std::optional<Generation>& generation = file.description().generation;
  Json task = generation ? Json{{"name", "generate"}} : Json();
  if (const auto found = attachments.bytes.find("task.json"); found != attachments.bytes.end()) {
    const auto is_shallow = [](int depth, Json::parse_event_t, Json&) { return depth < 8; };
    task = Json::parse(found->second, is_shallow, false);
    require<BadFile>(task.is_object(), "fusee: {} has a task.json that is no JSON object.", file.name());
  }
  for (const auto& [name, values] : generation ? generation->settings : std::vector<generate::NamedSetting>()) {
    Json shown = Json::array();
    for (const double value : values)
      shown.push_back(std::abs(value) < 0x1p53 && value == std::trunc(value) ? Json(std::llround(value)) : Json(value));
    if (!shown.empty()) task["settings"][name] = shown.size() == 1 ? shown[0] : shown;
  }
  if (!task.is_null()) report.text += "\ntask:\n";
  for (const auto& [name, value] : task.items())
    report.text += fmt::format("  {}: {}\n", name, value.dump(-1, ' ', false, Json::error_handler_t::replace));
  report.json["task"] = task;
  Json& sizes = report.json["attachments"] = Json::object();
  if (!attachments.bytes.empty()) report.text += "\nattachments:\n";
  for (const auto& [name, bytes] : attachments.bytes) {
    sizes[name] = bytes.size();
    report.text += fmt::format("  {}: {}\n", name, describe_bytes(bytes.size()));
  }
}

/// Lists what any of the file's programs has quantised or kept exact.
void add_weights(const ModelFile& file, Report& report) {
  Json quantized = Json::array();
  Json exact = Json::array();
  std::set<std::string> seen;
  std::string lines;
  for (const TargetCode& target : file.description().targets)
    for (const Variant& variant : target.variants)
      for (const auto& [input, format, reason, name] : file.program(variant).weight_notes) {
        const std::string line = fmt::format("  {}: {}\n", name, format.empty() ? "exact (" + reason + ")" : format);
        if (!seen.insert(line).second) continue;
        lines += line;
        if (format.empty()) {
          exact.push_back({{"name", name}, {"reason", reason}});
        } else {
          quantized.push_back({{"name", name}, {"format", format}});
        }
      }
  if (!lines.empty())
    report.text += fmt::format("\nweights ({} of {} quantised):\n{}", quantized.size(), seen.size(), lines);
  report.json["quantized"] = std::move(quantized);
  report.json["exact"] = std::move(exact);
}

/// The steps and the arena are those of the first program, which is the example's.
void add_target(const ModelFile& file, const TargetCode& target, Report& report) {
  file.weights(target, Placement::nowhere);
  size_t code = 0;
  size_t weights = 0;
  std::set<uint32_t> blobs;
  for (const Variant& variant : target.variants) {
    file.program(variant);
    code += file.size_of_blob(variant.program);
    for (const Source& source : variant.sources)
      if (source.kind == Source::Kind::blob && blobs.insert(source.index).second)
        weights += file.size_of_blob(source.index);
  }
  std::vector<int64_t> example;
  for (const SizeRange& range : file.description().interface.sizes) example.push_back(range.example);
  const Program program = file.program(target.variants[0]);
  size_t kernels = 0;
  for (const Program& part : parts_of(program)) kernels += part.code.functions.size() + part.device_functions.size();
  const size_t arena = footprint_of(program, example).arena;
  report.json["targets"].push_back({{"name", target.name},
                                    {"programs", target.variants.size()},
                                    {"kernels", kernels},
                                    {"steps", step_count(program)},
                                    {"code_bytes", code},
                                    {"weight_bytes", weights},
                                    {"arena_bytes", arena}});
  report.text +=
      fmt::format("  {:<12}{:>9}{:>9}{:>7}{:>12}{:>12}{:>12}\n", target.name, target.variants.size(), kernels,
                  step_count(program), describe_bytes(code), describe_bytes(weights), describe_bytes(arena));
}

void add_kernels(const Program& program, Report& report) {
  Json& list = report.json["steps"] = Json::array();
  report.text += "\nsteps:\n";
  for (const Note& note : notes_of(program)) {
    list.push_back({{"operation", note.operation},
                    {"dtype", name_of(note.dtype)},
                    {"sizes", note.sizes},
                    {"origins", note.origins}});
    report.text += fmt::format("  {} {}: {}\n", note.operation,
                               Type{note.dtype, {note.sizes.begin(), note.sizes.end()}}.str(), join(note.origins));
  }
}

}  // namespace

Report inspect(const std::string& path, bool lists_kernels) {
  const ModelFile file(path);
  const Description& description = file.description();
  const std::string& format = description.weight_format;
  Report report{{{"format_version", file.version()},
                 {"bytes", file.size()},
                 {"quantize", format.empty() ? Json() : Json(format)}},
                fmt::format("{}: {}, format version {}{}{}\n", path, describe_bytes(file.size()), file.version(),
                            format.empty() ? "" : ", quantised to ", format)};
  add_calibrated_error(description.calibrated_error, report);
  add_task(file, report);
  add_ports("inputs", description.interface.inputs, description.interface, report);
  add_ranges(description.interface, report);
  add_ports("outputs", description.interface.outputs, description.interface, report);
  file.initial_state(Placement::nowhere);
  add_state(description.states, report);
  report.json["custom_operators"] = description.custom_operators;
  if (!description.custom_operators.empty())
    report.text += fmt::format("\ncustom operators: {}\n", join(description.custom_operators));
  report.text += fmt::format("\n{:<14}{:>9}{:>9}{:>7}{:>12}{:>12}{:>12}\n", "targets:", "programs", "kernels", "steps",
                             "code", "weights", "arena");
  for (const TargetCode& target : description.targets) add_target(file, target, report);
  add_weights(file, report);
  if (lists_kernels) add_kernels(file.program(description.targets.at(0).variants[0]), report);
  return report;
}

}  // namespace fusee::cli
