// Fourier transforms of one row at a time, which lies in scratch memory in its own order: a vector of real parts and
// then their imaginary parts. It is the four-step algorithm on a matrix that is one vector wide. The lanes are
// transformed, multiplied by twiddle factors and transposed in squares, and a last pass combines them.

#include "graph/fft.h"
#include "kernel/cpu/fft/complex_values.h"
#include "kernel/cpu/fft/fft.h"
#include "kernel/cpu/fft/stockham.h"
#include "kernel/cpu/templates.h"
#include "kernel/cpu/transpose.h"

namespace fusee::kernel {
namespace {

Value deinterleaved(Value pairs) {
  const int half = pairs.lanes() / 2;
  std::vector<int> picks;
  for (int lane = 0; lane < pairs.lanes(); ++lane) picks.push_back(lane % half * 2 + lane / half);
  return shuffle(pairs, pairs, std::move(picks));
}

class SpreadTransformer {
 public:
  SpreadTransformer(Emitter& out, bool is_interleaved)
      : out_(out),
        anchor_(*out.group.anchor),
        vector_{anchor_.type.dtype, out.target.lanes(anchor_.type.dtype)},
        lanes_(vector_.lanes),
        dim_(anchor_.dim()),
        length_(complex_length(anchor_.kind(), anchor_.size()).constant()),
        vectors_(length_ / lanes_),
        squares_(vectors_ / lanes_),
        is_interleaved_(is_interleaved) {}

  void emit() {
    Shape rows = anchor_.operands[0]->sizes();
    rows[dim_] = 1;
    const int64_t per_task = std::max<int64_t>(pick_task_length(out_.group, elements_per_task) / (2 * length_), 1);
    const Sym task = out_.task_in({ceil_div(product(rows), per_task)})[0];
    const Signals signals{.current = elements(vectors_ + 1),
                          .spare = elements(vectors_ + 1),
                          .length = vectors_,
                          .inverse = anchor_.is_inverse(),
                          .table = out_.scratch(vector_.dtype, 2 * vectors_)};
    coarse_twiddles_ = elements(squares_);
    fine_twiddles_ = elements(lanes_);
    out_.once_per(0, [&] { fill_tables(signals.table); });
    out_.loop(piece(task, per_task, product(rows)), [&](const Sym& row) {
      row_ = out_.place_in(rows, out_.value_of(row));
      transform_row(signals);
    });
  }

 private:
  Buffer elements(int64_t count) { return out_.scratch(vector_.dtype, count * 2 * lanes_); }
  Value element(const Buffer& buffer, const Sym& number) { return out_.address(buffer, number * (2 * lanes_)); }
  Sym offset_of_part(const Sym& position, const Sym& part) const {
    return (position / lanes_ * 2 + part) * lanes_ + position % lanes_;
  }

  /// A power of the root whose order is the signal's length, which for a real one is twice `length_`.
  Complex root(const Sym& exponent) {
    const auto part = [&](int from_end) {
      return splat(out_.evaluate(anchor_.operands.end()[-from_end], {exponent, 0}), out_.lanes());
    };
    return {part(2), part(1)};
  }

  /// Lane `l` of element `e` has the twiddle factor `e * l`. Two short tables give that as a product.
  void fill_tables(const Buffer& table) {
    const Sym step = anchor_.size() / length_;
    out_.loop(whole(vectors_),
              [&](const Sym& k) { store_complex(out_.address(table, 2 * k), root(k * lanes_ * step)); });
    const auto fill = [&](const Buffer& twiddles, int64_t count, const Sym& spacing) {
      out_.loop(whole(count), [&](const Sym& number) {
        const Value place = element(twiddles, number);
        out_.one_vector(0, whole(lanes_), lanes_,
                        [&](const Sym& lane) { store_complex(place, root(number * spacing * lane)); });
      });
    };
    fill(coarse_twiddles_, squares_, step * lanes_);
    fill(fine_twiddles_, lanes_, step);
  }

  void transform_row(Signals signals) {
    load_row(signals.current);
    if (anchor_.kind() == "c2r") untangle_row(signals);
    transform(out_, signals);
    twiddle_and_transpose(signals);
    transform_columns(out_, signals, lanes_);
    if (anchor_.kind() == "r2c") untangle_row(signals);
    store_row(signals.current);
  }

  Index index_of(const Sym& position) const {
    Index index = row_;
    index[dim_] = position;
    return index;
  }

  void load_row(const Buffer& work) {
    const Range positions = whole(anchor_.operands[0]->sizes()[dim_]);
    if (anchor_.kind() == "r2c")
      return out_.vector_loop(positions, 2 * lanes_, [&](const Sym& position) {
        const Value samples = out_.evaluate(anchor_.operands[0], index_of(position));
        out_.write(work, position, deinterleaved(splat(samples, 2 * lanes_)));
      });
    for_each_vector(positions, lanes_, [&](const Sym& position) {
      for (int part : {0, 1})
        out_.write_padded(work, offset_of_part(position, part),
                          out_.evaluate(anchor_.operands[part], index_of(position)));
    });
  }

  void store_row(const Buffer& work) {
    const auto store_part = [&](const Sym& position, const Sym& part, Value value) {
      Index index = index_of(position);
      index.push_back(part);
      out_.store_anchor(index, value);
    };
    const Sym& count = anchor_.sizes()[dim_];
    const bool gives_reals = anchor_.kind() == "c2r";
    if (!gives_reals && !is_interleaved_)
      return for_each_vector(whole(count), lanes_, [&](const Sym& position) {
        for (int part : {0, 1}) store_part(position, part, out_.read(work, offset_of_part(position, part)));
      });
    for_each_vector(whole(gives_reals ? count : 2 * count), 2 * lanes_, [&](const Sym& place) {
      const Complex z = load_complex(out_.first_address(work, place), vector_);
      const Value pairs = interleaved(z.re, z.im);
      gives_reals ? out_.store_anchor(index_of(place), pairs) : store_part(place / 2, place % 2, pairs);
    });
  }

  /// Half of a real signal's spectrum ends in a single frequency, for which the others should not need masks.
  void for_each_vector(const Range& range, int lanes, Loops::Body body) {
    const Sym whole_vectors = range.end / lanes;
    out_.vector_loop({0, whole_vectors * lanes, range.extent}, lanes, body);
    if (range.end % lanes != 0) out_.one_vector(whole_vectors, range, lanes, body);
  }

  void twiddle_and_transpose(Signals& signals) {
    out_.loop(whole(squares_), [&](const Sym& square) {
      const Complex coarse = load_complex(element(coarse_twiddles_, square), vector_);
      out_.loop(whole(lanes_), [&](const Sym& row) {
        const Value place = element(signals.current, square * lanes_ + row);
        store_complex(place,
                      load_complex(place, vector_) * (coarse * load_complex(element(fine_twiddles_, row), vector_)));
      });
      for (int part : {0, 1})
        transpose(out_, {signals.current, (square * lanes_ * 2 + part) * lanes_, 2 * lanes_},
                  {signals.spare, (square * 2 + part) * lanes_, squares_ * 2 * lanes_}, lanes_, lanes_);
    });
    std::swap(signals.current, signals.spare);
  }

  /// As `untangle`, but with the frequencies along the lanes.
  void untangle_row(Signals& signals) {
    const Complex first = load_complex(signals.current.base, vector_);
    const Value zero = first.re.like(0);
    if (signals.inverse) {
      for (int64_t end : {int64_t{0}, length_}) out_.write(signals.current, offset_of_part(end, 1), zero);
    } else {
      store_complex(element(signals.current, vectors_), first);
      store_complex(element(signals.spare, vectors_), {first.re - first.im, splat(zero, lanes_)});
    }
    std::vector<int> mirroring{0};
    for (int lane = 1; lane < lanes_; ++lane) mirroring.push_back(2 * lanes_ - lane);
    out_.loop(whole(vectors_), [&](const Sym& number) {
      const Complex high = load_complex(element(signals.current, vectors_ - number), vector_);
      const Complex low = load_complex(element(signals.current, vectors_ - 1 - number), vector_);
      const Complex behind{shuffle(high.re, low.re, mirroring), shuffle(high.im, low.im, mirroring)};
      const Complex ahead = load_complex(element(signals.current, number), vector_);
      const Value place = element(signals.spare, number);
      out_.one_vector(number, whole(length_), lanes_, [&](const Sym& k) {
        const auto [even, odd] = even_and_odd(ahead, behind, root(k), signals.inverse);
        store_complex(place, even + odd);
      });
    });
    std::swap(signals.current, signals.spare);
  }

  Emitter& out_;
  const Node& anchor_;
  const ValueType vector_;
  const int lanes_;
  const int dim_;
  /// A row's complex numbers, its vectors of them, and its squares of those.
  const int64_t length_;
  const int64_t vectors_;
  const int64_t squares_;
  const bool is_interleaved_;
  Buffer coarse_twiddles_;
  Buffer fine_twiddles_;
  Index row_;
};

}  // namespace

void emit_spread_fft(Emitter& out, bool is_interleaved) { SpreadTransformer(out, is_interleaved).emit(); }

}  // namespace fusee::kernel
