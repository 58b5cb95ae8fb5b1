#include <algorithm>
#include <charconv>
#include <deque>
#include <ranges>

#include "cli/commands.h"
#include "cli/input_files.h"
#include "cli/trace.h"
#include "core/error.h"
#include "core/join.h"
#include "core/log.h"
#include "measure/report.h"
#include "measure/tensor_contents.h"
#include "runtime/strided.h"

namespace fusee::cli {
namespace {

namespace fs = std::filesystem;

/// More than a machine has, and so most likely a slip.
constexpr size_t largest_made_up_input = size_t{16} << 30;

std::vector<int64_t> sizes_in(const std::string& text, const Interface& interface) {
  std::vector<int64_t> sizes;
  std::vector<std::string> names;
  for (const SizeRange& range : interface.sizes) {
    names.push_back(describe_size(Sym::size(static_cast<int>(sizes.size()), 0, 0), interface));
    sizes.push_back(range.example);
  }
  if (text.empty()) return sizes;
  require<BadInput>(!names.empty(), "fusee: the model's sizes are fixed, so it has no use for --size.");
  sizes.clear();
  bool is_sound = true;
  for (const auto part : std::views::split(text, 'x')) {
    const std::string_view word(part.begin(), part.end());
    const auto [end, error] = std::from_chars(word.begin(), word.end(), sizes.emplace_back());
    is_sound &= error == std::errc() && end == word.end();
  }
  require<BadInput>(is_sound && sizes.size() == names.size(),
                    "fusee: the size '{}' must have a number for each of {}, with an x between two.", text,
                    join(names));
  for (size_t i = 0; i < sizes.size(); ++i)
    require<BadInput>(sizes[i] >= interface.sizes[i].lowest && sizes[i] <= interface.sizes[i].highest,
                      "fusee: in the size '{}', {} must be from {} to {}.", text, names[i], interface.sizes[i].lowest,
                      interface.sizes[i].highest);
  return sizes;
}

/// Integers are 1, which suits tokens, masks and positions alike.
NamedTensor made_up(const Port& port, std::span<const int64_t> sizes) {
  const DType dtype = port.type.dtype;
  NamedTensor tensor{port.name, dtype, evaluate(port.type.sizes, sizes)};
  const std::optional<size_t> bytes = checked_bytes(dtype, tensor.sizes);
  require<BadInput>(bytes && *bytes <= largest_made_up_input, "fusee: at these sizes, input '{}' would be above {}.",
                    port.name, describe_bytes(largest_made_up_input));
  if (is_float(part_type(dtype))) {
    const std::vector<std::byte> elements = tune::made_up_elements(part_type(dtype), *bytes, 0, false);
    tensor.bytes.assign(reinterpret_cast<const char*>(elements.data()), *bytes);
    return tensor;
  }
  const int64_t value = port.value ? port.value->evaluate(sizes) : 1;
  while (tensor.bytes.size() < *bytes) tensor.bytes.append(reinterpret_cast<const char*>(&value), byte_size(dtype));
  return tensor;
}

struct Entry {
  void set_inputs(const BenchArguments& arguments, const std::string& size) {
    const Interface& interface = session.model().interface();
    const std::vector<int64_t> sizes = sizes_in(size, interface);
    inputs = read_inputs(arguments.inputs, interface.inputs);
    for (const Port& port : interface.inputs)
      if (std::ranges::count(inputs, port.name, &NamedTensor::name) == 0) inputs.push_back(made_up(port, sizes));
    for (NamedTensor& input : inputs) session.set_input(input.name, input.view());
  }

  double time(int64_t calls) {
    Stopwatch watch;
    for (int64_t call = 0; call < calls; ++call) session.run();
    return watch.lap();
  }

  std::string name;
  Session session;
  NamedTensors inputs;
};

std::deque<Entry> load_entries(const BenchArguments& arguments) {
  std::deque<Entry> entries;
  for (const std::string& path : arguments.models)
    for (const std::string& target : arguments.targets.empty() ? std::vector<std::string>(1) : arguments.targets) {
      ModelOptions options{.target = target, .share = arguments.share};
      for (const std::string& plugin : arguments.plugins) options.kernels.add_plugin(plugin);
      const auto model = std::make_shared<const Model>(path, options);
      entries.push_back({fmt::format("{} on {}", path, model->target()), Session(model)});
      entries.back().session.set_threads(arguments.threads);
    }
  return entries;
}

void check_trace(const BenchArguments& arguments) {
  std::vector<std::string> kept = arguments.models;
  for (const std::string& word : arguments.inputs) kept.push_back(name_and_file(word).second);
  for (std::error_code ignored; const std::string& file : kept)
    require<BadInput>(!fs::equivalent(file, arguments.trace, ignored),
                      "fusee: the trace would replace {}. Give it another name.", file);
}

}  // namespace

Report bench(const BenchArguments& arguments) {
  check_trace(arguments);
  std::deque<Entry> entries = load_entries(arguments);
  const std::vector<std::string> sizes = arguments.sizes.empty() ? std::vector<std::string>(1) : arguments.sizes;
  std::string device;
  for (const Entry& entry : entries) {
    for (const std::string& size : sizes) sizes_in(size, entry.session.model().interface());
    if (const Device* used = entry.session.model().device()) device = used->properties.name;
  }
  std::vector<measure::Heat> heats;
  Trace trace;
  for (const std::string& size : sizes) {
    std::vector<measure::Contestant> contestants;
    for (Entry& entry : entries) {
      entry.set_inputs(arguments, size);
      contestants.push_back({entry.name, [&](int64_t calls) { return entry.time(calls); }});
    }
    heats.push_back(
        {size, measure::race(contestants, {.seconds = arguments.seconds, .warm_up_seconds = arguments.seconds / 10})});
    for (Entry& entry : entries)
      if (!arguments.trace.empty()) trace.add(size.empty() ? entry.name : entry.name + " at " + size, entry.session);
  }
  Report report{nlohmann::ordered_json::parse(measure::as_json(heats, device)), measure::as_table(heats)};
  if (arguments.trace.empty()) return report;
  trace.write(arguments.trace);
  report.text += fmt::format("Wrote {}, which Perfetto opens.\n", arguments.trace);
  return report;
}

}  // namespace fusee::cli
