// Calibration for `quantize`. A front end hands over the graphs that a model's example calls run, with their arguments.
// Each is run exactly, for the statistics from which the channels' factors follow. The first few calls are kept, and
// run again with some layers quantised, to measure their harm.
#pragma once

#include <deque>

#include "calibrate/calibration.h"
#include "calibrate/probe_program.h"
#include "calibrate/probes.h"

namespace fusee {

class Calibrator {
 public:
  /// Unless it `measures`, it finds only the factors, and keeps no call.
  explicit Calibrator(bool measures) : measures_(measures) {}
  Calibrator(const Calibrator&) = delete;

  /// `options` are those that the graph will be compiled with, for this host. Returns the graph's number.
  size_t add_graph(const Graph& graph, const CompileOptions& options, const InputNames& names);

  /// `name` is what errors call the example.
  void begin_example(std::string name);
  /// Throws BadInput for NaN. The frozen inputs must stay in memory until `finish`; the others are copied.
  void observe(size_t graph, GraphCall call);
  /// Throws BadInput if the example was empty.
  void end_example() const;

  Calibration finish();

 private:
  /// Layers that read the same activations. They share their factors and their form, so that they still merge.
  struct Bundle {
    std::vector<std::string> names;
    /// The sums of what `add_statistics` gives.
    std::vector<double> squares;
    std::vector<double> shares;
    /// In the kept calls.
    double flops = 0;
  };

  struct KeptCall {
    GraphCall call;
    std::vector<std::vector<char>> copied_inputs;
    Results exact;
  };

  struct Subject {
    /// As `with_results_in_f32` gives it.
    Graph graph;
    CompileOptions options;
    InputNames names;
    /// The inputs that are not frozen.
    std::vector<size_t> arguments;
    /// Only these are compared. They come first.
    size_t float_results = 0;
    std::vector<ProbedLayer> layers;
    /// By a layer's source.
    std::map<size_t, size_t> bundles;
    std::optional<ProbeProgram> statistics;
    std::vector<KeptCall> kept;

    CompileOptions calibrated(const Calibration& calibration) const;
  };

  /// A graph with control flow. Its parts are the subjects, and it runs exactly to give them their arguments.
  struct Joined {
    Program program;
    std::deque<Executable> parts;
    /// By the position of a step that calls a part.
    std::map<size_t, size_t> subjects;
  };

  size_t add_subject(const Graph& graph, const CompileOptions& options, const InputNames& names);
  Joined add_parts(const Graph& graph, const CompileOptions& options, const InputNames& names);
  void observe_subject(Subject& subject, GraphCall call);
  void observe_parts(const Joined& joined, const GraphCall& call);
  void assign_bundles(Subject& subject);
  void keep(Subject& subject, GraphCall call, Results exact);
  double kept_flops() const;
  double remaining_harm(const Calibration& calibration) const;
  /// For each bundle. Empty if that would take too long.
  std::vector<double> measure_harms(const Calibration& calibration, double least_harm) const;
  void note_harms(Calibration& calibration) const;
  void keep_worst_exact(Calibration& calibration) const;

  const bool measures_;
  std::deque<Subject> subjects_;
  /// By their numbers. One without control flow is a subject itself.
  std::deque<std::variant<size_t, Joined>> graphs_;
  std::vector<Bundle> bundles_;
  std::map<std::string, size_t> bundle_by_name_;
  std::string example_;
  int kept_examples_ = 0;
  bool keeps_example_ = false;
  /// Of the current example: whether its graphs have had any arguments, and any with elements.
  bool has_arguments_ = false;
  bool has_elements_ = false;
};

}  // namespace fusee
