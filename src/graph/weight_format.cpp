#include "graph/weight_format.h"

#include <algorithm>

#include "core/error.h"

namespace fusee {
namespace {

/// Rotated weights are normally distributed, so levels that crowd around zero lose less than even ones. They are not
/// symmetric, since a scale's sign sends the largest weight to the lowest.
constexpr int8_t normal_levels[] = {-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 29};

constexpr WeightFormat formats[] = {
    {"f32", 32},
    {"bf16", 16},
    {"fp8", 8},
    {"int8", 8, 128},
    {"int6", 6, 32},
    {"int5", 5, 16},
    {"int4", 4, 8},
    {"int4_normal", 4, 32, normal_levels},
    // Bytes as they are, with nothing added: for exact products, and `i8` also beside cells that are never negative.
    {"i8", 8, 128},
    {"u8", 8, 128}};

}  // namespace

const WeightFormat& weight_format(std::string_view name) {
  const auto* found = std::ranges::find(formats, name, &WeightFormat::name);
  require(found != std::end(formats), "there is no format '{}' for weights", name);
  return *found;
}

}  // namespace fusee
