// How the ranks of a group settle on one strategy, from what each of them has sent to all others.
#pragma once

#include <string>
#include <vector>

namespace fusee {

/// A rank's strategies, the simplest first: the name of each, and a line for each of its collectives.
using Offers = std::vector<std::pair<std::string, std::vector<std::string>>>;

/// The names of the strategies that all ranks offer alike. If there is none, it throws and says where they differ.
std::vector<std::string> common_strategies(const std::vector<Offers>& ranks);

/// The one that the slowest rank expects to be quickest. Each rank has predicted seconds for each name.
std::string quickest_strategy(const std::vector<std::string>& names, const std::vector<std::vector<double>>& ranks);

}  // namespace fusee
