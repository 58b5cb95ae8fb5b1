// The CPU's kernel keeps its rows in level 2, one in each lane unless their length suits the vectors. So a long row, or
// one of too few, is folded into a matrix whose columns and then rows are transformed: the four-step algorithm. A
// length with a large prime factor, or a long one that varies, becomes a convolution of a better length: Bluestein's
// algorithm.

#include "passes/lower/lower_fft.h"

#include <algorithm>
#include <bit>

#include "dispatch/complex_tensors.h"
#include "dispatch/trace.h"
#include "graph/fft.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/complex/parts.h"
#include "ops/complex/transforms.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// A prime factor costs in proportion to its size. From about here on, Bluestein's two transforms cost less.
constexpr int64_t largest_direct_prime = 97;
/// A shorter row would not fill the lanes of both steps.
constexpr int64_t shortest_split_row = 128;
/// A longer row that is the only one is worth sharing among threads.
constexpr int64_t longest_single_task = 16384;
constexpr int64_t longest_gpu_sum = 16;
/// Larger tables are computed at each call, and not kept in the program.
constexpr int64_t most_constant_roots = 1 << 17;

int64_t largest_factor(int64_t number) {
  while (smallest_factor(number) != number) number /= smallest_factor(number);
  return number;
}

bool factors_well(const Sym& length) {
  return length.is_constant() && largest_factor(length.constant()) <= largest_direct_prime;
}

/// The first length from `least` on that is a power of two times one of a few small odd numbers.
int64_t fast_length(int64_t least) {
  const auto from = [&](int64_t odd) { return odd * std::bit_ceil<uint64_t>((least + odd - 1) / odd); };
  return static_cast<int64_t>(std::min({from(1), from(3), from(5), from(9), from(15)}));
}

Tensor each_part(const Tensor& z, FunctionRef<Tensor(const Tensor&)> change) {
  const Parts parts = parts_of(z);
  return joined({change(parts.re), change(parts.im)});
}

/// `count` elements from `first` downwards.
Tensor backwards(const Tensor& x, int dim, const Sym& first, const Sym& count) {
  return slice(x, dim, first, count, -1);
}

class Lowering {
 public:
  Lowering(const Target& target, DType dtype, int dim) : target_(target), dtype_(dtype), dim_(dim) {}

  Tensor complex_to_complex(const Tensor& z, bool inverse) const {
    const Sym& length = z.size(dim_);
    if (length == 1) return z;
    if (is_direct(length, z)) return directly(z, inverse);
    if (!factors_well(length)) return bluestein(z, length, inverse);
    return four_step(z, length.constant() / columns_for(length.constant()), inverse);
  }

  Tensor real_to_complex(const Tensor& x) const {
    const Sym& length = x.size(dim_);
    const Sym half = complex_length("r2c", length);
    if (!target_.is_gpu() && is_direct(half, x))
      return from_pairs(kernel("r2c", {x}, length, false), complex_type(dtype_));
    if (half == length) {
      const Tensor z = joined(parts_of(x));
      const Sym count = length / 2 + 1;
      const bool convolves = !is_direct(length, z) && !factors_well(length);
      return with_real_ends(
          convolves ? bluestein(z, count, false) : slice(complex_to_complex(z, false), dim_, 0, count), length);
    }
    const Tensor z = complex_to_complex(joined({slice(x, dim_, 0, half, 2), slice(x, dim_, 1, half, 2)}), false);
    const Tensor ahead = each_part(z, [&](const Tensor& v) { return concat({v, slice(v, dim_, 0, 1)}, dim_); });
    const Tensor behind = each_part(
        z, [&](const Tensor& v) { return concat({slice(v, dim_, 0, 1), backwards(v, dim_, half - 1, half)}, dim_); });
    const Parts twice = untangled(ahead, behind, length, false);
    return with_real_ends(joined({twice.re * 0.5, twice.im * 0.5}), length);
  }

  Tensor complex_to_real(const Parts& given, const Sym& length) const {
    const Sym half = complex_length("c2r", length);
    if (!target_.is_gpu() && is_direct(half, given.re)) return kernel("c2r", {given.re, given.im}, length, true);
    const auto spectrum = [&](const Sym& first, const Sym& count, int step) {
      const auto part = [&](const Tensor& v) { return slice(v, dim_, first, count, step); };
      return joined({part(given.re), where(part(is_real_frequency(given.re, length)), 0, part(given.im))});
    };
    if (half == length)
      return parts_of(complex_to_complex(mirrored_spectrum(spectrum(0, length / 2 + 1, 1), {dim_}, length), true)).re;
    const Tensor pairs = as_pairs(
        complex_to_complex(joined(untangled(spectrum(0, half, 1), spectrum(half, half, -1), length, true)), true));
    // The parts are the even and the odd samples, so the kernel should interleave them.
    if (Node* last = viewed(pairs.node); last->op == Prim::fft) last->layout.order = all_dims(last->rank());
    Dims order = all_dims(pairs.rank());
    std::rotate(order.begin() + dim_ + 1, order.end() - 1, order.end());
    return reshape(permute(pairs, order), with_size(given.re.sizes(), dim_, length));
  }

 private:
  /// Whether `length` complex numbers of each of `x`'s rows are transformed in one step.
  bool is_direct(const Sym& length, const Tensor& x) const {
    if (!length.is_constant()) return length.hint() <= longest_varying_fft;
    const int64_t count = length.constant();
    if (!factors_well(length)) return false;
    if (largest_factor(count) == count) return true;
    if (target_.is_gpu()) return count <= longest_gpu_sum;
    const int64_t rows = product(with_size(x.sizes(), dim_, 1)).hint();
    if (can_spread(length) && product(std::span(x.sizes()).subspan(dim_ + 1)) == 1)
      return rows > 1 || count <= longest_single_task;
    return count <= longest_row_in_a_lane(target_) && (count < shortest_split_row || 2 * rows >= target_.lanes(dtype_));
  }

  /// The divisor that leaves the fewest lanes idle in both steps, and among those the one nearest to the square root.
  int64_t columns_for(int64_t length) const {
    const auto cost = [&](int64_t columns) {
      const int64_t lanes = target_.is_gpu() ? 1 : target_.lanes(dtype_);
      const int64_t rows = length / columns;
      return std::pair(round_up(columns, lanes).constant() * rows + round_up(rows, lanes).constant() * columns, rows);
    };
    int64_t best = smallest_factor(length);
    for (int64_t columns = best; columns * columns <= length; ++columns)
      if (length % columns == 0 && (cost(columns) < cost(best) || 16 * best * best < length)) best = columns;
    return best;
  }

  /// `root_of_unity(exponent(i, j), order)` for each place of a matrix. No exponent reaches `bound`.
  template <class Exponent>
  Parts roots(const Sym& rows, const Sym& columns, Exponent exponent, const Sym& bound, const Sym& order,
              bool inverse) const {
    const Shape sizes{rows, columns};
    if (order.is_constant() && proves_at_most(product(sizes), most_constant_roots)) {
      std::vector<double> parts[2];
      for (int64_t i = 0; i < rows.constant(); ++i)
        for (int64_t j = 0; j < columns.constant(); ++j) {
          const std::complex<double> root = root_of_unity(exponent(i, j), order.constant(), inverse);
          parts[0].push_back(root.real());
          parts[1].push_back(root.imag());
        }
      return {constant(parts[0], sizes), constant(parts[1], sizes)};
    }
    Tensor steps = exponent(positions(sizes, 0), positions(sizes, 1));
    if (!proves_at_most(bound, order)) steps = elementwise(Prim::rem, steps, order);
    // A GPU may lack f64. Angles around 0 keep more of their digits.
    const DType exact = target_.is_gpu() ? dtype_ : DType::f64;
    const Tensor turns = cast(where(less(order / 2, steps), steps - order, steps), exact) / order;
    const Tensor angle = turns * ((inverse ? 2 : -2) * std::numbers::pi);
    return {cast(libm("cos", angle), dtype_), cast(libm("sin", angle), dtype_)};
  }

  Tensor constant(const std::vector<double>& values, const Shape& sizes) const {
    const auto bytes_of = [](const auto& all) {
      return std::string(reinterpret_cast<const char*>(all.data()), std::span(all).size_bytes());
    };
    return call_primitive(
        Prim::constant, {},
        {dtype_, sizes,
         dtype_ == DType::f64 ? bytes_of(values) : bytes_of(std::vector<float>(values.begin(), values.end()))});
  }

  /// The first `count` powers of the root, as a column.
  Parts powers(const Sym& count, const Sym& order, bool inverse) const {
    return roots(count, 1, [](const auto& i, const auto&) { return i; }, 0, order, inverse);
  }

  Tensor products(const Sym& rows, const Sym& columns, const Sym& order, bool inverse) const {
    return joined(roots(rows, columns, std::multiplies(), rows * columns, order, inverse));
  }

  /// A column, placed to broadcast against `like`.
  Tensor along(const Parts& column, const Tensor& like) const {
    return placed_at(squeeze(joined(column), {1}), dim_, like.rank());
  }

  Tensor kernel(const std::string& kind, Tensors operands, const Sym& length, bool inverse) const {
    const Parts table = powers(length, length, inverse);
    operands.insert(operands.end(), {table.re, table.im});
    return call_primitive(Prim::fft, std::move(operands), {Sym(dim_), length, inverse, kind});
  }

  Tensor directly(const Tensor& z, bool inverse) const {
    const Sym& length = z.size(dim_);
    if (target_.is_gpu()) {
      const Tensor matrix = placed_at(products(length, length, length, inverse), dim_, z.rank() + 1);
      return squeeze(reduce(unsqueeze(z, dim_ + 1) * matrix, {dim_}, "sum"), {dim_});
    }
    const Parts parts = parts_of(z);
    return from_pairs(kernel("c2c", {parts.re, parts.im}, length, inverse), z.dtype());
  }

  Tensor four_step(const Tensor& z, const Sym& rows, bool inverse) const {
    const Sym columns = z.size(dim_) / rows;
    Shape folded = with_size(z.sizes(), dim_, columns);
    folded.insert(folded.begin() + dim_, rows);
    const Tensor twiddled = complex_to_complex(reshape(z, folded), inverse) *
                            placed_at(products(rows, columns, z.size(dim_), inverse), dim_, z.rank() + 1);
    const Tensor turned = transpose(twiddled, dim_, dim_ + 1);
    return reshape(columns.is_constant() ? complex_to_complex(turned, inverse) : directly(turned, inverse), z.sizes());
  }

  /// With `jk = (j² + k² - (k - j)²) / 2`, the transform is a convolution between two products by a chirp.
  /// It gives the first `count` frequencies.
  Tensor bluestein(const Tensor& z, const Sym& count, bool inverse) const {
    const Sym& length = z.size(dim_);
    // A length that varies is padded to a matrix with a fixed height, whose width then has only small factors.
    constexpr int64_t width_step = 16;
    const int64_t height = std::clamp<int64_t>(std::bit_floor<uint64_t>(length.hint() / 64), 64, 1024);
    const Sym padded = length.is_constant() ? fast_length((length + count).constant() - 1)
                                            : round_up(length + count, height * width_step);
    const auto transformed = [&](const Tensor& v, bool back) {
      return length.is_constant() ? complex_to_complex(v, back) : four_step(v, height, back);
    };
    const auto square = [](const auto& i, const auto&) { return i * i; };
    const Tensor chirp = along(roots(length, 1, square, length * length, 2 * length, inverse), z);
    const Tensor filter = each_part(conjugate(chirp), [&](const Tensor& v) {
      const Tensor gap = full({dtype_, with_size(v.sizes(), dim_, padded - length - count + 1)}, 0);
      return concat({slice(v, dim_, 0, count), gap, backwards(v, dim_, length - 1, length - 1)}, dim_) / padded;
    });
    const Tensor signal = each_part(z * chirp, [&](const Tensor& v) {
      return slice_scatter(full({dtype_, with_size(v.sizes(), dim_, padded)}, 0), v, dim_, 0);
    });
    const Tensor convolved = transformed(transformed(signal, false) * transformed(filter, false), true);
    return slice(convolved, dim_, 0, count) * slice(chirp, dim_, 0, count);
  }

  /// Takes the spectrum of a real signal's even and odd samples to twice the signal's own, or that back to twice the
  /// former. `behind` has frequency `length / 2 - k` where `ahead` has `k`.
  Parts untangled(const Tensor& ahead, const Tensor& behind, const Sym& length, bool inverse) const {
    const Parts a = parts_of(ahead);
    const Parts b = parts_of(conjugate(behind));
    const Parts even = a + b;
    const Parts odd = (a - b) * parts_of(along(powers(ahead.size(dim_), length, inverse), ahead));
    return inverse ? Parts{even.re - odd.im, even.im + odd.re} : Parts{even.re + odd.im, even.im - odd.re};
  }

  /// A real signal's spectrum is real at frequency 0, and at half of an even length.
  Tensor is_real_frequency(const Tensor& like, const Sym& length) const {
    const Tensor frequency = placed_at(iota(like.size(dim_)), dim_, like.rank());
    return equal(frequency, 0) | equal(frequency * 2, length);
  }

  /// Exactly so, since a tiny negative part would turn the phase from pi to -pi.
  Tensor with_real_ends(const Tensor& spectrum, const Sym& length) const {
    const Parts z = parts_of(spectrum);
    return joined({z.re, where(is_real_frequency(z.re, length), 0, z.im)});
  }

  const Target& target_;
  DType dtype_;
  int dim_;
};

bool lacks_table(const Node& node) { return node.op == Prim::fft && node.operands.size() <= 2; }

}  // namespace

int lower_fft(Graph& graph, const Target& target) {
  const TraceScope trace(graph);
  const int rewrites = rewrite(graph, [&](Node& node) -> Node* {
    if (!lacks_table(node)) return nullptr;
    if (product(node.sizes()) == 0) return graph.full(node.type, 0);
    const Lowering lowering(target, node.type.dtype, node.dim());
    const Parts operand{traced_tensor(node.operands[0]), traced_tensor(node.operands.back())};
    if (node.kind() == "r2c") return lowering.real_to_complex(operand.re).node;
    if (node.kind() == "c2r") return lowering.complex_to_real(operand, node.size()).node;
    return lowering.complex_to_complex(joined(operand), node.is_inverse()).node;
  });
  std::erase_if(graph.nodes, [](const auto& node) { return lacks_table(*node); });
  return rewrites;
}

}  // namespace fusee
