#include "core/launch_integer.h"

#include <algorithm>
#include <bit>

namespace fusee {

int64_t LaunchInteger::evaluate(std::span<const int64_t> sizes) const {
  const int64_t number = value.evaluate(sizes);
  if (form == Form::plain) return number;
  // Granlund and Montgomery, "Division by invariant integers using multiplication", section 4.
  const auto divisor = static_cast<uint64_t>(std::max<int64_t>(number, 1));
  const auto shift = static_cast<int>(std::bit_width(divisor - 1));
  if (form == Form::shift) return shift;
  const __uint128_t excess = (uint64_t{1} << shift) - divisor;
  return static_cast<int64_t>((excess << (form == Form::multiplier32 ? 32 : 64)) / divisor + 1);
}

}  // namespace fusee
