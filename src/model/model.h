#pragma once

#include "format/model_file.h"
#include "model/choose_target.h"
#include "model/custom_kernels.h"
#include "model/memory.h"
#include "runtime/executable.h"

namespace fusee {

struct ModelOptions {
  /// As `choose_target` takes it.
  std::string target;
  CustomKernels kernels;
  /// Maps the weights from the file, in place of copying them.
  bool share = false;
};

/// The contents of a model's state tensors. One call at a time may use it.
using State = std::vector<Memory>;

/// A call whose inputs have been checked.
struct PlannedCall {
  /// The first that takes these sizes.
  size_t variant = 0;
  std::vector<int64_t> sizes;
  std::vector<TensorView> inputs;
  /// Copies of those that came in another dtype.
  std::vector<std::shared_ptr<void>> converted;
};

/// Gives a call's row-major outputs their `data`, once their sizes are known.
using AllocateOutputs = FunctionRef<void(std::vector<TensorView>& outputs)>;

/// A loaded `.fusee` file. Any number of threads may use it at once.
class Model {
 public:
  Model(const std::filesystem::path& path, const ModelOptions& options);
  Model(const Model&) = delete;

  const Description& description() const { return description_; }
  const Interface& interface() const { return description().interface; }
  const Attachments& attachments() const { return attachments_; }
  const std::string& target() const { return target_.code->name; }
  /// Null for the CPU.
  const Device* device() const { return target_.device; }

  /// As it was when the model was exported.
  State new_state() const;
  /// Takes a tensor in the host's memory for each of the interface's inputs.
  PlannedCall plan(std::span<const std::optional<TensorView>> inputs) const;
  /// `step_seconds` is as in `Call`.
  void run(const PlannedCall& call, State& state, Team team, AllocateOutputs allocate,
           std::span<double> step_seconds = {}) const;
  const Program& program_for(const PlannedCall& call) const { return variants_[call.variant].executable->program(); }

 private:
  struct Loaded {
    const Variant& variant;
    std::unique_ptr<Executable> executable;
    /// For each of the program's inputs. Only those of blobs are filled in.
    std::vector<void*> addresses;
  };

  Loaded load(const Variant& variant, Program program) const;
  void run_variant(const Loaded& loaded, const PlannedCall& call, State& state, Team team, AllocateOutputs allocate,
                   std::span<double> step_seconds) const;
  void* address_of_blob(uint32_t number);

  Description description_;
  Attachments attachments_;
  ChosenTarget target_;
  std::vector<FuseeKernel*> kernels_;
  std::function<DeviceMemory(size_t)> allocate_;
  Blobs initial_state_;
  /// In the host's memory. On CUDA, only the uploaded copies are kept.
  Blobs weights_;
  std::map<uint32_t, Memory> uploaded_;
  std::vector<Loaded> variants_;
};

}  // namespace fusee
