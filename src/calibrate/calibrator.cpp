#include "calibrate/calibrator.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "calibrate/harm.h"
#include "compile/compile_module.h"
#include "compile/split_module.h"
#include "compile/stages.h"
#include "core/counters.h"
#include "core/error.h"
#include "core/log.h"
#include "graph/specialize.h"
#include "runtime/module_runner.h"

namespace fusee {
namespace {

/// Examples are kept until they have this much work, or are this many.
constexpr double enough_flops = 2e10;
constexpr int most_kept_examples = 16;
/// Of one graph. A loop's body has a call for each iteration.
constexpr size_t most_kept_calls = 256;
/// For all trials together: some tens of seconds on two cores. A trial computes each layer in both forms.
constexpr double most_trial_flops = 8e12;
constexpr int fewest_trials = 16;
constexpr int most_trials = 256;
/// Under `int4`, a range of layers that does less than this share of the harm is not looked into.
constexpr double finest_share_of_harm = 1.0 / 64;

/// Relative to their mean. A channel that the examples leave idle must still serve other inputs, so each has a floor.
std::vector<double> normalized(std::vector<double> numbers) {
  constexpr double floor = 1e-3;
  const double mean = std::accumulate(numbers.begin(), numbers.end(), 0.0) / static_cast<double>(numbers.size());
  for (double& number : numbers) number = mean > 0 && std::isfinite(mean) ? number / mean + floor : 1;
  return numbers;
}

/// Channels that share a scale share its rounding error. With factors s, the error of the products is then in
/// proportion to sum(x² / s²) * sum(w² s²), which is least where s⁴ = x² / w².
std::vector<float> best_factors(const std::vector<double>& squares, const std::vector<double>& shares) {
  const std::vector<double> activations = normalized(squares);
  const std::vector<double> weights = normalized(shares);
  std::vector<float> factors;
  for (size_t i = 0; i < activations.size(); ++i)
    factors.push_back(static_cast<float>(std::sqrt(std::sqrt(activations[i] / weights[i]))));
  return factors;
}

void add_to(std::vector<double>& sums, const std::vector<float>& terms) {
  if (terms.size() == sums.size()) std::ranges::transform(sums, terms, sums.begin(), std::plus());
}

std::set<size_t> quantized_inputs(const Graph& graph, const CompileOptions& options) {
  Graph optimized = specialize(graph, {});
  std::set<size_t> inputs;
  for (const WeightNote& note : optimize(optimized, options, nullptr))
    if (!note.format.empty()) inputs.insert(note.input);
  return inputs;
}

}  // namespace

CompileOptions Calibrator::Subject::calibrated(const Calibration& calibration) const {
  CompileOptions made = options;
  made.passes.freezing.calibrated = by_input(calibration, names);
  return made;
}

size_t Calibrator::add_graph(const Graph& graph, const CompileOptions& options, const InputNames& names) {
  if (has_control_flow(graph)) {
    graphs_.emplace_back(add_parts(graph, options, names));
  } else {
    graphs_.emplace_back(add_subject(graph, options, names));
  }
  return graphs_.size() - 1;
}

Calibrator::Joined Calibrator::add_parts(const Graph& graph, const CompileOptions& options, const InputNames& names) {
  CompileOptions exact = options;
  exact.passes.freezing = {};
  Joined joined{compile_module(graph, exact)};
  for (const Program& part : joined.program.module->parts) joined.parts.emplace_back(part);
  const SplitModule split = split_module(graph);
  for (size_t position = 0; position < split.module.steps.size(); ++position) {
    const auto* step = std::get_if<CallStep>(&split.module.steps[position]);
    if (step == nullptr) continue;
    InputNames own;
    for (size_t i = 0; i < step->inputs.size(); ++i)
      if (step->inputs[i].space == BufferId::Space::input && names.contains(step->inputs[i].index))
        own[i] = names.at(step->inputs[i].index);
    if (!own.empty())
      joined.subjects[position] = add_subject(split.graphs[step->part], options_for(*step, options), own);
  }
  return joined;
}

size_t Calibrator::add_subject(const Graph& graph, const CompileOptions& options, const InputNames& names) {
  Subject& subject = subjects_.emplace_back(with_results_in_f32(graph), options, names);
  const Freezing& freezing = options.passes.freezing;
  const std::vector<Node*> inputs = graph.inputs();
  for (size_t input = 0; input < inputs.size(); ++input)
    if (std::ranges::count(freezing.inputs, input) == 0) subject.arguments.push_back(input);
  subject.float_results = std::ranges::count_if(graph.outputs, [](const Node* x) { return is_float(x->type.dtype); });

  const std::set<size_t> quantized = quantized_inputs(graph, options);
  Graph probe = specialize(subject.graph, {});
  subject.layers = add_statistics(probe, freezing, [&](size_t source) {
    return quantized.contains(source) && names.contains(source) && !names.at(source).empty();
  });
  add_nan_checks(probe, subject.arguments);
  CompileOptions exact = options;
  exact.passes.freezing = {};
  subject.statistics.emplace(std::move(probe), exact);
  assign_bundles(subject);
  return subjects_.size() - 1;
}

void Calibrator::assign_bundles(Subject& subject) {
  for (const ProbedLayer& layer : subject.layers) {
    const std::vector<std::string>& names = subject.names.at(layer.source);
    const auto led = subject.bundles.find(subject.layers[layer.leader].source);
    const auto known = bundle_by_name_.find(names[0]);
    const size_t number = known != bundle_by_name_.end() ? known->second
                          : led != subject.bundles.end() ? led->second
                                                         : bundles_.size();
    if (number == bundles_.size())
      bundles_.push_back(
          {.squares = std::vector<double>(layer.channels), .shares = std::vector<double>(layer.channels)});
    for (const std::string& name : names)
      if (bundle_by_name_.try_emplace(name, number).second) bundles_[number].names.push_back(name);
    subject.bundles[layer.source] = number;
  }
}

void Calibrator::begin_example(std::string name) {
  example_ = std::move(name);
  has_arguments_ = has_elements_ = false;
  keeps_example_ = measures_ && kept_examples_ < most_kept_examples && kept_flops() < enough_flops;
  kept_examples_ += keeps_example_ ? 1 : 0;
}

void Calibrator::observe(size_t graph, GraphCall call) {
  if (const auto* joined = std::get_if<Joined>(&graphs_.at(graph))) return observe_parts(*joined, call);
  observe_subject(subjects_[std::get<size_t>(graphs_[graph])], std::move(call));
}

void Calibrator::observe_parts(const Joined& joined, const GraphCall& call) {
  const Module& module = *joined.program.module;
  std::map<const CallStep*, size_t> subjects;
  for (const auto& [position, subject] : joined.subjects)
    subjects[&std::get<CallStep>(module.steps[position])] = subject;
  const std::vector<void*> no_outputs(joined.program.outputs.size());
  const LoadOptions on_cpu;
  ModuleRunner(joined.program, on_cpu)
      .run({call.sizes, call.inputs, no_outputs, call.team, call.call_out}, [&](const CallStep& step, const Call& own) {
        if (subjects.contains(&step))
          observe_subject(
              subjects_[subjects.at(&step)],
              {{own.sizes.begin(), own.sizes.end()}, {own.inputs.begin(), own.inputs.end()}, call.team, call.call_out});
        // The last would write the caller's inputs, and nothing needs its results.
        if (&step != &std::get<CallStep>(module.steps.back())) joined.parts[step.part].run(own);
      });
}

void Calibrator::observe_subject(Subject& subject, GraphCall call) {
  const std::vector<Node*> inputs = subject.graph.inputs();
  for (const size_t input : subject.arguments) {
    has_arguments_ = true;
    has_elements_ |= product(inputs[input]->sizes()).evaluate(call.sizes) > 0;
  }
  const bool keeps = keeps_example_ && subject.kept.size() < most_kept_calls;
  Results results = subject.statistics->run(call);
  const std::span added = std::span(results).subspan(subject.graph.outputs.size());
  for (size_t i = 0; i < subject.arguments.size(); ++i) {
    const Type& type = inputs[subject.arguments[i]]->type;
    const std::vector<int64_t> sizes = evaluate(type.sizes, call.sizes);
    require<BadInput>(added[2 * subject.layers.size() + i][0] == 0,
                      "fusee: {} holds NaN, in a tensor {}. Leave it out.", example_,
                      Type{type.dtype, {sizes.begin(), sizes.end()}}.str());
  }
  for (size_t i = 0; i < subject.layers.size(); ++i) {
    const ProbedLayer& layer = subject.layers[i];
    require<BadInput>(std::ranges::all_of(added[2 * i], [](float sum) { return std::isfinite(sum); }),
                      "fusee: {} gives the layer of '{}' activations that are NaN or infinite. Leave it out.", example_,
                      subject.names.at(layer.source)[0]);
    Bundle& bundle = bundles_[subject.bundles.at(layer.source)];
    add_to(bundle.squares, added[2 * i]);
    add_to(bundle.shares, added[2 * i + 1]);
    if (keeps) bundle.flops += static_cast<double>(layer.flops.evaluate(call.sizes));
  }
  results.resize(subject.float_results);
  if (keeps && !subject.layers.empty() && !results.empty()) keep(subject, std::move(call), std::move(results));
}

void Calibrator::keep(Subject& subject, GraphCall call, Results exact) {
  KeptCall& kept = subject.kept.emplace_back(KeptCall{.call = std::move(call), .exact = std::move(exact)});
  const std::vector<Node*> inputs = subject.graph.inputs();
  for (const size_t i : subject.arguments) {
    const TensorView view{static_cast<std::byte*>(kept.call.inputs[i]), inputs[i]->type.dtype,
                          evaluate(inputs[i]->sizes(), kept.call.sizes),
                          evaluate(inputs[i]->strides(), kept.call.sizes)};
    const char* first = static_cast<const char*>(kept.call.inputs[i]);
    kept.call.inputs[i] = kept.copied_inputs.emplace_back(first, first + view.bytes()).data();
  }
}

void Calibrator::end_example() const {
  require<BadInput>(has_elements_ || !has_arguments_, "fusee: {} is empty: its tensors have no elements. Leave it out.",
                    example_);
}

double Calibrator::kept_flops() const {
  double flops = 0;
  for (const Bundle& bundle : bundles_) flops += bundle.flops;
  return flops;
}

double Calibrator::remaining_harm(const Calibration& calibration) const {
  double sum = 0;
  double calls = 0;
  for (const Subject& subject : subjects_) {
    if (subject.kept.empty()) continue;
    ProbeProgram program(specialize(subject.graph, {}), subject.calibrated(calibration));
    for (const KeptCall& kept : subject.kept) sum += harm_between(kept.exact, program.run(kept.call));
    calls += static_cast<double>(subject.kept.size());
  }
  return sum / calls;
}

std::vector<double> Calibrator::measure_harms(const Calibration& calibration, double least_harm) const {
  const double affordable = std::min<double>(most_trial_flops / (2 * kept_flops()), most_trials);
  if (affordable < fewest_trials) return {};
  struct Trial {
    ProbeProgram& program;
    GraphCall call;
    /// With all gates shut. What is quantised outside the layers, such as an embedding, is so here too.
    Results reference;
  };
  std::vector<uint8_t> is_open(bundles_.size());
  std::deque<ProbeProgram> programs;
  std::vector<Trial> trials;
  for (const Subject& subject : subjects_) {
    if (subject.kept.empty()) continue;
    CompileOptions options = subject.calibrated(calibration);
    options.passes.freezing.spends_spare_bits = false;
    Graph gated = specialize(subject.graph, {});
    add_gates(gated, options.passes.freezing, subject.bundles, bundles_.size());
    ProbeProgram& program = programs.emplace_back(std::move(gated), options);
    for (const KeptCall& kept : subject.kept) {
      GraphCall call = kept.call;
      for (const size_t input : options.passes.freezing.inputs) call.inputs.push_back(kept.call.inputs[input]);
      call.inputs.push_back(is_open.data());
      trials.push_back({program, call, program.run(call)});
      trials.back().reference.resize(subject.float_results);
    }
  }
  return bisect_harm(bundles_.size(), static_cast<int>(affordable), least_harm, [&](size_t first, size_t end) {
    for (size_t gate = 0; gate < is_open.size(); ++gate) is_open[gate] = first <= gate && gate < end ? 1 : 0;
    double sum = 0;
    for (const Trial& trial : trials) sum += harm_between(trial.reference, trial.program.run(trial.call));
    counter("calibration_trials") += 1;
    return sum / static_cast<double>(trials.size());
  });
}

void Calibrator::note_harms(Calibration& calibration) const {
  const double before = remaining_harm(calibration);
  Calibration measured = calibration;
  const std::vector<double> harms = measure_harms(calibration, finest_share_of_harm * before);
  for (size_t bundle = 0; bundle < harms.size(); ++bundle)
    for (const std::string& name : bundles_[bundle].names) measured.weights[name].harm = harms[bundle];
  const double after = harms.empty() ? before : remaining_harm(measured);
  if (after < before) calibration = std::move(measured);
  calibration.error = std::sqrt(std::min(before, after));
}

void Calibrator::keep_worst_exact(Calibration& calibration) const {
  const double before = remaining_harm(calibration);
  calibration.error = std::sqrt(before);
  if (before <= tolerable_harm) return;
  std::vector<double> work;
  for (const Bundle& bundle : bundles_) work.push_back(bundle.flops);
  const std::vector<size_t> worst = worst_layers(measure_harms(calibration, least_share_of_harm * before), work);
  for (const size_t bundle : worst)
    for (const std::string& name : bundles_[bundle].names) calibration.weights[name].stays_exact = true;
  if (!worst.empty()) calibration.error = std::sqrt(remaining_harm(calibration));
}

Calibration Calibrator::finish() {
  Stopwatch watch;
  Calibration calibration;
  for (const Bundle& bundle : bundles_)
    for (const std::string& name : bundle.names)
      calibration.weights[name].factors = best_factors(bundle.squares, bundle.shares);
  for (Subject& subject : subjects_) subject.statistics.reset();
  if (std::ranges::all_of(subjects_, [](const Subject& subject) { return subject.kept.empty(); })) return calibration;
  subjects_[0].options.passes.freezing.format == "int4" ? note_harms(calibration) : keep_worst_exact(calibration);
  log_line(fmt::format("calibration leaves an error of {:.2f}%, measured in {:.1f} s", 100 * *calibration.error,
                       watch.lap()));
  return calibration;
}

}  // namespace fusee
