// An explanation as an HTML page: for each graph a picture of its kernels over time, and tables by kernel and by line.

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "core/join.h"
#include "explain/phrases.h"

namespace fusee::explain {
namespace {

constexpr std::string_view style = R"css(
:root { color-scheme: light dark; --ink: #1d2430; --faint: #5f6b7a; --rule: #dde2e8; --paper: #fff;
  --arithmetic: #2f6fd0; --memory: #1a9a7c; --fallback: #d9552b; --call-out: #9467c9; --kernel: #8592a3; }
@media (prefers-color-scheme: dark) { :root { --ink: #e3e8ef; --faint: #9aa6b5; --rule: #333b47; --paper: #161a20; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1150px; margin: 2em auto; padding: 0 1.5em; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { margin: 2em 0 0; } h3 { margin: 1.5em 0 .3em; } p { margin: .4em 0; }
svg { width: 100%; margin-top: 1em; } svg text { font-size: 12px; fill: var(--faint); }
svg line { stroke: var(--rule); }
rect, i { fill: var(--kind); background: var(--kind); }
i { display: inline-block; width: .8em; height: .8em; margin-right: .45em; border-radius: 2px; }
.arithmetic { --kind: var(--arithmetic); } .memory { --kind: var(--memory); } .kernel { --kind: var(--kernel); }
.fallback { --kind: var(--fallback); } .call-out { --kind: var(--call-out); }
.slot { opacity: .14; } .slot.fallback, .slot.call-out { opacity: .4; } a:hover .slot { opacity: .55; }
.legend span { margin-right: 1.5em; }
.problem { border-left: 3px solid var(--kind); padding: .2em .8em; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .4em .6em; border-bottom: 1px solid var(--rule); }
th, .faint { color: var(--faint); font-weight: normal; } tr:target { outline: 2px solid var(--arithmetic); }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.line { display: flex; gap: 1em; margin-top: .2em; } .line .faint { flex: none; max-width: 50%; }
code { font: 12px ui-monospace, monospace; } a { color: inherit; }
)css";

/// The classes of bars, and what the legend says of each.
constexpr std::pair<std::string_view, std::string_view> legend[] = {{"arithmetic", "bound by arithmetic"},
                                                                    {"memory", "bound by memory"},
                                                                    {"fallback", "fallback"},
                                                                    {"call-out", "in PyTorch by design"}};

// In the picture's units: where the plots start and their width; the floor and the height of the upper one, which has
// the shares of the ceiling; and the height of the lower one, which has the temporaries.
constexpr double left = 70;
constexpr double width = 1070;
constexpr double shares_floor = 184;
constexpr double shares_height = 160;
constexpr double memory_height = 60;

std::string escaped(std::string_view text) {
  static const std::map<char, std::string> entities{
      {'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}, {'"', "&quot;"}, {'\'', "&#x27;"}};
  std::string result;
  for (const char c : printable(text)) result += entities.contains(c) ? entities.at(c) : std::string(1, c);
  return result;
}

const std::string& class_of(const Kernel& kernel) { return kernel.bound_by.empty() ? kernel.kind : kernel.bound_by; }

std::string source_line(const Origin& origin, const std::vector<std::string>& operators = {}) {
  const std::string hint = operators.empty() ? origin.file : fmt::format("{}: {}", origin.file, join(operators));
  return fmt::format(R"(<div class="line"><code class="faint" title="{}">{}</code><code>{}</code></div>)",
                     escaped(hint), escaped(origin.place()),
                     escaped(origin.source.empty() ? join(operators) : origin.source));
}

std::string label(double x, double y, std::string_view text, std::string_view anchor = "start") {
  return fmt::format(R"(<text x="{}" y="{}" text-anchor="{}">{}</text>)", x, y, anchor, text);
}

std::string rule(double y, std::string_view text) {
  return fmt::format(R"(<line x1="{0}" x2="{1}" y1="{2}" y2="{2}"/>)", left, left + width, y) +
         label(left - 6, y + 4, text, "end");
}

std::string box(std::string_view classes, double x, double span, double floor, double height) {
  return fmt::format(R"(<rect class="{}" x="{:.2f}" y="{:.1f}" width="{:.2f}" height="{:.1f}"/>)", classes, x,
                     floor - height, span, height);
}

class Section {
 public:
  Section(int number, const CompiledGraph& graph) : number_(number), graph_(graph), totals_(graph.totals()) {}

  std::string html() const {
    const std::string heading = fmt::format("<h2>Graph {}</h2><p>{}. Memory: {}.</p>\n", number_,
                                            escaped(summary(graph_)), summary(graph_.memory));
    return graph_.kernels.empty() ? heading : heading + picture() + kernel_table() + line_table();
  }

 private:
  int64_t row_of(const Kernel& kernel) const {
    return std::ranges::find_if(totals_, [&](const auto& row) { return row.second.is_like(kernel); }) -
           totals_.begin() + 1;
  }

  std::string anchor(const Kernel& kernel) const { return fmt::format("g{}k{}", number_, row_of(kernel)); }

  /// Time runs from left to right. Where it is not known, each launch is equally wide.
  std::string picture() const {
    const std::vector<Kernel>& kernels = graph_.kernels;
    const std::vector<size_t>& alive = graph_.memory.alive;
    const bool is_timed = kernels[0].seconds.has_value();
    std::vector<double> spans(is_timed ? kernels.size() : alive.size(), 1);
    for (size_t step = 0; is_timed && step < spans.size(); ++step) spans[step] = kernels[step].seconds.value_or(0);
    const double total = std::reduce(spans.begin(), spans.end());
    const double peak = alive.empty() ? 0 : static_cast<double>(std::ranges::max(alive));
    const double floor = is_timed ? 290 : 90;

    std::string svg = fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="The kernels over time">)",
                                  left + width, floor + 20);
    if (is_timed) svg += label(left, 14, "Share of the ceiling");
    for (int percent = 0; is_timed && percent <= 100; percent += 50)
      svg += rule(shares_floor - shares_height * percent / 100, fmt::format("{}%", percent));
    svg += label(left, floor - memory_height - 10, "Temporaries in use") + rule(floor, "0");
    if (peak > 0) svg += rule(floor - memory_height, amount(peak));
    double x = left;
    for (size_t step = 0; step < spans.size(); ++step) {
      const double span = total > 0 ? spans[step] * width / total : 0;
      const double bytes = step < alive.size() ? static_cast<double>(alive[step]) : 0;
      if (is_timed) svg += bar(kernels[step], x, span);
      svg += box("kernel", x, span, floor, memory_height * bytes / std::max(peak, 1.0)) + '\n';
      x += span;
    }
    svg += label(left, floor + 16, is_timed ? "0" : "first launch");
    svg += label(left + width, floor + 16, is_timed ? duration(total) : "last launch", "end") + "</svg>\n";
    return is_timed ? svg + legend_line() : svg;
  }

  std::string bar(const Kernel& kernel, double x, double span) const {
    const double share = std::min(kernel.share_of_ceiling().value_or(0), 1.0);
    // A gap tells neighbours apart, where there is room for one.
    if (span > 4) span -= 1;
    return fmt::format(R"(<a href="#{}"><title>{}: {}</title>{}{}</a>)", anchor(kernel), escaped(title(kernel)),
                       duration(kernel.seconds), box("slot " + class_of(kernel), x, span, shares_floor, shares_height),
                       box(class_of(kernel), x, span, shares_floor, shares_height * share));
  }

  std::string legend_line() const {
    std::string line = R"(<p class="legend faint">)";
    for (const auto& [kind, meaning] : legend)
      if (std::ranges::count(graph_.kernels, kind, class_of) > 0)
        line += fmt::format(R"(<span><i class="{}"></i>{}</span>)", kind, meaning);
    return line + "</p>\n";
  }

  std::string kernel_table() const {
    std::string table = R"(<h3>Kernels</h3><table><tr><th class="number">#</th><th>kernel, and its lines</th>)";
    for (const char* heading : {"count", "time", "of graph", "of ceiling", "reads and writes"})
      table += fmt::format(R"(<th class="number">{}</th>)", heading);
    table += "</tr>\n";
    for (const auto& [count, kernel] : totals_) {
      table += fmt::format(R"(<tr id="{}"><td class="number faint">{}</td><td><i class="{}"></i><b>{}</b>)",
                           anchor(kernel), row_of(kernel), class_of(kernel), escaped(title(kernel)));
      for (const auto& [origin, operators] : kernel.lines()) table += source_line(origin, operators);
      table += "</td>";
      for (const std::string& cell : {std::to_string(count), duration(kernel.seconds), share_of_graph(kernel, graph_),
                                      share_of_ceiling(kernel), kernel.kind == "kernel" ? amount(kernel.bytes) : "-"})
        table += fmt::format(R"(<td class="number">{}</td>)", cell);
      table += "</tr>\n";
    }
    return table + "</table>\n";
  }

  std::string line_table() const {
    std::map<Origin, std::vector<std::string>> links;
    for (const auto& [count, kernel] : totals_)
      for (const auto& [origin, operators] : kernel.lines())
        links[{"", origin.file, origin.line, origin.source}].push_back(
            fmt::format(R"(<a href="#{}">#{} {}</a>)", anchor(kernel), row_of(kernel),
                        escaped(kernel.name.substr(0, kernel.name.find(' ')))));
    std::string table = "<h3>Lines</h3><table><tr><th>line</th><th>became part of</th></tr>\n";
    for (const auto& [origin, kernels] : links)
      table += fmt::format("<tr><td>{}</td><td>{}</td></tr>\n", source_line(origin), join(kernels));
    return table + "</table>\n";
  }

  int number_;
  const CompiledGraph& graph_;
  std::vector<std::pair<int, Kernel>> totals_;
};

std::string weight_table(const Explanation& explanation) {
  if (explanation.weights.empty()) return "";
  std::string table =
      fmt::format("<h2>{}</h2><table><tr><th>weight</th><th>format</th></tr>\n", weights_summary(explanation));
  for (const Weight& weight : explanation.weights)
    table +=
        fmt::format("<tr><td><code>{}</code></td><td>{}</td></tr>\n", escaped(weight.name), escaped(outcome(weight)));
  return table + "</table>\n";
}

}  // namespace

std::string as_html(const Explanation& explanation) {
  std::string page = fmt::format(R"(<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Fusee: {0}</title><style>{1}</style></head><body>
<h1>{0}</h1><p>{2}</p>
)",
                                 escaped(explanation.name), style, escaped(summary(explanation)));
  for (const std::string& problem : explanation.fallbacks)
    page += fmt::format("<p class=\"problem fallback\"><b>Fell back:</b> {}</p>\n", escaped(problem));
  if (explanation.fallbacks.empty()) page += "<p>Nothing fell back.</p>\n";
  for (const std::string& reason : explanation.breaks)
    page += fmt::format("<p class=\"problem kernel\"><b>Graph break:</b> {}</p>\n", escaped(reason));
  for (const CompiledGraph& graph : explanation.graphs)
    if (const std::string padding = summary(graph.padding); !padding.empty())
      page += fmt::format("<p>{}</p>\n", escaped(padding));
  for (int number = 0; const CompiledGraph& graph : explanation.graphs) page += Section(++number, graph).html();
  return page + weight_table(explanation) + "</body></html>\n";
}

}  // namespace fusee::explain
