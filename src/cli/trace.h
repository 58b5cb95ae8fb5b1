#pragma once

#include <nlohmann/json.hpp>

#include "model/session.h"

namespace fusee::cli {

/// The time of each step of some calls, in the JSON format of Chrome's traces, which Perfetto opens.
class Trace {
 public:
  /// Adds a track with one call of the session, in which each step has its median time.
  void add(const std::string& name, Session& session);
  void write(const std::string& path) const;

 private:
  nlohmann::json events_ = nlohmann::json::array();
  int tracks_ = 0;
};

}  // namespace fusee::cli
