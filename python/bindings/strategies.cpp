// The ways to share a graph among ranks, and what the cost model says of each.
#include "compile/strategies.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compile/agreement.h"
#include "compile/link_measurement.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using Sizes = std::vector<int64_t>;

struct SharedStrategy {
  std::map<std::string, int> rewrites;
  FinishedGraph graph;
  CostModel costs;
};

using Group = std::tuple<std::string, int, int>;

Group as_tuple(const ProcessGroup& group) { return {group.name, group.rank, group.ranks}; }

nb::list transfers_of(const SharedStrategy& strategy) {
  nb::list transfers;
  for (const CostModel::Transfer& transfer : strategy.costs.transfers())
    transfers.append(
        nb::make_tuple(transfer.collective.kind, transfer.collective.how, as_tuple(transfer.collective.group)));
  return transfers;
}

std::vector<std::string> lines_for(const SharedStrategy& strategy, const Sizes& sizes, const Group& group) {
  std::vector<std::string> lines;
  for (size_t i = 0; std::string & line : strategy.costs.describe(sizes))
    if (as_tuple(strategy.costs.transfers().at(i++).collective.group) == group) lines.push_back(std::move(line));
  return lines;
}

void make_link(Link* place, const std::map<std::string, std::pair<double, double>>& prices, double hidden,
               double flops_per_second, double memory_bytes_per_second) {
  Link& link = *new (place) Link{{}, hidden, flops_per_second, memory_bytes_per_second};
  for (const auto& [kind, price] : prices) link.prices[kind] = {price.first, price.second};
}

}  // namespace

void bind_strategies(nb::module_& module) {
  nb::class_<Link>(module, "Link")
      .def("__init__", make_link, nb::arg("prices"), nb::arg("hidden"), nb::arg("flops_per_second"),
           nb::arg("memory_bytes_per_second"));
  nb::class_<SharedStrategy>(module, "Strategy")
      .def_ro("rewrites", &SharedStrategy::rewrites)
      .def_ro("graph", &SharedStrategy::graph)
      .def("transfers", transfers_of)
      .def("describe", [](const SharedStrategy& it, const Sizes& sizes) { return it.costs.describe(sizes); })
      .def("lines_for", lines_for)
      .def("bytes_sent", [](const SharedStrategy& it, const Sizes& sizes) { return it.costs.bytes_sent(sizes); })
      .def("predict_seconds", [](const SharedStrategy& it, const Sizes& sizes, const Link& link) {
        return it.costs.predict_seconds(sizes, link);
      });
  using Work = LinkProbes::Work;
  module.def("measure_link", [](decltype(LinkProbes::prepare) prepare, int64_t many_bytes, Work multiply, double flops,
                                Work read, double bytes, Work synchronize) {
    return measure_link(
        {std::move(prepare), many_bytes, std::move(multiply), flops, std::move(read), bytes, std::move(synchronize)});
  });
  module.def("common_strategies", common_strategies);
  module.def("quickest_strategy", quickest_strategy);
  module.def("main_group", [](const FinishedGraph& finished) {
    const std::optional<ProcessGroup> group = main_group(*finished.graph);
    return group ? std::optional(as_tuple(*group)) : std::nullopt;
  });
  module.def("strategies_for", [](const FinishedGraph& finished, const std::map<std::string, bool>& passes) {
    std::vector<SharedStrategy> shared;
    for (auto& [rewrites, graph, costs] : strategies_for(*finished.graph, passes))
      shared.push_back({rewrites, {std::make_shared<const Graph>(std::move(graph))}, costs});
    return shared;
  });
}

}  // namespace fusee
