#pragma once

#include "core/sym.h"

namespace fusee {

/// A function of the sizes that the host works out, and hands to a GPU kernel as an i64.
struct LaunchInteger {
  /// The last three let a kernel divide by `value`: n / value is (high_half(n * multiplier) + n) >> shift, without
  /// sign, for any n that is not negative. A `value` below 1 divides as 1 does.
  enum class Form : uint8_t { plain, multiplier32, multiplier64, shift };

  Sym value;
  Form form = Form::plain;

  int64_t evaluate(std::span<const int64_t> sizes) const;
  bool operator==(const LaunchInteger&) const = default;
};

}  // namespace fusee
