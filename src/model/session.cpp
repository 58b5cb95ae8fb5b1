#include "model/session.h"

#include <algorithm>

#include "core/cancellation.h"
#include "core/error.h"
#include "model/arguments.h"
#include "runtime/cpu/processor.h"
#include "runtime/places.h"

namespace fusee {

Session::Session(std::shared_ptr<const Model> model)
    : model_(std::move(model)),
      state_(model_->new_state()),
      threads_(usable_cores()),
      inputs_(model_->interface().inputs.size()) {}

int checked_threads(int threads) {
  require<BadInput>(threads >= 0 && threads <= most_threads,
                    "fusee: a model cannot run on {} threads. Give 1 to {}, or 0 for the default.", threads,
                    most_threads);
  return threads > 0 ? threads : usable_cores();
}

void Session::set_threads(int threads) { threads_ = checked_threads(threads); }

void Session::set_input(std::string_view name, TensorView tensor) {
  inputs_[position_of(model_->interface().inputs, name, "input")] = std::move(tensor);
}

void Session::run(std::span<double> step_seconds) {
  *is_cancelled_ = false;
  outputs_.reset();
  const PlannedCall call = model_->plan(inputs_);
  const auto is_read = [&](const BlockPool::Lease& memory) {
    return std::ranges::any_of(call.inputs, [&](const TensorView& input) {
      return reinterpret_cast<uintptr_t>(input.data) - reinterpret_cast<uintptr_t>(memory.data()) < memory.size();
    });
  };
  require<BadInput>(!is_read(memory_[0]) || !is_read(memory_[1]),
                    "fusee: an input is an output of the run before the last, which has ended. Pass a copy.");
  const int side = is_read(memory_[0]) ? 1 : 0;
  std::vector<TensorView> outputs;
  const auto allocate = [&](std::vector<TensorView>& views) {
    std::vector<size_t> offsets{0};
    constexpr size_t cache_line = 64;
    for (const TensorView& view : views)
      offsets.push_back(offsets.back() + padded(static_cast<int64_t>(view.bytes()), cache_line));
    memory_[side] = {};
    memory_[side] = large_memory_.lease(offsets.back(), small_memory_[side]);
    for (size_t i = 0; i < views.size(); ++i) views[i].data = memory_[side].data() + offsets[i];
    outputs = views;
  };
  const CancellationScope cancellation(*is_cancelled_);
  model_->run(call, state_, {.threads = threads_}, allocate, step_seconds);
  outputs_ = std::move(outputs);
  if (!is_read(memory_[1 - side])) memory_[1 - side] = {};
}

}  // namespace fusee
