// All that a `.fusee` file says about itself.
#pragma once

#include <optional>

#include "core/shape.h"
#include "generate/named_settings.h"

namespace fusee {

/// A size that may vary from call to call. Its position among them is its id in expressions.
struct SizeRange {
  static constexpr int64_t unbounded = INT32_MAX;

  int64_t lowest = 1;
  int64_t highest = unbounded;
  int64_t example = 1;
};

/// An input or an output. Its elements are row-major.
struct Port {
  static constexpr int64_t from_data = -1;

  std::string name;
  /// An output's size may be `from_data`.
  Type type;
  bool is_written = false;
  /// For an integer that `forward` takes. It is an i64 of rank 0.
  std::optional<Sym> value;
};

/// What exporting assumed about the sizes: that `value >= 0`.
struct Condition {
  Sym value;
  std::string text;
};

/// What callers see of a model.
struct Interface {
  std::vector<SizeRange> sizes;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Condition> conditions;
  /// How they nest in Python, as JSON. The runtime does not read it.
  std::string structure;
};

/// A run of the file's bytes.
struct Blob {
  uint64_t offset = 0;
  uint64_t size = 0;
  uint64_t checksum = 0;
};

/// A buffer that the model writes, and that lasts from call to call.
struct StateTensor {
  std::string name;
  Type type;
  /// Its first contents, unless they are zeros.
  std::optional<uint32_t> blob;
};

/// Where one of a program's inputs comes from.
struct Source {
  enum class Kind : uint8_t { unused, input, blob, state };

  Kind kind = Kind::unused;
  uint32_t index = 0;
};

/// A program for the sizes that its guards accept. Its first outputs are the interface's. In version 1 more may follow,
/// which were computed only for their faults.
struct Variant {
  /// The blob that encodes it.
  uint32_t program = 0;
  std::vector<Source> sources;
};

struct TargetCode {
  /// An instruction set, a CUDA architecture as in "sm_90", or "opencl".
  std::string name;
  std::vector<Variant> variants;
  /// For OpenCL, where it is optional.
  bool needs_f64 = false;
};

/// A kernel gets entries of nulls after its arguments, up to this many, in place of defaults that an archive left out.
inline constexpr size_t most_custom_arguments = 64;

/// What makes a file's model the step of an engine. Its inputs are the numbers, tokens and tables of a `BoundStep`, and
/// then the tensors of each pool. Its output is the logits.
struct Generation {
  static constexpr size_t first_pool_input = 3;

  generate::ModelTraits traits;
  /// For each pool.
  std::vector<uint32_t> tensor_counts;
  /// What requests get unless they say otherwise.
  std::vector<generate::NamedSetting> settings;
};

/// A file within the file, such as a tokeniser. The runtime only hands it out.
struct Attachment {
  std::string name;
  uint32_t blob = 0;
};

struct Description {
  Interface interface;
  std::vector<StateTensor> states;
  /// What the call-outs with the ids 0, 1, ... run.
  std::vector<std::string> custom_operators;
  std::vector<TargetCode> targets;
  std::vector<Blob> blobs;
  /// What `quantize` was, if anything.
  std::string weight_format;
  /// What quantising changes in the worst result of the calibration's calls, relative to its norm.
  std::optional<double> calibrated_error;
  std::optional<Generation> generation;
  std::vector<Attachment> attachments;
};

/// A size with the inputs' dimensions in place of its symbols, as in "2*x.shape[0] + 1".
std::string describe_size(const Sym& size, const Interface& interface);

/// The symbol of a size that is `a * symbol + b`, with `a` above 0, and otherwise null. Such a size tells its symbol.
const Atom* lone_symbol(const Sym& size);

}  // namespace fusee
