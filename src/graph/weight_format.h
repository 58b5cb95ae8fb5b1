// How frozen weights are stored. A matrix becomes i32 words [panels, groups * bits, width]. A panel holds `width` of
// its columns side by side, one for each lane, and a group is 32 neighbours along its depth, which is padded to whole
// ones.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace fusee {

/// Some of the bits of each code in a group, in as many words.
struct BitPlane {
  int bits = 0;
  /// The planes before it have so many bits, which are the lower ones.
  int first = 0;

  int per_word() const { return 32 / bits; }
  /// Where the `k`-th code of a word begins. Four neighbours take the same bits of its four bytes.
  int shift_of(int k) const { return bits < 8 ? k % 4 * 8 + k / 4 * bits : k * bits; }
};

struct WeightFormat {
  std::string_view name;
  int bits = 0;
  /// An integer's code is this much more than its value, which its group's scale in bf16 multiplies.
  int zero = 0;

  static constexpr int group = 32;

  bool is_integer() const { return zero != 0; }
  /// Integers have them as [panels, groups, width], and fp8 in f32 as [panels, 1, width].
  bool has_scales() const { return bits <= 8; }
  std::vector<BitPlane> planes() const {
    return bits == 6 ? std::vector<BitPlane>{{4, 0}, {2, 4}} : std::vector<BitPlane>{{bits, 0}};
  }
  /// Tiles of integers are one vector wide, and the others two.
  int width(int lanes) const { return is_integer() ? lanes : 2 * lanes; }
};

inline constexpr WeightFormat weight_formats[] = {{"f32", 32},      {"bf16", 16},    {"fp8", 8},
                                                  {"int8", 8, 128}, {"int6", 6, 32}, {"int4", 4, 8}};

inline const WeightFormat& weight_format(std::string_view name) {
  const auto* found = std::ranges::find(weight_formats, name, &WeightFormat::name);
  require(found != std::end(weight_formats), "there is no format '{}' for weights", name);
  return *found;
}

}  // namespace fusee
