#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/function_ref.h"

namespace fusee {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

/// A coefficient times a product of atoms, which are sorted by hash.
struct Term {
  int64_t coefficient;
  std::vector<AtomPtr> factors;
};

/// A symbolic integer: a polynomial in canonical form, so that equal expressions compare equal.
/// Tensor sizes and the index arithmetic of kernels are both of this type.
class Sym {
 public:
  Sym(int64_t value = 0) : constant_(value) {}
  Sym(int64_t constant, std::vector<Term> terms);
  explicit Sym(const AtomPtr& atom);

  /// A size that is known at call time: at least `lowest`, and `hint` in the example that was traced.
  static Sym size(int id, int64_t lowest, int64_t hint);
  /// A position inside a kernel, in [0, extent).
  static Sym index(int id, const Sym& extent);

  bool is_constant() const { return terms_ == nullptr; }
  /// The constant term, which is the whole value if `is_constant()`.
  int64_t constant() const { return constant_; }
  std::span<const Term> terms() const;
  /// Only for a lone size or index.
  const Atom& symbol() const { return *terms()[0].factors[0]; }

  /// The value, given that of each size by its id.
  int64_t evaluate(std::span<const int64_t> sizes) const;
  /// The value in the traced example.
  int64_t hint() const;
  uint64_t hash() const;
  std::string str() const;
  std::string str(FunctionRef<std::string(const Atom&)> name_of_symbol) const;

  /// Whether both are the same expression. Different expressions may still have equal values.
  friend bool operator==(const Sym& a, const Sym& b);

 private:
  int64_t constant_;
  std::shared_ptr<const std::vector<Term>> terms_;
};

/// What a polynomial cannot see into.
struct Atom {
  enum class Kind : uint8_t { size, index, floordiv, mod, min, max };

  Kind kind;
  int id = 0;
  int64_t lowest = 0;
  int64_t hint = 0;
  Sym a;  ///< The first operand, or an index's extent.
  Sym b;
  uint64_t hash = 0;
  bool has_index = false;

  bool is_symbol() const { return kind == Kind::size || kind == Kind::index; }
};

/// The atom for an operation, with no attempt to simplify it.
Sym opaque(Atom::Kind kind, const Sym& a, const Sym& b);

Sym operator+(const Sym& a, const Sym& b);
Sym operator-(const Sym& a, const Sym& b);
Sym operator-(const Sym& a);
Sym operator*(const Sym& a, const Sym& b);

/// Division rounds down, and expects a positive divisor. A divisor of zero gives zero, as empty tensors need.
Sym operator/(const Sym& a, const Sym& b);
Sym operator%(const Sym& a, const Sym& b);
Sym min(const Sym& a, const Sym& b);
Sym max(const Sym& a, const Sym& b);
inline Sym ceil_div(const Sym& a, const Sym& b) { return (a + b - 1) / b; }
inline Sym round_up(const Sym& a, const Sym& b) { return ceil_div(a, b) * b; }

int64_t floor_divide(int64_t a, int64_t b);

/// Proofs from the ranges of the symbols. False means "not proved".
bool proves_at_most(const Sym& a, const Sym& b);
inline bool proves_within(const Sym& a, const Sym& extent) {
  return proves_at_most(0, a) && proves_at_most(a + 1, extent);
}
bool proves_multiple(const Sym& a, int64_t of);

/// Replaces the symbols for which `replacement` returns a value, and simplifies again.
Sym substitute(const Sym& expression, FunctionRef<std::optional<Sym>(const Atom&)> replacement);

/// Rewrites `a / b * b + a % b` as `a`: a position that was split into dimensions which turn out to be contiguous.
Sym recombine(const Sym& expression);

/// Whether the lone `symbol` occurs anywhere in `expression`.
bool mentions(const Sym& expression, const Sym& symbol);

/// By how much `expression` grows with each step of the lone `symbol`, if that is the same for every step.
std::optional<Sym> slope(const Sym& expression, const Sym& symbol);

}  // namespace fusee
