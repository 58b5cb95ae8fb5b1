#include "explain/phrases.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace fusee::explain {
namespace {

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

/// Control codes, and the marks that break lines or turn the direction of text.
bool is_invisible(char32_t code) {
  constexpr std::pair<char32_t, char32_t> ranges[] = {
      {0, 0x1f}, {0x7f, 0xa0}, {0x61c, 0x61c}, {0x200b, 0x200f}, {0x2028, 0x202e}, {0x2060, 0x206f}, {0xfeff, 0xfeff}};
  return std::ranges::any_of(ranges, [&](const auto& range) { return code >= range.first && code <= range.second; });
}

}  // namespace

std::string summary(const Explanation& explanation) {
  double seconds = 0;
  for (const CompiledGraph& graph : explanation.graphs) seconds += graph.seconds * graph.calls;
  std::string text =
      fmt::format("{}, {} in all.", counted(std::ssize(explanation.graphs), "compiled graph"), duration(seconds));
  if (explanation.flops_per_second && explanation.bytes_per_second)
    text += fmt::format(" Ceilings on {}: {:.0f} GFLOP/s, {:.0f} GB/s.", counted(explanation.threads, "thread"),
                        *explanation.flops_per_second / 1e9, *explanation.bytes_per_second / 1e9);
  return text;
}

std::string summary(const CompiledGraph& graph) {
  const int64_t native = std::ranges::count(graph.kernels, "kernel", &Kernel::kind);
  const int64_t others = std::ssize(graph.kernels) - native;
  return fmt::format("{} on {}{}, {}{}", counted(native, "kernel"), graph.device,
                     others > 0 ? fmt::format(" and {} in PyTorch", counted(others, "operator")) : "",
                     duration(graph.seconds), graph.calls > 1 ? fmt::format(", called {} times", graph.calls) : "");
}

std::string summary(const Footprint& memory) {
  const auto of = [](size_t bytes) { return amount(static_cast<double>(bytes)); };
  return fmt::format(
      "{} of inputs and weights, {} of outputs, {} of constants, and an arena of {} for {} of temporaries",
      of(memory.inputs), of(memory.outputs), of(memory.constants), of(memory.arena), of(memory.temporaries));
}

std::string summary(const Padding& padding) {
  if (!padding.obstacle.empty()) return "No padding was skipped, since " + padding.obstacle + ".";
  if (padding.tokens == 0) return "";
  return fmt::format("Skipped {:.0f}% of the tokens as padding: {} of {}.", 100 * padding.skipped / padding.tokens,
                     padding.skipped, padding.tokens);
}

std::string weights_summary(const Explanation& explanation) {
  const std::optional<double>& error = explanation.calibrated_error;
  return fmt::format("Quantised {} of {}{}",
                     std::ranges::count_if(explanation.weights, [](const Weight& it) { return it.format.has_value(); }),
                     counted(std::ssize(explanation.weights), "weight"),
                     error ? fmt::format(", with an error of {:.2f}% in calibration", 100 * *error) : "");
}

std::string outcome(const Weight& weight) { return weight.format.value_or(fmt::format("exact ({})", weight.reason)); }

std::string title(const Kernel& kernel) {
  return kernel.kind == "kernel" ? kernel.name : fmt::format("{} in PyTorch ({})", kernel.name, kernel.kind);
}

std::string duration(std::optional<double> seconds) {
  if (!seconds) return "-";
  return *seconds < 1e-3 ? fmt::format("{:.1f} us", *seconds * 1e6) : fmt::format("{:.2f} ms", *seconds * 1e3);
}

std::string share_of_ceiling(const Kernel& kernel) {
  const std::optional<double> share = kernel.share_of_ceiling();
  return share ? fmt::format("{:.0f}% {}", 100 * *share, kernel.bound_by) : "-";
}

std::string share_of_graph(const Kernel& kernel, const CompiledGraph& graph) {
  return kernel.seconds && graph.seconds > 0 ? fmt::format("{:.0f}%", 100 * *kernel.seconds / graph.seconds) : "-";
}

std::string amount(double bytes) {
  for (const auto& [scale, unit] : {std::pair{1e9, "GB"}, {1e6, "MB"}, {1e3, "kB"}})
    if (bytes >= scale) return fmt::format("{:.1f} {}", bytes / scale, unit);
  return fmt::format("{:.0f} B", bytes);
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    // In UTF-8, the leading ones of a character's first byte count its bytes.
    const int ones = std::countl_one(static_cast<uint8_t>(text[0]));
    const std::string_view character = text.substr(0, std::max(ones, 1));
    uint32_t code = static_cast<uint8_t>(text[0]) & (0x7f >> ones);
    for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3f);
    result += !is_invisible(code) ? std::string(character)
              : code == '\t'      ? "\\t"
              : code == '\n'      ? "\\n"
              : code < 0x100      ? fmt::format("\\x{:02x}", code)
                                  : fmt::format("\\u{:04x}", code);
    text.remove_prefix(character.size());
  }
  return result;
}

}  // namespace fusee::explain
