// Fourier transforms of short rows. A task takes a vector of rows at a time, one in each lane, brings them into scratch
// memory through the prologue, transforms them there, and stores them through the epilogue. Where a row's own elements
// are the neighbours in memory, blocks are transposed on the way in or out.

#include "kernel/cpu/fft/fft.h"

#include "graph/fft.h"
#include "kernel/cpu/fft/complex_values.h"
#include "kernel/cpu/fft/stockham.h"
#include "kernel/cpu/templates.h"
#include "kernel/cpu/transpose.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

/// So many elements of each row are transposed at a time, which level 1 holds beside the rest.
constexpr int64_t block_width = 128;
/// From here on, a vector of rows is so far beyond level 1 that one row at a time is quicker.
constexpr int64_t shortest_spread_row = 512;

class Transformer {
 public:
  explicit Transformer(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        dtype_(anchor_.type.dtype),
        lanes_(out.target.lanes(dtype_)),
        dim_(anchor_.dim()),
        length_(complex_length(anchor_.kind(), anchor_.size())),
        is_halved_(length_ != anchor_.size()),
        parts_(anchor_.operands.begin(), anchor_.operands.end() - 2),
        gives_pairs_(anchor_.kind() != "c2r") {
    choose_lanes();
  }

  void emit() {
    const Shape& sizes = parts_[0]->sizes();
    if (should_spread()) return emit_spread_fft(out_, is_interleaved_);
    for (int dim = 0; dim < std::ssize(sizes); ++dim)
      if (dim != dim_) (lane_dim_ < 0 || dim == lane_dim_ ? row_dims_ : outer_dims_).push_back(dim);
    row_count_ = product(pick(sizes, row_dims_));
    Shape grid = pick(sizes, outer_dims_);
    grid.push_back(ceil_div(row_count_, lanes_));
    const Sym per_task = max(pick_task_length(out_.group, elements_per_task) / (length_ * (2 * lanes_)), 1);
    const Sym task = out_.task_in({ceil_div(product(grid), per_task)})[0];

    // Transposing writes whole blocks.
    const Sym room = (length_ + 1 + lanes_) * (2 * lanes_);
    const Signals signals{.current = out_.scratch(dtype_, room),
                          .spare = out_.scratch(dtype_, room),
                          .length = length_,
                          .inverse = anchor_.is_inverse(),
                          .table = out_.scratch(dtype_, 2 * (anchor_.size() + lanes_)),
                          .table_step = is_halved_ ? 2 : 1};
    block_ = out_.scratch(dtype_, 2 * lanes_ * block_width);
    out_.once_per(0, [&] { fill_table(signals.table); });
    out_.loop(piece(task, per_task, product(grid)), [&](const Sym& number) {
      outer_ = out_.place_in(grid, out_.value_of(number));
      vector_ = outer_.back();
      outer_.pop_back();
      transform_vector(signals);
    });
  }

 private:
  /// The lanes run along the dimension that is innermost in the result, or else in the operand. If that is the
  /// transformed one in both, they run along all the others together.
  void choose_lanes() {
    const Shape& sizes = parts_[0]->sizes();
    const Probe probe(out_, sizes, [&](Evaluator& trial, const Index& index) {
      for (const Node* part : parts_) trial.evaluate(part, index);
    });
    const auto loads_along = [&](int dim) {
      return probe.depends_on(dim) && probe.steps_at_most(dim, widest_loaded_step);
    };
    const Index index = any_index(anchor_.sizes());
    const Sym offset = recombine(out_.result_offset(index));
    is_interleaved_ = gives_pairs_ && slope(offset, index.back()) == Sym(1);
    for (int dim = 0; dim < std::ssize(sizes); ++dim) {
      if (dim == dim_ || sizes[dim] == 1 || 4 * sizes[dim].hint() < lanes_) continue;
      if (slope(offset, index[dim]) == Sym(is_interleaved_ ? 2 : 1)) {
        lane_dim_ = dim;
        stores_across_ = true;
        break;
      }
      if (loads_along(dim) && !loads_along(dim_)) lane_dim_ = dim;
    }
    loads_across_ = lane_dim_ >= 0 && (loads_along(lane_dim_) || !loads_along(dim_));
  }

  bool should_spread() const {
    if (!can_spread(length_)) return false;
    const int64_t rows = product(parts_[0]->sizes()).hint() / parts_[0]->sizes()[dim_].hint();
    return length_.constant() > longest_row_in_a_lane(out_.target) ||
           (lane_dim_ < 0 && (length_.constant() >= shortest_spread_row || rows < lanes_));
  }

  void fill_table(const Buffer& table) {
    out_.vector_loop(whole(anchor_.size()), lanes_, [&](const Sym& k) {
      const auto part = [&](int which) {
        return splat(out_.evaluate(anchor_.operands[parts_.size() + which], {k, 0}), lanes_);
      };
      store(out_.first_address(table, 2 * k), interleaved(part(0), part(1)));
    });
  }

  void transform_vector(Signals signals) {
    const bool takes_reals = parts_.size() == 1;
    const int load_step = takes_reals && is_halved_ ? 1 : 2;
    loads_across_ ? load_across(signals.current, load_step) : load_along(signals.current, load_step);
    if (takes_reals && !is_halved_) out_.loop(whole(length_), [&](const Sym& j) { clear_imaginary(signals, j); });
    if (!gives_pairs_) {
      clear_real_ends(signals);
      is_halved_ ? untangle(out_, signals) : mirror(out_, signals);
    }
    transform(out_, signals);
    if (takes_reals) is_halved_ ? untangle(out_, signals) : clear_real_ends(signals);
    const int store_step = !gives_pairs_ && is_halved_ ? 1 : 2;
    stores_across_ ? store_across(signals.current, store_step) : store_along(signals.current, store_step);
  }

  void clear_imaginary(const Signals& signals, const Sym& position) {
    store(out_.address(signals.current, (2 * position + 1) * lanes_), splat(out_.number(0, dtype_), lanes_));
  }

  /// A real signal's spectrum is real at frequency 0, and at half of an even length.
  void clear_real_ends(const Signals& signals) {
    clear_imaginary(signals, 0);
    clear_imaginary(signals, anchor_.size() / 2 * (1 - anchor_.size() % 2));
  }

  Index index_of(const Sym& row, const Sym& position) const {
    Index index(parts_[0]->rank());
    const Index within = unflatten(row, pick(parts_[0]->sizes(), row_dims_));
    for (size_t i = 0; i < row_dims_.size(); ++i) index[row_dims_[i]] = within[i];
    for (size_t i = 0; i < outer_dims_.size(); ++i) index[outer_dims_[i]] = outer_[i];
    index[dim_] = position;
    return index;
  }

  void store_result(const Sym& row, const Sym& position, const Sym& part, Value value) {
    Index index = index_of(row, position);
    if (gives_pairs_) index.push_back(part);
    out_.store_anchor(index, value);
  }

  // In the next four, the positions of a row are `step` vectors apart in `work`.

  void load_across(const Buffer& work, int step) {
    out_.one_vector(vector_, whole(row_count_), lanes_, [&](const Sym& row) {
      out_.loop(whole(parts_[0]->sizes()[dim_]), [&](const Sym& position) {
        for (int part = 0; part < std::ssize(parts_); ++part)
          out_.write_padded(work, (position * step + part - vector_) * lanes_ + row,
                            out_.evaluate(parts_[part], index_of(row, position)));
      });
    });
  }

  void load_along(const Buffer& work, int step) {
    const Range rows = piece(vector_, lanes_, row_count_);
    for_each_block(parts_[0]->sizes()[dim_], [&](const Range& columns) {
      for_each_element(rows, columns, [&](const Sym& row, const Sym& column, const Sym& offset) {
        for (int part = 0; part < std::ssize(parts_); ++part)
          out_.write(block_, part * lanes_ * block_width + offset, out_.evaluate(parts_[part], index_of(row, column)));
      });
      for (int part = 0; part < std::ssize(parts_); ++part)
        transpose(out_, {block_, part * lanes_ * block_width, block_width},
                  {work, (columns.begin * step + part) * lanes_, step * lanes_}, rows.size(), columns.size());
    });
  }

  void store_across(const Buffer& work, int step) {
    const int together = is_interleaved_ ? 2 : 1;
    out_.one_vector(vector_, whole(row_count_ * together), lanes_ * together, [&](const Sym& place) {
      out_.loop(whole(anchor_.sizes()[dim_]), [&](const Sym& position) {
        const auto values = [&](int part) {
          return load(out_.address(work, (position * step + part) * lanes_), {dtype_, lanes_});
        };
        if (is_interleaved_) return store_result(place / 2, position, place % 2, interleaved(values(0), values(1)));
        for (int part = 0; part < (gives_pairs_ ? 2 : 1); ++part) store_result(place, position, part, values(part));
      });
    });
  }

  void store_along(const Buffer& work, int step) {
    const int together = is_interleaved_ ? 2 : 1;
    const int distance = step / together * lanes_;
    for_each_block(anchor_.sizes()[dim_] * together, [&](const Range& columns) {
      out_.loop(whole(gives_pairs_ ? 2 / together : 1), [&](const Sym& part) {
        transpose(out_, {work, columns.begin * distance + part * lanes_, distance}, {block_, 0, block_width},
                  columns.size(), lanes_);
        for_each_element(piece(vector_, lanes_, row_count_), columns,
                         [&](const Sym& row, const Sym& column, const Sym& offset) {
                           store_result(row, column / together, part + column % together, out_.read(block_, offset));
                         });
      });
    });
  }

  void for_each_block(const Sym& count, FunctionRef<void(const Range&)> body) {
    out_.loop(whole(ceil_div(count, block_width)), [&](const Sym& number) { body(piece(number, block_width, count)); });
  }

  /// Visits a block row by row, in vectors, with each element's offset in it.
  void for_each_element(const Range& rows, const Range& columns,
                        FunctionRef<void(const Sym& row, const Sym& column, const Sym& offset)> body) {
    out_.loop(rows, [&](const Sym& row) {
      out_.vector_loop(columns, lanes_, [&](const Sym& column) {
        body(row, column, (row - rows.begin) * block_width + column - columns.begin);
      });
    });
  }

  Emitter& out_;
  const Node& anchor_;
  const DType dtype_;
  const int lanes_;
  const int dim_;
  /// In complex elements.
  const Sym length_;
  const bool is_halved_;
  const std::vector<Node*> parts_;
  const bool gives_pairs_;

  /// -1 if the lanes run along all dimensions but the transformed one.
  int lane_dim_ = -1;
  /// Whether the operand is read, and the result written, with the lanes across the rows.
  bool loads_across_ = false;
  bool stores_across_ = false;
  /// Whether the parts of a result are neighbours in memory.
  bool is_interleaved_ = false;

  Dims row_dims_;
  Dims outer_dims_;
  Sym row_count_;
  Buffer block_;
  /// The current rows: their place in the outer dimensions, and the number of their vector.
  Index outer_;
  Sym vector_;
};

}  // namespace

void emit_fft(Emitter& out) { Transformer(out).emit(); }

}  // namespace fusee::kernel
