#pragma once

#include <map>

#include "graph/collective.h"

namespace fusee {

/// How quickly a group's ranks send and compute.
struct Link {
  struct Price {
    double seconds = 0;
    /// Of what a rank sends or of what it receives, whichever is more.
    double seconds_per_byte = 0;
  };

  /// By the kind of collective.
  std::map<std::string, Price> prices;
  /// The share of a collective's time in which a rank can compute. The rest is work for the same processor.
  double hidden = 0;
  double flops_per_second = 1;
  double memory_bytes_per_second = 1;
};

/// A graph's collectives and its heavy work, in the order in which they will run.
class CostModel {
 public:
  struct Transfer {
    Collective collective;
    Type sent;
    Type received;
  };

  /// The graph must have no dead code.
  explicit CostModel(const Graph& graph);

  /// By their numbers in the program.
  const std::vector<Transfer>& transfers() const { return transfers_; }

  /// For each transfer, the words that all ranks of its group must have in common.
  std::vector<std::string> describe(std::span<const int64_t> sizes) const;
  /// What one rank sends in all, if each collective takes the least that it can.
  double bytes_sent(std::span<const int64_t> sizes) const;
  double predict_seconds(std::span<const int64_t> sizes, const Link& link) const;

 private:
  struct Event {
    enum class Kind : uint8_t { work, start, wait };

    Kind kind = Kind::work;
    size_t transfer = 0;
    Sym flops;
    Sym bytes;
  };

  std::vector<Transfer> transfers_;
  std::vector<Event> events_;
};

}  // namespace fusee
