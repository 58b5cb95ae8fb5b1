// How frozen weights are stored. A matrix becomes i32 words [panels, groups * bits, width]. A panel holds `width` of
// its columns side by side, one for each lane, and a group is 32 neighbours along its depth, which is padded to whole
// ones.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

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
  /// For integers: what is added to one to make it a byte without a sign, which is below twice this.
  int zero = 0;
  /// The integer for each code, in ascending order. Without them, the code is that byte.
  std::span<const int8_t> levels;

  static constexpr int group = 32;
  /// It is the same on all CPUs, so that they share one copy of the weights.
  static constexpr int panel_width = 32;

  bool is_integer() const { return zero != 0; }
  /// Nothing is added to such bytes, and the activations beside them have no sign.
  bool has_sign() const { return name == "i8"; }
  /// They are [panels, blocks, width]: one for each block of a column, or for all of it.
  bool has_scales() const { return bits <= 8; }
  /// On a CPU, only integers of fewer than 8 bits have a scale for each cell of the activations.
  bool has_cell_scales() const { return bits < 8; }
  std::vector<BitPlane> planes() const {
    return bits == 5 || bits == 6 ? std::vector<BitPlane>{{4, 0}, {bits - 4, 4}} : std::vector<BitPlane>{{bits, 0}};
  }
};

/// `int4` has even levels, which cost a GPU fewer instructions. A CPU takes `int4_normal` in its place.
const WeightFormat& weight_format(std::string_view name);

}  // namespace fusee
