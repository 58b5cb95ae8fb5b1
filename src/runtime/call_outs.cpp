#include "runtime/call_outs.h"

namespace fusee {

CallOuts::~CallOuts() {
  for (CallOut& step : in_flight_) {
    step.phase = Phase::wait;
    try {
      call_.call_out(step);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the caller is told of the first error.
    }
  }
}

void CallOuts::run(CallOut step) {
  if (step.phase == Phase::wait) std::erase_if(in_flight_, [&](const CallOut& other) { return other.id == step.id; });
  call_.call_out(step);
  if (step.phase == Phase::start) in_flight_.push_back(std::move(step));
}

}  // namespace fusee
