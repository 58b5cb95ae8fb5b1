// Winograd's algorithm for 3 x 3 convolutions. A tile of side x side results needs (side + 2)^2 products for each
// channel, where the direct algorithm needs 9 side^2. Along each axis, filters and pixels are taken for polynomials and
// multiplied at some points: 0, each of these with both signs, and infinity, in that order.
#pragma once

#include <vector>

namespace fusee {

/// For tiles of 4, these round about half as badly as the usual 1 and 2, and their powers are still exact in f32.
inline std::vector<double> winograd_points(int side) { return side == 2 ? std::vector{1.0} : std::vector{0.625, 1.5}; }

}  // namespace fusee
