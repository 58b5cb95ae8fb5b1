#pragma once

#include <atomic>
#include <map>
#include <string>

namespace fusee {

/// The process's running total of this name. The reference stays valid, so hot paths look it up once.
std::atomic<double>& counter(const std::string& name);

std::map<std::string, double> read_counters();

}  // namespace fusee
