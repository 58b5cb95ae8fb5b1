// Each expression is built twice, as a Sym and as its plain values at every point of a small space. They must agree.

#include "core/sym.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "core/shape.h"

namespace fusee {
namespace {

// The same cases on every run, unless RC_PARAMS asks for others.
[[maybe_unused]] const int seeded = setenv("RC_PARAMS", "seed=1 max_success=300", 0);

int64_t between(int64_t low, int64_t high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); }

/// The symbols' values, by id.
using Point = std::vector<int64_t>;

int64_t value_at(const Sym& expression, const Point& point) { return expression.evaluate(point); }

struct Expression {
  Sym sym;
  /// At each point of the space.
  std::vector<int64_t> values;
};

/// Two sizes and three indices, with every value that they can take while the sizes are small.
class Space {
 public:
  Space() {
    points_.emplace_back();
    for (int id = 0; id < 2; ++id) {
      const int64_t lowest = between(0, 2);
      add(Sym::size(id, lowest, lowest + 2), lowest, lowest + 3);
    }
    for (int id = 2; id < 5; ++id) {
      const Sym extents[] = {between(1, 6), symbols_[0], symbols_[1], symbols_[0] * 2, ceil_div(symbols_[1], 2), 2};
      const Sym& extent = extents[between(0, 5)];
      add(Sym::index(id, extent), 0, extent);
    }
  }

  const std::vector<Point>& points() const { return points_; }
  const Sym& symbol(int64_t id) const { return symbols_[id]; }

  Expression leaf(const Sym& sym) const {
    Expression result{sym, {}};
    for (const Point& point : points_) result.values.push_back(value_at(sym, point));
    return result;
  }

  Expression any(int depth) const {
    if (depth == 0) return leaf(between(0, 3) == 0 ? Sym(between(-4, 8)) : symbol(between(0, 4)));
    const Expression a = any(depth - 1);
    const auto other = [&] { return any(static_cast<int>(between(0, depth - 1))); };
    switch (between(0, 9)) {
      case 0:
        return combine(a, other(), std::plus(), std::plus());
      case 1:
        return combine(a, other(), std::minus(), std::minus());
      case 2:
        return combine(a, any(0), std::multiplies(), std::multiplies());
      case 3:
        return combine(a, other(), min, [](int64_t x, int64_t y) { return std::min(x, y); });
      case 4:
        return combine(a, other(), max, [](int64_t x, int64_t y) { return std::max(x, y); });
      case 5:
        return quotient(a, divisor());
      case 6:
        return remainder(a, divisor());
      default:
        return combine(combine(a, divisor(), std::multiplies(), std::multiplies()), any(0), std::plus(), std::plus());
    }
  }

  /// Positive everywhere.
  Expression divisor() const {
    const Sym size = symbol(between(0, 1));
    const Sym positive = proves_at_most(1, size) ? size : size + 1;
    const Sym choices[] = {between(1, 8), 2, 4, positive, positive * 2, size + 2, ceil_div(positive, 2)};
    return leaf(choices[between(0, 6)]);
  }

  static Expression combine(const Expression& a, const Expression& b, FunctionRef<Sym(const Sym&, const Sym&)> on_syms,
                            FunctionRef<int64_t(int64_t, int64_t)> on_values) {
    Expression result{on_syms(a.sym, b.sym), {}};
    for (size_t i = 0; i < a.values.size(); ++i) result.values.push_back(on_values(a.values[i], b.values[i]));
    return result;
  }

  static Expression quotient(const Expression& a, const Expression& b) {
    return combine(a, b, std::divides(), [](int64_t x, int64_t y) { return (x - (x % y + y) % y) / y; });
  }

  static Expression remainder(const Expression& a, const Expression& b) {
    return combine(a, b, std::modulus(), [](int64_t x, int64_t y) { return (x % y + y) % y; });
  }

 private:
  static constexpr auto min = [](const Sym& a, const Sym& b) { return fusee::min(a, b); };
  static constexpr auto max = [](const Sym& a, const Sym& b) { return fusee::max(a, b); };

  void add(const Sym& symbol, int64_t begin, const Sym& end) {
    symbols_.push_back(symbol);
    for (const Point& point : std::exchange(points_, {}))
      for (int64_t value = begin; value < value_at(end, point); ++value) points_.emplace_back(point).push_back(value);
  }

  std::vector<Sym> symbols_;
  std::vector<Point> points_;
};

RC_GTEST_PROP(Sym, SimplificationKeepsValues, ()) {
  const Space space;
  const Expression e = space.any(4);
  RC_LOG() << e.sym.str();
  RC_ASSERT(space.leaf(e.sym).values == e.values);
}

RC_GTEST_PROP(Sym, ProofsHold, ()) {
  const Space space;
  const Expression a = space.any(3);
  const Expression b = space.any(static_cast<int>(between(0, 2)));
  RC_LOG() << a.sym.str() << " and " << b.sym.str();
  // A wrong proof shows first where the claim is only just false.
  const std::vector<int64_t> gaps = Space::combine(b, a, std::minus(), std::minus()).values;
  RC_ASSERT_FALSE(proves_at_most(a.sym + std::ranges::min(gaps) + 1, b.sym));
  RC_ASSERT_FALSE(proves_at_most(b.sym, a.sym + std::ranges::max(gaps) - 1));
  for (const int64_t of : {2, 3, 4})
    if (proves_multiple(a.sym, of)) RC_ASSERT(std::ranges::all_of(a.values, [&](int64_t x) { return x % of == 0; }));
}

RC_GTEST_PROP(Sym, RecombiningKeepsValues, ()) {
  const Space space;
  const Sym a = space.any(2).sym;
  const Sym b = space.divisor().sym;
  const Sym joined = (a / b * (b + between(0, 1)) + a % b) * space.any(0).sym + space.any(2).sym;
  RC_LOG() << joined.str();
  RC_ASSERT(space.leaf(recombine(joined)).values == space.leaf(joined).values);
}

RC_GTEST_PROP(Sym, SubstitutionAndSlopeFollowValues, ()) {
  const Space space;
  const Expression e = space.any(3);
  const int64_t id = between(2, 4);
  RC_LOG() << e.sym.str() << " along " << id;
  const Sym at_zero =
      substitute(e.sym, [&](const Atom& atom) { return atom.id == id ? std::optional<Sym>(0) : std::nullopt; });
  RC_ASSERT_FALSE(mentions(at_zero, space.symbol(id)));
  const std::optional<Sym> step = slope(e.sym, space.symbol(id));
  for (size_t i = 0; i < e.values.size(); ++i) {
    const Point& point = space.points()[i];
    if (step || point[id] == 0)
      RC_ASSERT(value_at(at_zero, point) + point[id] * value_at(step.value_or(0), point) == e.values[i]);
  }
}

/// The factors in a random order, multiplied into dimensions at random, with some of size 1 between them.
Shape regrouped(Shape factors) {
  Shape sizes;
  while (!factors.empty()) {
    if (sizes.empty() || between(0, 2) > 0) sizes.emplace_back(1);
    if (between(0, 4) == 0) continue;
    const auto factor = factors.begin() + (between(0, 2) == 0 ? between(0, std::ssize(factors) - 1) : 0);
    sizes.back() = sizes.back() * *factor;
    factors.erase(factor);
  }
  return sizes;
}

RC_GTEST_PROP(Shape, ReshapeIndexKeepsRowMajorOrder, ()) {
  // The sizes at call time need not be those of the example, whose own may be equal by chance.
  const Sym s0 = Sym::size(0, 1, between(2, 3));
  const Sym s1 = Sym::size(1, 1, between(2, 3));
  const Sym choices[] = {2, 3, 4, s0, s1, s0 + 1};
  Shape factors(between(0, 4));
  for (Sym& factor : factors) factor = choices[between(0, 5)];
  const Shape from = regrouped(factors);
  const Shape to = regrouped(factors);
  Index index;
  for (const Sym& size : from) index.push_back(Sym::index(static_cast<int>(index.size()) + 2, size));
  const Index moved = reshape_index(index, from, to);
  const Sym offset = offset_of(moved, contiguous_strides(to));
  RC_LOG() << text_of(from) << " to " << text_of(to) << ": " << text_of(moved);

  Point point{between(1, 4), between(1, 4)};
  point.resize(from.size() + 2);
  const auto digits = [&](int64_t flat, const Shape& sizes) {
    Point result(sizes.size());
    for (size_t dim = sizes.size(); dim-- > 0; flat /= value_at(sizes[dim], point))
      result[dim] = flat % value_at(sizes[dim], point);
    return result;
  };
  for (int64_t flat = 0; flat < value_at(product(from), point); ++flat) {
    std::ranges::copy(digits(flat, from), point.begin() + 2);
    Point found;
    for (const Sym& position : moved) found.push_back(value_at(position, point));
    RC_ASSERT(found == digits(flat, to));
    RC_ASSERT(value_at(offset, point) == flat);
  }
}

TEST(Sym, EqualPolynomialsCompareEqual) {
  const Sym a = Sym::size(0, 2, 5);
  const Sym b = Sym::size(1, 2, 7);
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ((a * b + 3 - b * a).constant(), 3);
  EXPECT_NE(a, b);
}

TEST(Sym, RangesRemoveDivisions) {
  const Sym width = Sym::size(0, 2, 5);
  const Sym row = Sym::index(1, 8);
  const Sym column = Sym::index(2, width);
  EXPECT_EQ((row * width + column) / width, row);
  EXPECT_EQ((row * width + column) % width, column);
  EXPECT_EQ(min(column, width), column);
  EXPECT_TRUE(proves_within(row * width + column, width * 8));
  EXPECT_FALSE(proves_within(row * width + column + 1, width * 8));
}

TEST(Shape, ContiguousDimensionsMerge) {
  const Shape sizes{Sym::size(0, 2, 5), 12, Sym::size(1, 2, 7), 64};
  const Sym flat = Sym::index(2, product(sizes));
  EXPECT_EQ(offset_of(unflatten(flat, sizes), contiguous_strides(sizes)), flat);
}

}  // namespace
}  // namespace fusee
