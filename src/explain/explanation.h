// What became of a model: its kernels, each with its source lines, its time and how near that is to the CPU's ceilings.
#pragma once

#include <optional>

#include "core/function_ref.h"
#include "runtime/cpu/scheduler.h"
#include "runtime/footprint.h"

namespace fusee::explain {

/// An operator, and the user's line that called it.
struct Origin {
  std::string operator_name;
  /// Empty if the call came from inside PyTorch.
  std::string file;
  int line = 0;
  std::string source;

  /// As in "model.py:12".
  std::string place() const;
  auto operator<=>(const Origin&) const = default;
};

struct Kernel {
  std::string name;
  /// "kernel"; "fallback"; or "call-out", for what runs in PyTorch by design.
  std::string kind;
  std::vector<Origin> origins;
  double flops = 0;
  double bytes = 0;
  /// These three are known only on the CPU. The least is the time at the ceiling of "arithmetic" or of "memory".
  std::optional<double> seconds;
  std::optional<double> least_seconds;
  std::string bound_by;

  std::optional<double> share_of_ceiling() const;
  /// Each of its source lines, with the operators that it took from there.
  std::vector<std::pair<Origin, std::vector<std::string>>> lines() const;
  /// Whether both do the same for the same lines.
  bool is_like(const Kernel& other) const { return name == other.name && origins == other.origins; }
};

/// What a program did about the padding of its batch.
struct Padding {
  /// In the call that was measured: the positions of the padded batch, and those that were not computed.
  double tokens = 0;
  double skipped = 0;
  /// As in `Program`.
  std::string obstacle;
};

struct CompiledGraph {
  std::string device;
  /// How often the model called it, and how long one call takes.
  int calls = 0;
  double seconds = 0;
  /// In the order in which they run.
  std::vector<Kernel> kernels;
  Footprint memory;
  Padding padding;

  /// Kernels that are alike, counted and added up, the slowest first.
  std::vector<std::pair<int, Kernel>> totals() const;
};

struct Weight {
  std::string name;
  /// What `quantize` rounded it to. If there is none, it stayed exact, for that reason.
  std::optional<std::string> format;
  std::string reason;

  bool operator==(const Weight&) const = default;
};

struct Explanation {
  std::string name;
  std::vector<CompiledGraph> graphs;
  /// What ran in PyTorch for lack of a kernel, and where Dynamo ended a graph early; each with its reason.
  std::vector<std::string> fallbacks;
  std::vector<std::string> breaks;
  /// The CPU's ceilings, if a graph ran there: in f32, and for reading as much memory as the model works on.
  int threads = 1;
  std::optional<double> flops_per_second;
  std::optional<double> bytes_per_second;
  /// Under `quantize`, the weights of the products that it looked at.
  std::vector<Weight> weights;
  /// With calibration: what quantising changes in the worst result of its calls, relative to its norm.
  std::optional<double> calibrated_error;
};

/// The times of one program.
struct Measurement {
  std::vector<Note> notes;
  Footprint memory;
  /// In the order of the steps: the seconds of each, and whether it is a fallback. They did not run in the repeats.
  std::vector<std::pair<double, bool>> call_outs;
  /// For each repeat: its seconds, and those of each step.
  std::vector<std::pair<double, std::vector<double>>> repeats;
  /// Empty for the CPU.
  std::string device;
  int calls = 0;
  Padding padding;
};

/// Gives the text of a line in a file.
using SourceReader = FunctionRef<std::string(const std::string& file, int line)>;

/// Adds a graph for each measurement, and measures the ceilings that those need.
void add_graphs(Explanation& explanation, std::span<const Measurement> measurements, Team team, SourceReader source);

std::string as_text(const Explanation& explanation);
/// One page, without scripts or other files.
std::string as_html(const Explanation& explanation);

}  // namespace fusee::explain
