// The polynomial form itself. What needs the symbols' ranges is in sym_simplify.cpp.

#include "core/sym.h"

#include <algorithm>

#include "core/error.h"

namespace fusee {
namespace {

uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ (value + 0x9e3779b97f4a7c15ULL + (seed << 6))) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 29)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 32);
}

uint64_t hash_of(const AtomPtr& atom) { return atom->hash; }

bool same_factors(const Term& a, const Term& b) {
  return std::ranges::equal(a.factors, b.factors, {}, hash_of, hash_of);
}

bool has_index(const Sym& expression) {
  return std::ranges::any_of(expression.terms(),
                             [](const Term& term) { return std::ranges::any_of(term.factors, &Atom::has_index); });
}

Sym from_atom(Atom atom) {
  atom.hash = mix(mix(mix(mix(static_cast<uint64_t>(atom.kind), atom.id), atom.lowest), atom.a.hash()), atom.b.hash());
  atom.has_index = atom.kind == Atom::Kind::index || has_index(atom.a) || has_index(atom.b);
  return Sym(std::make_shared<const Atom>(std::move(atom)));
}

// Tensor sizes never overflow, but users' integer constants may, and they wrap.
int64_t wrapping_add(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + b); }
int64_t wrapping_multiply(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }

int64_t value_of(const Sym& expression, FunctionRef<int64_t(const Atom&)> symbol_value) {
  const auto atom_value = [&](const Atom& atom) -> int64_t {
    if (atom.is_symbol()) return symbol_value(atom);
    const int64_t a = value_of(atom.a, symbol_value);
    const int64_t b = value_of(atom.b, symbol_value);
    switch (atom.kind) {
      case Atom::Kind::floordiv:
        return floor_divide(a, b);
      case Atom::Kind::mod:
        return wrapping_add(a, wrapping_multiply(wrapping_multiply(floor_divide(a, b), b), -1));
      case Atom::Kind::min:
        return std::min(a, b);
      default:
        return std::max(a, b);
    }
  };
  int64_t total = expression.constant();
  for (const Term& term : expression.terms()) {
    int64_t product = term.coefficient;
    for (const AtomPtr& factor : term.factors) product = wrapping_multiply(product, atom_value(*factor));
    total = wrapping_add(total, product);
  }
  return total;
}

std::string text_of(const Atom& atom, FunctionRef<std::string(const Atom&)> name_of_symbol) {
  if (atom.is_symbol()) return name_of_symbol(atom);
  constexpr const char* names[] = {"", "", "div", "mod", "min", "max"};
  return fmt::format("{}({}, {})", names[static_cast<int>(atom.kind)], atom.a.str(name_of_symbol),
                     atom.b.str(name_of_symbol));
}

}  // namespace

Sym::Sym(int64_t constant, std::vector<Term> terms) : constant_(constant) {
  std::ranges::sort(terms, [](const Term& a, const Term& b) {
    return std::ranges::lexicographical_compare(a.factors, b.factors, {}, hash_of, hash_of);
  });
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant_ = wrapping_add(constant_, term.coefficient);
    } else if (!merged.empty() && same_factors(merged.back(), term)) {
      merged.back().coefficient = wrapping_add(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
}

Sym::Sym(const AtomPtr& atom) : Sym(0, {Term{1, {atom}}}) {}

Sym Sym::size(int id, int64_t lowest, int64_t hint) {
  return from_atom({.kind = Atom::Kind::size, .id = id, .lowest = lowest, .hint = hint});
}

Sym Sym::index(int id, const Sym& extent) { return from_atom({.kind = Atom::Kind::index, .id = id, .a = extent}); }

Sym opaque(Atom::Kind kind, const Sym& a, const Sym& b) { return from_atom({.kind = kind, .a = a, .b = b}); }

std::span<const Term> Sym::terms() const { return terms_ ? std::span<const Term>(*terms_) : std::span<const Term>(); }

int64_t Sym::evaluate(std::span<const int64_t> sizes) const {
  if (is_constant()) return constant_;
  return value_of(*this, [&](const Atom& symbol) { return sizes[symbol.id]; });
}

int64_t Sym::hint() const {
  return value_of(*this, [](const Atom& symbol) { return symbol.hint; });
}

uint64_t Sym::hash() const {
  uint64_t hash = mix(1, constant_);
  for (const Term& term : terms()) {
    hash = mix(hash, term.coefficient);
    for (const AtomPtr& factor : term.factors) hash = mix(hash, factor->hash);
  }
  return hash;
}

std::string Sym::str() const {
  return str([](const Atom& atom) { return fmt::format("{}{}", atom.kind == Atom::Kind::size ? 's' : 'i', atom.id); });
}

std::string Sym::str(FunctionRef<std::string(const Atom&)> name_of_symbol) const {
  std::string text;
  for (const Term& term : terms()) {
    if (!text.empty()) text += " + ";
    if (term.coefficient != 1) text += fmt::format("{}*", term.coefficient);
    for (const AtomPtr& factor : term.factors) text += text_of(*factor, name_of_symbol) + "*";
    text.pop_back();
  }
  if (text.empty()) return std::to_string(constant_);
  return constant_ == 0 ? text : fmt::format("{} + {}", text, constant_);
}

bool operator==(const Sym& a, const Sym& b) {
  return a.constant_ == b.constant_ && std::ranges::equal(a.terms(), b.terms(), [](const Term& x, const Term& y) {
           return x.coefficient == y.coefficient && same_factors(x, y);
         });
}

Sym operator+(const Sym& a, const Sym& b) {
  if (a.is_constant() && b.is_constant()) return wrapping_add(a.constant(), b.constant());
  if (a == 0) return b;
  if (b == 0) return a;
  std::vector<Term> terms(a.terms().begin(), a.terms().end());
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return {wrapping_add(a.constant(), b.constant()), std::move(terms)};
}

Sym operator-(const Sym& a) { return a * -1; }
Sym operator-(const Sym& a, const Sym& b) { return a + -b; }

Sym operator*(const Sym& a, const Sym& b) {
  if (a.is_constant() && b.is_constant()) return wrapping_multiply(a.constant(), b.constant());
  if (a == 1) return b;
  if (b == 1) return a;
  std::vector<Term> terms;
  for (const Term& x : a.terms()) {
    if (b.constant() != 0) terms.push_back({wrapping_multiply(x.coefficient, b.constant()), x.factors});
    for (const Term& y : b.terms()) {
      Term& product = terms.emplace_back(Term{wrapping_multiply(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(product.factors), {}, hash_of, hash_of);
    }
  }
  if (a.constant() != 0)
    for (const Term& y : b.terms()) terms.push_back({wrapping_multiply(y.coefficient, a.constant()), y.factors});
  return {wrapping_multiply(a.constant(), b.constant()), std::move(terms)};
}

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return wrapping_multiply(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

bool mentions(const Sym& expression, const Sym& symbol) {
  const uint64_t wanted = symbol.symbol().hash;
  for (const Term& term : expression.terms())
    for (const AtomPtr& factor : term.factors) {
      if (factor->hash == wanted) return true;
      if (!factor->is_symbol() && (mentions(factor->a, symbol) || mentions(factor->b, symbol))) return true;
    }
  return false;
}

std::optional<Sym> slope(const Sym& expression, const Sym& symbol) {
  const uint64_t wanted = symbol.symbol().hash;
  std::vector<Term> linear;
  std::vector<Term> others;
  for (Term term : expression.terms()) {
    const auto found = std::ranges::find(term.factors, wanted, hash_of);
    const bool has_symbol = found != term.factors.end();
    if (has_symbol) term.factors.erase(found);
    (has_symbol ? linear : others).push_back(std::move(term));
  }
  Sym step(0, std::move(linear));
  if (mentions(step, symbol) || mentions(Sym(0, std::move(others)), symbol)) return std::nullopt;
  return step;
}

}  // namespace fusee
