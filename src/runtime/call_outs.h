#pragma once

#include "runtime/call.h"

namespace fusee {

/// Hands one call's call-outs to the host. If an error ends the call, this waits for the transfers that are still on
/// their way, so it must go before the memory that they write.
class CallOuts {
 public:
  explicit CallOuts(const Call& call) : call_(call) {}
  CallOuts(const CallOuts&) = delete;
  ~CallOuts();

  void run(CallOut step);

 private:
  const Call& call_;
  std::vector<CallOut> in_flight_;
};

}  // namespace fusee
