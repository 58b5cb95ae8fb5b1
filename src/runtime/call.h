#pragma once

#include <functional>

#include "runtime/cpu/scheduler.h"
#include "runtime/program.h"

namespace fusee {

/// Memory with a tensor's description, valid for the duration of a call-out or a transfer. Only CUDA's is not the
/// host's.
struct TensorView {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  /// From the first element to the end of the last.
  size_t bytes() const;
};

struct CallOut {
  int id = 0;
  std::vector<TensorView> operands;
  std::vector<TensorView> results;
  std::vector<int64_t> integers;
  Phase phase = Phase::whole;
};

/// Which capture a call uses, if its program was loaded to make any. Calls that give the same number from 0 up share
/// one, whatever their sizes.
enum CaptureChoice : int8_t { capture_by_sizes = -1, no_capture = -2 };

/// What one call works on. The caller allocates the outputs, as `Program::outputs` describes them.
/// Addresses are the device's on CUDA, and otherwise the host's. A written input overlaps no other.
struct Call {
  std::span<const int64_t> sizes;
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  Team team;
  std::function<void(const CallOut&)> call_out;
  /// The CUDA stream.
  void* stream = nullptr;
  /// If not empty, this gets the seconds that each step took on its device. A GPU then uses no capture.
  std::span<double> step_seconds;
  int64_t capture = capture_by_sizes;
  /// If not null, a CPU runs the kernels on one thread and times their tasks.
  TaskProfile* task_profile = nullptr;
  /// For a module, in place of `outputs`. It gets all sizes, once those that depend on data are known.
  std::function<std::span<void* const>(std::span<const int64_t> sizes)> allocate_outputs;
  /// A program of CPU kernels can run several times for one waking of its team. `inputs` and `outputs` then hold the
  /// addresses for each run in turn.
  int64_t runs = 1;
};

std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> sizes);

bool all_hold(const std::vector<Guard>& guards, std::span<const int64_t> sizes);

/// How many bytes each input spans, and then each output.
std::vector<size_t> argument_bytes(const Program& program, std::span<const int64_t> sizes);

CallOut describe(const CallOutStep& step, std::span<const int64_t> sizes, FunctionRef<void*(BufferId)> address);

/// `remark` ends the message.
[[noreturn]] void raise(const Fault& fault, std::string_view remark = "");

}  // namespace fusee
