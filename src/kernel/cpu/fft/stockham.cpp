#include "kernel/cpu/fft/stockham.h"

#include <fmt/core.h>

#include <algorithm>

#include "graph/fft.h"
#include "kernel/cpu/fft/complex_values.h"

namespace fusee::kernel {
namespace {

/// Larger primes share one pass with loops in place of a butterfly.
constexpr int64_t largest_unrolled_prime = 7;

struct ComplexVariable {
  explicit ComplexVariable(const Complex& initial) : re(initial.re), im(initial.im) {}
  Complex get() const { return {re.get(), im.get()}; }
  void set(const Complex& z) const {
    re.set(z.re);
    im.set(z.im);
  }

  Variable re;
  Variable im;
};

Complex rotated(Complex z, int64_t exponent, int64_t order, bool inverse) {
  const std::complex<double> root = root_of_unity(exponent, order, inverse);
  if (4 * exponent % order != 0) return z * Complex{z.re.like(root.real()), z.re.like(root.imag())};
  if (root.real() < 0 || root.imag() < 0) z = {negated(z.re), negated(z.im)};
  return root.imag() != 0 ? z.times_i() : z;
}

/// Outputs `j` and `radix - j` share their products, since their roots are conjugate.
std::vector<Complex> odd_butterfly(const std::vector<Complex>& x, bool inverse) {
  const int radix = static_cast<int>(x.size());
  std::vector<Complex> y(radix, x[0]);
  for (int j = 1; j <= radix / 2; ++j) {
    y[0] = y[0] + (x[j] + x[radix - j]);
    Complex even = x[0];
    Complex odd;
    for (int t = 1; t <= radix / 2; ++t) {
      const std::complex<double> root = root_of_unity(int64_t{j} * t, radix, inverse);
      const Value sine = even.re.like(root.imag());
      even = even.plus_multiple(x[t] + x[radix - t], even.re.like(root.real()));
      odd = t == 1 ? (x[t] - x[radix - t]) * sine : odd.plus_multiple(x[t] - x[radix - t], sine);
    }
    y[j] = even + odd.times_i();
    y[radix - j] = even - odd.times_i();
  }
  return y;
}

/// A whole transform in registers, by Cooley and Tukey's recursion.
std::vector<Complex> butterfly(const std::vector<Complex>& x, bool inverse) {
  const int64_t radix = std::ssize(x);
  if (radix == 2) return {x[0] + x[1], x[0] - x[1]};
  const int64_t groups = radix % 4 == 0 && radix > 4 ? 4 : smallest_factor(radix);
  if (groups == radix) return odd_butterfly(x, inverse);
  std::vector<std::vector<Complex>> spectra(groups);
  for (int64_t i = 0; i < radix; ++i) spectra[i % groups].push_back(x[i]);
  for (std::vector<Complex>& group : spectra) group = butterfly(group, inverse);
  std::vector<Complex> y(radix);
  for (int64_t k = 0; k < radix / groups; ++k) {
    std::vector<Complex> column;
    for (int64_t i = 0; i < groups; ++i) column.push_back(rotated(spectra[i][k], i * k, radix, inverse));
    column = butterfly(column, inverse);
    for (int64_t i = 0; i < groups; ++i) y[k + i * radix / groups] = column[i];
  }
  return y;
}

/// One pass, as a subroutine. It cuts each of `stride` interleaved signals into `radix` signals of `count` elements.
class Pass {
 public:
  Pass(Builder& out, ValueType vector)
      : out_(out),
        vector_(vector),
        from_(out.parameter(pointer_type)),
        to_(out.parameter(pointer_type)),
        table_(out.parameter(pointer_type)),
        radix_(out.parameter()),
        count_(out.parameter()),
        stride_(out.parameter()),
        root_bytes_(out.parameter() * stride_),
        element_bytes_(out.integer(2 * byte_size(vector.dtype) * vector.lanes)),
        to_bytes_(stride_ * element_bytes_),
        from_bytes_(count_ * to_bytes_) {}

  /// The last pass has only twiddle factors of 1.
  void emit_unrolled(int64_t radix, bool inverse, bool is_last) const {
    for_each_butterfly([&](Value from, Value to, Value twiddle_bytes) {
      std::vector<Complex> x;
      for (int64_t j = 0; j < radix; ++j)
        x.push_back(load_complex(std::exchange(from, advance(from, from_bytes_)), vector_));
      Value root = table_;
      for (const Complex& y : butterfly(x, inverse)) {
        store_complex(to, is_last || root.id == table_.id ? y : y * load_root(root));
        to = advance(to, to_bytes_);
        root = advance(root, twiddle_bytes);
      }
    });
  }

  /// `odd_butterfly` in loops. It overwrites its operands with their sums and differences.
  void emit_any_odd() const {
    const Value one = out_.integer(1);
    const Value end = quotient(radix_, out_.integer(2)) + one;
    for_each_butterfly([&](Value from, Value to, Value twiddle_bytes) {
      const auto at = [&](Value j) { return advance(from, j * from_bytes_); };
      const auto give = [&](Value j, const Complex& y) {
        store_complex(advance(to, j * to_bytes_), y * load_root(advance(table_, j * twiddle_bytes)));
      };
      const Complex first = load_complex(from, vector_);
      const ComplexVariable total(first);
      out_.repeat(one, end, [&](Value t) {
        const Complex a = load_complex(at(t), vector_);
        const Complex b = load_complex(at(radix_ - t), vector_);
        store_complex(at(t), a + b);
        store_complex(at(radix_ - t), a - b);
        total.set(total.get() + (a + b));
      });
      store_complex(to, total.get());
      const Value zero = splat(first.re.like(0), vector_.lanes);
      out_.repeat(one, end, [&](Value j) {
        const ComplexVariable even(first);
        const ComplexVariable odd({zero, zero});
        const Variable exponent(j);
        out_.repeat(one, end, [&](Value t) {
          const Complex root = load_root(advance(table_, exponent.get() * (count_ * root_bytes_)));
          even.set(even.get().plus_multiple(load_complex(at(t), vector_), root.re));
          odd.set(odd.get().plus_multiple(load_complex(at(radix_ - t), vector_), root.im));
          const Value next = exponent.get() + j;
          exponent.set(select(next < radix_, next, next - radix_));
        });
        give(j, even.get() + odd.get().times_i());
        give(radix_ - j, even.get() - odd.get().times_i());
      });
    });
  }

 private:
  Complex load_root(Value place) const { return load_complex(place, {vector_.dtype}); }

  void for_each_butterfly(FunctionRef<void(Value from, Value to, Value twiddle_bytes)> body) const {
    out_.repeat(out_.integer(0), count_, [&](Value position) {
      out_.repeat(out_.integer(0), stride_, [&](Value signal) {
        const Value within = signal * element_bytes_;
        body(advance(from_, position * to_bytes_ + within), advance(to_, position * radix_ * to_bytes_ + within),
             position * root_bytes_);
      });
    });
  }

  Builder& out_;
  // The parameters are declared in their order.
  ValueType vector_;
  Value from_, to_, table_, radix_, count_, stride_;
  /// In the table, from one power of this pass's root to the next.
  Value root_bytes_;
  Value element_bytes_;
  /// From one of a butterfly's results to the next, and from one of its operands to the next.
  Value to_bytes_, from_bytes_;
};

ValueType vector_of(const Emitter& out, const Signals& signals) {
  return {signals.current.dtype, out.target.lanes(signals.current.dtype)};
}

/// `unrolled` is the radix, or 0 for any odd one.
void call_pass(Emitter& out, const Signals& signals, int64_t unrolled, bool is_last, Value radix, Value count,
               Value stride) {
  const ValueType vector = vector_of(out, signals);
  std::string name = fmt::format("fusee_fft_pass_{}", name_of(vector.dtype));
  if (unrolled != 0)
    name += fmt::format("_{}{}{}", unrolled, signals.inverse ? "_inverse" : "", is_last ? "_last" : "");
  const auto build = [&](Builder& own) {
    const Pass pass(own, vector);
    unrolled != 0 ? pass.emit_unrolled(unrolled, signals.inverse, is_last) : pass.emit_any_odd();
  };
  out.call_subroutine(name, build,
                      {signals.current.base, signals.spare.base, signals.table.base, radix, count, stride,
                       out.integer(2 * byte_size(vector.dtype) * signals.table_step)});
}

/// The fewest radices, of which none is above `largest` unless it is prime, and among those the most even ones.
std::vector<int64_t> radices_for(int64_t length, int64_t largest) {
  if (length == 1) return {};
  std::vector<int64_t> best;
  const auto consider = [&](int64_t radix) {
    std::vector<int64_t> own = radices_for(length / radix, std::min(radix, largest));
    own.insert(own.begin(), radix);
    const auto cost = [](const std::vector<int64_t>& all) { return std::pair(all.size(), std::ranges::max(all)); };
    if (best.empty() || cost(own) < cost(best)) best = std::move(own);
  };
  for (int64_t radix = 2; radix <= largest; ++radix)
    if (length % radix == 0) consider(radix);
  if (best.empty()) consider(smallest_factor(length));
  return best;
}

void transform_fixed(Emitter& out, Signals& signals) {
  // A butterfly that spills a few registers still costs less than another pass.
  const int64_t largest = out.target.vector_registers / 2;
  int64_t stride = 1;
  for (const int64_t radix : radices_for(signals.length.constant(), largest)) {
    const int64_t count = signals.length.constant() / stride / radix;
    const bool is_looped = radix > largest_unrolled_prime && smallest_factor(radix) == radix;
    call_pass(out, signals, is_looped ? 0 : radix, count == 1, out.integer(radix), out.integer(count),
              out.integer(stride));
    std::swap(signals.current, signals.spare);
    stride *= radix;
  }
}

void transform_varying(Emitter& out, Signals& signals) {
  constexpr int64_t unrolled[] = {8, 4, 2, 3, 5};
  constexpr int most_passes = 24;
  const Value length = out.value_of(signals.length);
  const Variable stride(out.integer(1));
  const Variable rest(length);
  const Variable current(signals.current.base);
  const Variable spare(signals.spare.base);
  const auto divides = [&](Value radix) { return equal(quotient(rest.get(), radix) * radix, rest.get()); };
  const auto run = [&](int64_t known, Value radix) {
    signals.current.base = current.get();
    signals.spare.base = spare.get();
    rest.set(quotient(rest.get(), radix));
    call_pass(out, signals, known, false, radix, rest.get(), stride.get());
    stride.set(stride.get() * radix);
    current.set(signals.spare.base);
    spare.set(signals.current.base);
  };
  const std::function<void(size_t)> choose = [&](size_t i) {
    if (i < std::size(unrolled)) {
      const Value radix = out.integer(unrolled[i]);
      return out.branch(divides(radix), [&] { run(unrolled[i], radix); }, [&] { choose(i + 1); });
    }
    const Variable factor(rest.get());
    const Value root = cast(arithmetic(Prim::sqrt, cast(rest.get(), DType::f64)), DType::i64);
    out.repeat(out.integer(largest_unrolled_prime), root + 1,
               [&](Value trial) { factor.set(select(divides(trial), smaller(trial, factor.get()), factor.get())); });
    run(0, factor.get());
  };
  out.repeat(out.integer(0), out.integer(most_passes),
             [&](Value) { out.branch(out.integer(1) < rest.get(), [&] { choose(0); }); });
  signals.current.base = current.get();
  signals.spare.base = spare.get();
}

Value element_at(Emitter& out, const Signals& signals, const Sym& position) {
  return out.address(signals.current, position * (2 * vector_of(out, signals).lanes));
}

}  // namespace

void transform(Emitter& out, Signals& signals) {
  signals.length.is_constant() ? transform_fixed(out, signals) : transform_varying(out, signals);
}

void transform_columns(Emitter& out, Signals& signals, int height) {
  call_pass(out, signals, height, true, out.integer(height), out.integer(1), out.value_of(signals.length / height));
  std::swap(signals.current, signals.spare);
}

void untangle(Emitter& out, const Signals& signals) {
  const ValueType vector = vector_of(out, signals);
  const Sym& length = signals.length;
  const auto at = [&](const Sym& position) { return element_at(out, signals, position); };
  const Complex first = load_complex(at(0), vector);
  if (signals.inverse) {
    const Value last = load(at(length), vector);
    store_complex(at(0), {first.re + last, first.re - last});
  } else {
    const Value zero = splat(first.re.like(0), vector.lanes);
    store_complex(at(0), {first.re + first.im, zero});
    store_complex(at(length), {first.re - first.im, zero});
  }
  out.loop({1, length / 2 + 1, length + 1}, [&](const Sym& k) {
    const Complex root = load_complex(out.address(signals.table, 2 * k), {vector.dtype});
    const auto [even, odd] =
        even_and_odd(load_complex(at(k), vector), load_complex(at(length - k), vector), root, signals.inverse);
    store_complex(at(k), even + odd);
    store_complex(at(length - k), (even - odd).conjugate());
  });
}

void mirror(Emitter& out, const Signals& signals) {
  const Sym& length = signals.length;
  out.loop({1, (length + 1) / 2, length + 1}, [&](const Sym& k) {
    store_complex(element_at(out, signals, length - k),
                  load_complex(element_at(out, signals, k), vector_of(out, signals)).conjugate());
  });
}

}  // namespace fusee::kernel
