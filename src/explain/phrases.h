// The words that an explanation's text and its page have in common.
#pragma once

#include "explain/explanation.h"

namespace fusee::explain {

std::string summary(const Explanation& explanation);
std::string summary(const CompiledGraph& graph);
std::string summary(const Footprint& memory);
/// Empty if the graph has no padded batch.
std::string summary(const Padding& padding);
std::string weights_summary(const Explanation& explanation);
std::string outcome(const Weight& weight);
std::string title(const Kernel& kernel);

// These give "-" for what was not measured.
std::string duration(std::optional<double> seconds);
std::string share_of_ceiling(const Kernel& kernel);
std::string share_of_graph(const Kernel& kernel, const CompiledGraph& graph);

std::string amount(double bytes);
/// Escapes control characters, which must not get from a user's text to a terminal or a page.
std::string printable(std::string_view text);

}  // namespace fusee::explain
