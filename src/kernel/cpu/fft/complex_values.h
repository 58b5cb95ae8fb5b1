#pragma once

#include "kernel/ir/builder.h"

namespace fusee::kernel {

inline Value negated(Value x) { return arithmetic(Prim::neg, x); }

struct Complex {
  Value re;
  Value im;

  Complex operator+(const Complex& b) const { return {re + b.re, im + b.im}; }
  Complex operator-(const Complex& b) const { return {re - b.re, im - b.im}; }
  Complex operator*(const Complex& b) const { return {fma(re, b.re, negated(im * b.im)), fma(re, b.im, im * b.re)}; }
  Complex operator*(Value factor) const { return {re * factor, im * factor}; }
  Complex plus_multiple(const Complex& b, Value factor) const { return {fma(b.re, factor, re), fma(b.im, factor, im)}; }
  Complex times_i() const { return {negated(im), re}; }
  Complex conjugate() const { return {re, negated(im)}; }
};

/// The imaginary parts follow the real ones.
inline Complex load_complex(Value place, ValueType part) {
  return {load(place, part), load(advance(place, part.lanes * byte_size(part.dtype)), part)};
}

inline void store_complex(Value place, const Complex& z) {
  store(place, z.re);
  store(advance(place, z.re.lanes() * byte_size(z.re.dtype())), z.im);
}

inline Value interleaved(Value a, Value b) {
  std::vector<int> picks;
  for (int lane = 0; lane < 2 * a.lanes(); ++lane) picks.push_back(lane % 2 * a.lanes() + lane / 2);
  return shuffle(a, b, std::move(picks));
}

/// The halves of `untangle`'s sum, from frequencies `k` and `length - k` and the `k`-th root.
inline std::pair<Complex, Complex> even_and_odd(const Complex& ahead, const Complex& behind, const Complex& root,
                                                bool inverse) {
  const Complex sum = ahead + behind.conjugate();
  const Complex difference = ahead - behind.conjugate();
  if (inverse) return {sum, (difference * root).times_i()};
  return {sum * root.re.like(0.5), (difference * (root * root.re.like(-0.5))).times_i()};
}

}  // namespace fusee::kernel
