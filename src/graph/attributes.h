// A node's attributes by name. The names and positions come from the table of primitives.
#pragma once

#include <array>
#include <string>
#include <variant>
#include <vector>

#include "core/shape.h"
#include "graph/primitive.h"

namespace fusee {

using Attribute = std::variant<bool, Sym, double, std::string, DType, Shape>;
using Attributes = std::vector<Attribute>;

// accessor, type, the attribute's name in the table of primitives
// clang-format off
#define FUSEE_ATTRIBUTES(X) \
  X(bytes,              std::string, "bytes") \
  X(counts,             Shape,       "counts") \
  X(dilation,           Sym,         "dilation") \
  X(dilations,          Shape,       "dilation") \
  X(eps,                double,      "eps") \
  X(fill,               double,      "fill") \
  X(format,             std::string, "format") \
  X(function,           std::string, "function") \
  X(group_name,         std::string, "group") \
  X(groups,             Sym,         "groups") \
  X(how,                std::string, "how") \
  X(integers,           Shape,       "integers") \
  X(is_causal,          bool,        "causal") \
  X(is_descending,      bool,        "descending") \
  X(is_inverse,         bool,        "inverse") \
  X(kind,               std::string, "kind") \
  X(margin,             Sym,         "margin") \
  X(name,               std::string, "name") \
  X(problem,            std::string, "problem") \
  X(reverses,           bool,        "reverses") \
  X(rotates,            bool,        "rotates") \
  X(scale,              double,      "scale") \
  X(size,               Sym,         "size") \
  X(start,              Sym,         "start") \
  X(step,               Sym,         "step") \
  X(steps,              Shape,       "stride") \
  X(strides,            Shape,       "strides") \
  X(sums_in_order,      bool,        "in_order") \
  X(uses_tanh,          bool,        "use_tanh") \
  X(wraps_negative,     bool,        "wrap_negative") \
  X(zeroes_masked_rows, bool,        "zero_masked_rows")

// These are constants, and so plain integers.
#define FUSEE_INTEGER_ATTRIBUTES(X) \
  X(call_id,     "id") \
  X(cell_size,   "cell") \
  X(dim,         "dim") \
  X(group_rank,  "rank") \
  X(group_size,  "ranks") \
  X(tile_side,   "side") \
  X(weight_zero, "zero")
// clang-format on

/// For each primitive, where it has the attribute of this name, or -1.
using AttributePositions = std::array<int8_t, std::size(primitives)>;

consteval AttributePositions positions_of(std::string_view name) {
  AttributePositions positions{};
  for (size_t op = 0; op < positions.size(); ++op) {
    positions[op] = -1;
    std::string_view rest = primitives[op].attributes;
    for (int8_t position = 0; !rest.empty(); ++position) {
      const std::string_view declaration = rest.substr(0, rest.find(','));
      if (declaration.substr(declaration.rfind(' ') + 1) == name) positions[op] = position;
      rest.remove_prefix(std::min(declaration.size() + 1, rest.size()));
    }
  }
  return positions;
}

}  // namespace fusee
