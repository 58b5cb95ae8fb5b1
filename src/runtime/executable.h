#pragma once

#include <array>
#include <atomic>
#include <functional>

#include "runtime/pages.h"
#include "runtime/program.h"
#include "runtime/scheduler.h"

namespace fusee {

/// Memory with a tensor's description, valid for the duration of a call-out.
struct TensorView {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

struct CallOut {
  int id = 0;
  std::vector<TensorView> operands;
  std::vector<TensorView> results;
  std::vector<int64_t> integers;
};

/// What one call works on. The caller allocates the outputs, as `Program::outputs` describes them.
struct Call {
  std::span<const int64_t> sizes;
  std::span<void* const> inputs;
  std::span<void* const> outputs;
  Team team;
  std::function<void(const CallOut&)> call_out;
};

std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> sizes);

/// A loaded Program. Any number of threads may run it at once.
class Executable {
 public:
  explicit Executable(Program program);
  ~Executable();

  const Program& program() const { return program_; }
  /// Whether these sizes meet what was assumed while tracing.
  bool accepts(std::span<const int64_t> sizes) const;
  void run(const Call& call) const;

 private:
  struct Workspace;

  std::unique_ptr<Workspace> take_workspace(const Call& call) const;
  void give_back(std::unique_ptr<Workspace> workspace) const;

  Program program_;
  Pages code_;
  /// Workspaces of finished calls. No lock guards them, so a fork cannot leave one held.
  mutable std::array<std::atomic<Workspace*>, 64> idle_{};
};

}  // namespace fusee
