#include "ops/numbers/bitwise.h"

#include <bit>

#include "core/error.h"
#include "dispatch/trace.h"

namespace fusee {
namespace {

/// A size is below 2^31, so the product of two still fits.
constexpr int size_bits = 31;

/// A run of ones from bit `low` up to bit `high` keeps `x % 2^high - x % 2^low`.
Sym masked(const Sym& x, int64_t mask) {
  if (mask < 0) return x - masked(x, ~mask);
  require<Unsupported>(mask < int64_t{1} << 62, "a size is masked with {}", mask);
  Sym kept = 0;
  for (auto rest = static_cast<uint64_t>(mask); rest != 0;) {
    const int low = std::countr_zero(rest);
    const int high = low + std::countr_one(rest >> low);
    kept = kept + x % (int64_t{1} << high) - x % (int64_t{1} << low);
    rest = rest >> high << high;
  }
  return kept;
}

bool is_like_a_size(const Sym& x) { return is_at_most(0, x) && is_at_most(x, (int64_t{1} << size_bits) - 1); }

}  // namespace

Sym bitwise_and(const Sym& a, const Sym& b) {
  if (a.is_constant() && b.is_constant()) return a.constant() & b.constant();
  if (a.is_constant()) return masked(b, a.constant());
  if (b.is_constant() || !is_like_a_size(b)) return masked(a, specialize(b));
  if (!is_like_a_size(a)) return masked(b, specialize(a));
  Sym sum = 0;
  // A product is odd only if both of its factors are.
  for (int64_t bit = 1; bit < int64_t{1} << size_bits; bit *= 2) sum = sum + bit * ((a / bit) * (b / bit) % 2);
  return sum;
}

}  // namespace fusee
