// An explanation for the terminal.

#include <fmt/core.h>

#include "core/join.h"
#include "explain/phrases.h"

namespace fusee::explain {
namespace {

using Lines = std::vector<std::string>;

void add_graph(Lines& lines, int number, const CompiledGraph& graph) {
  constexpr std::string_view row = "{:>10}{:>10}{:>16}{:>7}  {}";
  lines.insert(lines.end(),
               {"", fmt::format("Graph {}: {}", number, summary(graph)), "Memory: " + summary(graph.memory), "",
                fmt::format(row, "time", "of graph", "of ceiling", "count", "kernel, and its lines")});
  for (const auto& [count, kernel] : graph.totals()) {
    lines.push_back(fmt::format(row, duration(kernel.seconds), share_of_graph(kernel, graph), share_of_ceiling(kernel),
                                count, title(kernel)));
    for (const auto& [origin, operators] : kernel.lines())
      lines.push_back(fmt::format("{:47}{} ({})  {}", "", origin.place(), join(operators), origin.source));
  }
}

}  // namespace

std::string as_text(const Explanation& explanation) {
  Lines lines{fmt::format("{}: {}", explanation.name, summary(explanation))};
  for (const std::string& problem : explanation.fallbacks) lines.push_back("Fell back: " + problem);
  if (explanation.fallbacks.empty()) lines.emplace_back("Nothing fell back.");
  for (const std::string& reason : explanation.breaks) lines.push_back("Graph break: " + reason);
  for (const CompiledGraph& graph : explanation.graphs)
    if (std::string padding = summary(graph.padding); !padding.empty()) lines.push_back(std::move(padding));
  for (int number = 0; const CompiledGraph& graph : explanation.graphs) add_graph(lines, ++number, graph);
  if (!explanation.weights.empty()) lines.insert(lines.end(), {"", weights_summary(explanation) + ":"});
  for (const Weight& weight : explanation.weights)
    lines.push_back(fmt::format("  {}: {}", weight.name, outcome(weight)));

  std::string text;
  for (const std::string& line : lines) text += printable(line) + '\n';
  text.pop_back();
  return text;
}

}  // namespace fusee::explain
