// Proofs from the ranges of symbols, and the operations that those proofs simplify.

#include <algorithm>
#include <numeric>

#include "core/sym.h"

namespace fusee {
namespace {

using Kind = Atom::Kind;

uint64_t hash_of(const AtomPtr& atom) { return atom->hash; }

Sym from_term(const Term& term) { return {0, {term}}; }

Sym without_factor(Term term, size_t position) {
  term.factors.erase(term.factors.begin() + static_cast<ptrdiff_t>(position));
  return from_term(term);
}

std::optional<Sym> bound(const Sym& expression, bool upper);
std::optional<int64_t> lowest_value(const Sym& sizes_only);

/// A bound on an atom in terms of sizes alone.
std::optional<Sym> bound(const AtomPtr& atom, bool upper) {
  if (!atom->has_index) return Sym(atom);
  if (atom->kind == Kind::index) return upper ? bound(atom->a - 1, true) : Sym(0);
  if (atom->kind == Kind::mod) return upper ? bound(atom->b - 1, true) : Sym(0);
  const std::optional<Sym> a = bound(atom->a, upper);
  const std::optional<Sym> b = bound(atom->b, upper);
  if (!a || !b) return std::nullopt;
  if (atom->kind == Kind::floordiv) return *b == atom->b ? std::optional(*a / *b) : std::nullopt;
  return atom->kind == Kind::min ? min(*a, *b) : max(*a, *b);
}

std::optional<Sym> bound(const Sym& expression, bool upper) {
  Sym total = expression.constant();
  for (const Term& term : expression.terms()) {
    if (std::ranges::none_of(term.factors, &Atom::has_index)) {
      total = total + from_term(term);
      continue;
    }
    Sym product = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      // A product is monotonic in its factors only while none is negative.
      if (term.factors.size() > 1 && !factor->is_symbol() && !proves_at_most(0, Sym(factor))) return std::nullopt;
      if (term.factors.size() > 1 && factor->lowest < 0) return std::nullopt;
      const std::optional<Sym> limit = bound(factor, upper == (term.coefficient > 0));
      if (!limit) return std::nullopt;
      product = product * *limit;
    }
    total = total + product;
  }
  return total;
}

std::optional<int64_t> lowest_value(const Atom& atom) {
  if (atom.kind == Kind::size) return atom.lowest == INT64_MIN ? std::nullopt : std::optional(atom.lowest);
  if (atom.kind == Kind::mod) return 0;
  const std::optional<int64_t> a = lowest_value(atom.a);
  if (atom.kind == Kind::floordiv) {
    if (a && atom.b.is_constant()) return floor_divide(*a, atom.b.constant());
    return a && *a >= 0 ? std::optional<int64_t>(0) : std::nullopt;
  }
  const std::optional<int64_t> b = lowest_value(atom.b);
  return atom.kind == Kind::min ? std::min(a, b) : std::max(a, b);  // An empty optional orders first.
}

/// Counts each atom from its lowest value. If no coefficient is negative then, the constant term is a lower bound.
std::optional<int64_t> lowest_value(const Sym& sizes_only) {
  Sym shifted = sizes_only.constant();
  for (const Term& term : sizes_only.terms()) {
    Sym product = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      const std::optional<int64_t> lowest = lowest_value(*factor);
      if (!lowest) return std::nullopt;
      product = product * (Sym(factor) + *lowest);
    }
    shifted = shifted + product;
  }
  if (std::ranges::any_of(shifted.terms(), [](const Term& term) { return term.coefficient < 0; })) return std::nullopt;
  return shifted.constant();
}

bool proves_not_negative(const Sym& sizes_only) {
  if (const std::optional<int64_t> lowest = lowest_value(sizes_only); lowest && *lowest >= 0) return true;
  // Otherwise try with one subtracted atom replaced by something that is at least as large.
  for (const Term& term : sizes_only.terms()) {
    if (term.coefficient > 0 || term.factors.size() != 1) continue;
    const Atom& atom = *term.factors[0];
    const auto holds_with = [&](const Sym& larger) {
      return proves_not_negative(sizes_only - from_term(term) + larger * term.coefficient);
    };
    if (atom.kind == Kind::min) return holds_with(atom.a) || holds_with(atom.b);
    if (atom.kind == Kind::max) return holds_with(atom.a) && holds_with(atom.b);
    if (atom.kind == Kind::mod) return holds_with(atom.b - 1);
    if (atom.kind == Kind::floordiv) return proves_not_negative(atom.a) && holds_with(atom.a);
  }
  return false;
}

std::optional<Term> divide_exactly(const Term& a, const Term& b) {
  if (a.coefficient % b.coefficient != 0 || !std::ranges::includes(a.factors, b.factors, {}, hash_of, hash_of))
    return std::nullopt;
  Term quotient{a.coefficient / b.coefficient, {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors), {}, hash_of, hash_of);
  return quotient;
}

Term leading_term(const Sym& expression) {
  if (expression.is_constant()) return {expression.constant(), {}};
  return *std::ranges::max_element(expression.terms(), {}, [](const Term& term) { return term.factors.size(); });
}

size_t length(const Sym& expression) { return expression.terms().size() + (expression.constant() != 0 ? 1 : 0); }

struct Division {
  Sym quotient;
  Sym remainder;
};

/// Splits off the whole multiples of `b`: a == quotient * b + remainder, whatever the remainder's range.
Division split_multiples(const Sym& a, const Sym& b) {
  Division result{0, a};
  const Term lead = leading_term(b);
  for (const Term& term : a.terms()) {
    const std::optional<Term> times = divide_exactly(term, lead);
    if (!times) continue;
    const Sym rest = result.remainder - from_term(*times) * b;
    if (length(rest) >= length(result.remainder) && !rest.is_constant()) continue;
    result = {result.quotient + from_term(*times), rest};
  }
  if (b.is_constant()) {
    const int64_t times = floor_divide(a.constant(), b.constant());
    result = {result.quotient + times, result.remainder - b * times};
  }
  return result;
}

/// One routine gives both results, so that their atoms pair up for `recombine`.
Division divide(const Sym& a, const Sym& b) {
  if (b == 1) return {a, 0};
  if (b == 0) return {0, a};
  const auto [whole, rest] = split_multiples(a, b);
  if (rest == 0 || (rest.is_constant() && b.is_constant()) || proves_within(rest, b)) return {whole, rest};
  if (proves_within(rest + b, b)) return {whole - 1, rest + b};
  // (g*x + y) / (g*c) is x / c when y is within g.
  if (length(b) == 1) {
    const Term divisor = leading_term(b);
    for (const Term& term : rest.terms()) {
      Term common{std::gcd(term.coefficient, divisor.coefficient), {}};
      std::ranges::set_intersection(term.factors, divisor.factors, std::back_inserter(common.factors), {}, hash_of,
                                    hash_of);
      const Sym g = from_term(common);
      if (g == 1 || g == b) continue;
      const auto [x, y] = split_multiples(rest, g);
      if (y != 0 && !proves_within(y, g)) continue;
      const Division inner = divide(x, split_multiples(b, g).quotient);
      return {whole + inner.quotient, inner.remainder * g + y};
    }
  }
  return {whole + opaque(Kind::floordiv, rest, b), opaque(Kind::mod, rest, b)};
}

}  // namespace

Sym operator/(const Sym& a, const Sym& b) { return divide(a, b).quotient; }
Sym operator%(const Sym& a, const Sym& b) { return divide(a, b).remainder; }

Sym min(const Sym& a, const Sym& b) {
  if (proves_at_most(a, b)) return a;
  return proves_at_most(b, a) ? b : opaque(Kind::min, a, b);
}

Sym max(const Sym& a, const Sym& b) {
  if (proves_at_most(a, b)) return b;
  return proves_at_most(b, a) ? a : opaque(Kind::max, a, b);
}

bool proves_at_most(const Sym& a, const Sym& b) {
  if (a.is_constant() && b.is_constant()) return a.constant() <= b.constant();
  const std::optional<Sym> lowest = bound(b - a, false);
  return lowest && proves_not_negative(*lowest);
}

bool proves_multiple(const Sym& a, int64_t of) {
  const auto is_multiple = [&](const AtomPtr& atom) {
    return (atom->kind == Kind::min || atom->kind == Kind::max) && proves_multiple(atom->a, of) &&
           proves_multiple(atom->b, of);
  };
  return a.constant() % of == 0 && std::ranges::all_of(a.terms(), [&](const Term& term) {
           return term.coefficient % of == 0 || std::ranges::any_of(term.factors, is_multiple);
         });
}

Sym substitute(const Sym& expression, FunctionRef<std::optional<Sym>(const Atom&)> replacement) {
  const auto replaced = [&](const AtomPtr& atom) -> Sym {
    if (atom->is_symbol()) return replacement(*atom).value_or(Sym(atom));
    const Sym a = substitute(atom->a, replacement);
    const Sym b = substitute(atom->b, replacement);
    if (a == atom->a && b == atom->b) return Sym(atom);
    switch (atom->kind) {
      case Kind::floordiv:
        return a / b;
      case Kind::mod:
        return a % b;
      case Kind::min:
        return min(a, b);
      default:
        return max(a, b);
    }
  };
  Sym total = expression.constant();
  for (const Term& term : expression.terms()) {
    Sym product = term.coefficient;
    for (const AtomPtr& factor : term.factors) product = product * replaced(factor);
    total = total + product;
  }
  return total;
}

Sym recombine(const Sym& expression) {
  for (const Term& term : expression.terms())
    for (size_t position = 0; position < term.factors.size(); ++position) {
      const Atom& atom = *term.factors[position];
      if (atom.kind != Kind::mod) continue;
      const Sym weight = without_factor(term, position);
      const Sym rest = expression - from_term(term);
      const Sym without_quotient = rest - weight * atom.b * opaque(Kind::floordiv, atom.a, atom.b);
      if (without_quotient.terms().size() < rest.terms().size()) return recombine(without_quotient + weight * atom.a);
    }
  return expression;
}

}  // namespace fusee
