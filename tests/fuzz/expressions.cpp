// The sizes and the guards of an exported program.

#include "ops/numbers/expressions.h"

#include "dispatch/trace.h"

using namespace fusee;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  Graph graph;
  const TraceScope trace(graph);
  const Sym sizes[] = {graph.add_size(1, 5), graph.add_size(0, 12)};
  const auto symbol = [&](const std::string& name) { return Number(sizes[name.size() % 2]); };
  const auto argument = [&](const std::vector<std::string>& keys, std::optional<int64_t>) {
    return Number(sizes[keys.size() % 2]);
  };
  margin_of(evaluate_expression({reinterpret_cast<const char*>(data), size}, {symbol, argument})).str();
  return 0;
} catch (const Error&) {
  return 0;
}
