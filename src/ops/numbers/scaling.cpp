// The factor is replaced by a fraction p / q that is so near to it that `n * factor` and `n * p / q` lie between the
// same two integers, unless the fraction is itself an integer k. Then the float may miss k by a rounding error: 90 *
// 0.7 is 62.99999999999999. While k stays between two powers of two, the error grows with n and the spacing of floats
// does not, so the misses form one interval there. Their bounds are found by bisection and become part of the
// expression.

#include "ops/numbers/scaling.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "dispatch/trace.h"

namespace fusee {
namespace {

constexpr int64_t largest_size = (int64_t{1} << 31) - 1;
constexpr double largest_factor = 1 << 20;

struct Fraction {
  int64_t p = 0;
  int64_t q = 1;
  /// The largest size for which it is near enough.
  int64_t limit = 0;
};

double float_at(const ScaledSize& value, int64_t size) {
  return value.divides ? static_cast<double>(size) / value.factor : static_cast<double>(size) * value.factor;
}

/// The convergent of the factor's continued fraction that serves the most sizes.
Fraction fraction_for(const ScaledSize& value) {
  using Wide = long double;
  const Wide ratio = value.divides ? 1 / Wide{value.factor} : value.factor;
  Fraction best;
  Fraction last{1, 0};
  Fraction before{0, 1};
  for (Wide rest = ratio; best.limit < largest_size && rest < largest_size; rest = 1 / (rest - std::floor(rest))) {
    const auto whole = static_cast<int64_t>(rest);
    before = std::exchange(last, {whole * last.p + before.p, whole * last.q + before.q});
    if (std::max(last.p, last.q) > largest_size) break;
    // The error of the fraction and that of rounding must together stay below 1 / q.
    const Wide error = std::abs(ratio * last.q - last.p) + ratio * last.q * 0x1p-52L;
    last.limit = static_cast<int64_t>(std::min<Wide>(1 / error - 1, largest_size));
    if (last.p > 0 && last.limit > best.limit) best = last;
  }
  return best;
}

/// The multiples of q, in order, at which the float starts or stops to miss the integer on the given side.
std::vector<int64_t> bounds_of_misses(const ScaledSize& value, const Fraction& fraction, bool below) {
  const auto is_hit = [&](int64_t multiple) {
    const double excess = float_at(value, multiple * fraction.q) - static_cast<double>(multiple * fraction.p);
    return below ? excess >= 0 : excess <= 0;
  };
  std::vector<int64_t> bounds;
  const int64_t most = fraction.limit / fraction.q;
  for (int64_t first = 1, power = 1; first <= most; power *= 2) {
    // Floats are twice as dense below a power of two as above it.
    const int64_t end = std::min((below ? power : power - 1) / fraction.p, most) + 1;
    if (end <= first) continue;
    const auto multiples = std::views::iota(first, end);
    const int64_t first_miss = first + (std::ranges::partition_point(multiples, is_hit) - multiples.begin());
    if (first_miss < end) bounds.insert(bounds.end(), {first_miss * fraction.q, end * fraction.q});
    first = end;
  }
  return bounds;
}

bool is_polynomial(const Sym& size) {
  return std::ranges::all_of(size.terms(),
                             [](const Term& term) { return std::ranges::all_of(term.factors, &Atom::is_symbol); });
}

/// 1 where the float misses the integer on the given side, and else 0. Only its value at multiples of q matters.
Sym misses(const ScaledSize& value, const Fraction& fraction, bool below) {
  const Sym& size = value.size;
  const std::vector<int64_t> bounds = bounds_of_misses(value, fraction, below);
  if (bounds.empty()) return 0;
  if (is_polynomial(size)) {
    Sym passed = 0;
    for (const int64_t bound : bounds)
      if (bound <= fraction.limit) passed = passed + min(size / bound, 1);
    // Left unsimplified, so that proofs see only that it is 0 or 1.
    return opaque(Atom::Kind::mod, passed, 2);
  }
  // Dozens of copies of a size that is itself scaled would be too large an expression, so guards settle the matter.
  if (!is_equal(size % fraction.q, 0)) return 0;
  const auto next = std::ranges::upper_bound(bounds, size.hint());
  if (next != bounds.begin()) assume_at_most(*(next - 1), size);
  if (next != bounds.end()) assume_at_most(size + 1, *next);
  return (next - bounds.begin()) % 2;
}

}  // namespace

std::optional<Sym> rounded(const ScaledSize& value, Rounding rounding) {
  if (rounding == Rounding::nearest_even) {
    const ScaledSize twice{value.size, value.divides ? value.factor / 2 : value.factor * 2, value.divides};
    const std::optional<Sym> floor = rounded(twice, Rounding::down);
    const std::optional<Sym> ceiling = rounded(twice, Rounding::up);
    if (!floor || !ceiling) return std::nullopt;
    // It counts the halves passed: from 0.5, 2.5, ... only if they are exceeded, and from 1.5, 3.5, ... when reached.
    return (*ceiling + 2) / 4 + (*floor + 1) / 4;
  }
  if (!(value.factor < largest_factor && value.factor > 1 / largest_factor)) return std::nullopt;
  const Fraction fraction = fraction_for(value);
  if (fraction.p == 0 || !assume_at_most(0, value.size) || !assume_at_most(value.size, fraction.limit))
    return std::nullopt;
  const Sym numerator = value.size * fraction.p;
  if (rounding == Rounding::down) return (numerator - misses(value, fraction, true)) / fraction.q;
  return ceil_div(numerator + misses(value, fraction, false), fraction.q);
}

}  // namespace fusee
