#include "compile/cost_model.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "graph/resemblance.h"

namespace fusee {
namespace {

Sym bytes_of(const Type& type) { return product(type.sizes) * byte_size(type.dtype); }

double bytes_of(const Type& type, std::span<const int64_t> sizes) {
  return static_cast<double>(bytes_of(type).evaluate(sizes));
}

Sym flops_of(const Node& node) {
  if (node.op == Prim::matmul) return 2 * product(node.sizes()) * node.operands[0]->sizes().back();
  if (node.op != Prim::attention) return 0;
  return (node.is_causal() ? 2 : 4) * product(node.sizes()) * node.operands[1]->sizes()[node.rank() - 2];
}

/// Operands count as they are stored: before they were widened, and without repeats.
Sym traffic_of(const Node& node) {
  Sym bytes = bytes_of(node.type);
  for (const Node* operand : node.operands)
    bytes = bytes + min(product(operand->sizes()), product(underlying(operand)->sizes())) *
                        byte_size(underlying(operand)->type.dtype);
  return bytes;
}

}  // namespace

CostModel::CostModel(const Graph& graph) {
  std::unordered_map<const Node*, size_t> numbers;
  for (const auto& node : graph.nodes) {
    if (node->op == Prim::collective) {
      events_.push_back({Event::Kind::start, numbers[node.get()] = transfers_.size()});
      transfers_.push_back({collective_of(*node), node->operands[0]->type, node->type});
    } else if (node->op == Prim::wait) {
      events_.push_back({Event::Kind::wait, numbers.at(node->operands[0])});
    } else if (node->is(Family::anchor) || node->op == Prim::concat) {
      events_.push_back({.flops = flops_of(*node), .bytes = traffic_of(*node)});
    }
  }
}

std::vector<std::string> CostModel::describe(std::span<const int64_t> sizes) const {
  std::vector<std::string> lines;
  for (const auto& [collective, sent, received] : transfers_) {
    // Each rank may have any number of rows for the others.
    const bool by_rows = collective.kind == "all_to_all";
    const int64_t count = product(std::span(sent.sizes).subspan(by_rows ? 1 : 0)).evaluate(sizes);
    lines.push_back(fmt::format("{}({}) of {}{} {}", collective.kind, collective.how, by_rows ? "rows of " : "", count,
                                name_of(sent.dtype)));
  }
  return lines;
}

double CostModel::bytes_sent(std::span<const int64_t> sizes) const {
  double total = 0;
  for (const auto& [collective, sent, received] : transfers_) {
    const double others = 1 - 1.0 / collective.group.ranks;
    const double share = collective.kind == "shift" ? 1 : collective.kind == "all_reduce" ? 2 * others : others;
    total += share * std::max(bytes_of(sent, sizes), bytes_of(received, sizes));
  }
  return total;
}

double CostModel::predict_seconds(std::span<const int64_t> sizes, const Link& link) const {
  double now = 0;
  double link_is_free = 0;
  std::vector<double> arrivals(transfers_.size());
  for (const Event& event : events_) {
    if (event.kind == Event::Kind::work) {
      now += std::max(static_cast<double>(event.flops.evaluate(sizes)) / link.flops_per_second,
                      static_cast<double>(event.bytes.evaluate(sizes)) / link.memory_bytes_per_second);
    } else if (event.kind == Event::Kind::wait) {
      now = std::max(now, arrivals[event.transfer]);
    } else {
      const auto& [collective, sent, received] = transfers_[event.transfer];
      const auto price = link.prices.find(collective.kind == "agree" ? "all_gather" : collective.kind);
      require(price != link.prices.end(), "the link has no price for {}", collective.kind);
      const double seconds = price->second.seconds + price->second.seconds_per_byte *
                                                         std::max(bytes_of(sent, sizes), bytes_of(received, sizes));
      now += (1 - link.hidden) * seconds;
      arrivals[event.transfer] = link_is_free = std::max(now, link_is_free) + link.hidden * seconds;
    }
  }
  return now;
}

}  // namespace fusee
