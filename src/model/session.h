#pragma once

#include <atomic>

#include "model/model.h"
#include "runtime/block_pool.h"

namespace fusee {

inline constexpr int most_threads = 1024;

/// The number that a user asks for, where 0 is the default.
int checked_threads(int threads);

/// A run of calls of one model, with its state and the memory for its outputs. One thread at a time may use it.
class Session {
 public:
  explicit Session(std::shared_ptr<const Model> model);

  const Model& model() const { return *model_; }
  State& state() { return state_; }
  int threads() const { return threads_; }
  /// 0 is the default.
  void set_threads(int threads);
  void set_input(std::string_view name, TensorView tensor);
  /// `step_seconds` is as in `Call`.
  void run(std::span<double> step_seconds = {});
  /// Makes the run that is under way, if any, throw Cancelled. Any thread or signal handler may call it.
  void cancel() { *is_cancelled_ = true; }
  /// The one that the inputs that are set would run.
  const Program& program() const { return model_->program_for(model_->plan(inputs_)); }
  /// Those of the last run, if it succeeded. They last until the next one ends.
  const std::optional<std::vector<TensorView>>& outputs() const { return outputs_; }

 private:
  std::shared_ptr<const Model> model_;
  State state_;
  int threads_;
  std::unique_ptr<std::atomic<bool>> is_cancelled_ = std::make_unique<std::atomic<bool>>();
  std::vector<std::optional<TensorView>> inputs_;
  std::optional<std::vector<TensorView>> outputs_;
  /// A run whose input lies in one of these writes its outputs to the other.
  BlockPool::Lease memory_[2];
  Pages small_memory_[2];
  BlockPool large_memory_;
};

}  // namespace fusee
