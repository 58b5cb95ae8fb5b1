// A band of one image is copied to scratch, with its padding and without its strides. The sums then need neither masks
// nor shuffles, and are taken for several rows at once, which share most of their loads.

#include <algorithm>
#include <array>
#include <map>

#include "kernel/cpu/templates.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

constexpr int64_t most_taps = 15;
constexpr int64_t longest_stride = 4;
/// A band's pixels and their sums stay in level 1.
constexpr int64_t elements_per_band = 3072;

/// The image's position along `dim` is pixel * `stride` + tap * `dilation`. Positions with the same remainder by the
/// stride form a phase, which is copied without the others between.
struct Axis {
  int dim = 0;
  int64_t taps = 0;
  int64_t stride = 0;
  int64_t dilation = 0;

  /// How many positions of a phase the taps reach beyond the last pixel, or -1 if they read none of it.
  int64_t reach(int64_t phase) const {
    for (int64_t tap = taps - 1; tap >= 0; --tap)
      if (tap * dilation % stride == phase) return tap * dilation / stride;
    return -1;
  }
  int64_t furthest() const { return (taps - 1) * dilation / stride; }
};

/// A sum over the last two of [..., rows, columns, taps, taps], of windows of an image times weights.
struct Stencil {
  const Node* windows = nullptr;
  const Node* weights = nullptr;
  const Node* image = nullptr;
  std::array<Axis, 2> axes;
};

Index index_in(const Node* source, const Node* view, Index index) {
  for (; view != source; view = view->operands[0]) index = source_index(*view, index);
  return index;
}

std::optional<Axis> axis_of(const Index& position, const Sym& pixel, const Sym& tap, const Sym& taps) {
  const auto moves = [&](const Sym& entry) { return mentions(entry, pixel) || mentions(entry, tap); };
  if (!taps.is_constant() || taps.constant() > most_taps || std::ranges::count_if(position, moves) != 1)
    return std::nullopt;
  const auto entry = std::ranges::find_if(position, moves);
  const auto step = [&](const Sym& counter) {
    const std::optional<Sym> found = slope(*entry, counter);
    return found && found->is_constant() ? found->constant() : 0;
  };
  const Axis axis{static_cast<int>(entry - position.begin()), taps.constant(), step(pixel), step(tap)};
  if (axis.stride < 1 || axis.stride > longest_stride || axis.dilation < 1) return std::nullopt;
  return axis;
}

std::optional<Stencil> stencil_of(const Node& sum) {
  const int rank = sum.rank();
  const Node& products = *sum.operands[0];
  if (sum.op != Prim::reduce || sum.kind() != "sum" || sum.type.dtype != DType::f32 || products.op != Prim::mul ||
      rank < 4 || sum.dims() != Dims{rank - 2, rank - 1} || sum.innermost_dim() != rank - 3 ||
      sum.sizes()[rank - 4] == 1)
    return std::nullopt;
  Stencil stencil{products.operands[0], products.operands[1]};
  for (const Node* link = stencil.windows; link->is(Family::view); link = link->operands[0])
    if (link->op == Prim::window) stencil.image = link->operands[0];
  if (stencil.image == nullptr) return std::nullopt;

  const Index index = any_index(products.sizes());
  const Index position = index_in(stencil.image, stencil.windows, index);
  const Index weight = index_in(viewed(stencil.weights), stencil.weights, index);
  for (int i = 0; i < 2; ++i) {
    const Sym& pixel = index[rank - 4 + i];
    const Sym& taps = products.sizes()[rank - 2 + i];
    if (taps == 1) return std::nullopt;
    const std::optional<Axis> axis = axis_of(position, pixel, index[rank - 2 + i], taps);
    if (!axis || std::ranges::any_of(weight, [&](const Sym& entry) { return mentions(entry, pixel); }))
      return std::nullopt;
    stencil.axes[i] = *axis;
  }
  if (stencil.axes[0].dim == stencil.axes[1].dim) return std::nullopt;
  return stencil;
}

class Depthwise {
 public:
  Depthwise(Emitter& out, const Stencil& stencil)
      : out_(out),
        stencil_(stencil),
        down_(stencil.axes[0]),
        across_(stencil.axes[1]),
        lanes_(out.target.lanes()),
        planes_(out.group.anchor->sizes().begin(), out.group.anchor->sizes().end() - 4),
        height_(out.group.anchor->sizes()[planes_.size()]),
        width_(out.group.anchor->sizes()[planes_.size() + 1]),
        pitch_(round_up(width_ + across_.furthest(), lanes_)) {
    const int64_t tallest = std::max<int64_t>(elements_per_band / (pitch_.hint() * down_.stride * across_.stride), 4);
    // Each row needs a register for its sum, and one for its pixels.
    rows_at_once_ = evenly(height_.hint(), out.target.vector_registers / 4 + 2);
    band_ = round_up(evenly(height_.hint(), tallest), rows_at_once_).constant();
    // The last row's loads run past its end.
    phase_size_ = (band_ + down_.furthest()) * pitch_ + lanes_;
  }

  void emit() {
    const Sym bands = ceil_div(height_, band_);
    const Sym units = product(planes_) * bands;
    const int64_t per_task =
        std::max<int64_t>(pick_task_length(out_.group, elements_per_task / 2) / (band_ * pitch_.hint()), 1);
    const Sym task = out_.task_in({ceil_div(units, per_task)})[0];
    const Sym size = phase_size_ * down_.stride * across_.stride;
    phases_ = out_.scratch(DType::f32, size);
    sums_ = out_.scratch(DType::f32, phase_size_);
    // What was there before might read as subnormals, which are slow even in lanes and rows that are dropped.
    out_.once_per(0, [&] {
      out_.vector_loop(whole(size), lanes_, [&](const Sym& i) { out_.write(phases_, i, out_.number(0, DType::f32)); });
    });
    out_.loop(piece(task, per_task, units), [&](const Sym& unit) {
      Shape grid = planes_;
      grid.push_back(bands);
      plane_ = out_.place_in(grid, out_.value_of(unit));
      const Range rows = piece(plane_.back(), band_, height_);
      plane_.pop_back();
      for (int64_t down = 0; down < down_.stride; ++down)
        for (int64_t across = 0; across < across_.stride; ++across) copy_phase(rows, down, across);
      add_up(rows);
      out_.loop(rows, [&](const Sym& row) {
        out_.vector_loop(whole(width_), lanes_, [&](const Sym& column) {
          out_.store_anchor(index(row, column, 0, 0), out_.read(sums_, (row - rows.begin) * pitch_ + column));
        });
      });
    });
  }

 private:
  /// The smallest size that cuts `total` into as few pieces as `largest` does.
  static int64_t evenly(int64_t total, int64_t largest) {
    total = std::max<int64_t>(total, 1);
    return ceil_div(total, ceil_div(total, largest)).constant();
  }

  Sym phase_start(const Sym& down, const Sym& across) const { return (down * across_.stride + across) * phase_size_; }

  Index index(const Sym& row, const Sym& column, const Sym& tap_row, const Sym& tap_column) const {
    Index all = plane_;
    all.insert(all.end(), {row, column, tap_row, tap_column});
    return all;
  }

  void copy_phase(const Range& rows, int64_t down, int64_t across) {
    const int64_t more_rows = down_.reach(down);
    if (more_rows < 0 || across_.reach(across) < 0) return;
    const Index corner = index_in(stencil_.image, stencil_.windows, index(0, 0, 0, 0));
    out_.loop({rows.begin, rows.end + more_rows, height_ + more_rows}, [&](const Sym& row) {
      out_.vector_loop(whole(width_ + across_.reach(across)), lanes_, [&](const Sym& column) {
        Index position = corner;
        position[down_.dim] = position[down_.dim] + row * down_.stride + down;
        position[across_.dim] = position[across_.dim] + column * across_.stride + across;
        out_.write_padded(phases_, phase_start(down, across) + (row - rows.begin) * pitch_ + column,
                          out_.evaluate(stencil_.image, position));
      });
    });
  }

  void add_up(const Range& rows) {
    out_.loop({0, ceil_div(rows.size(), rows_at_once_), band_ / rows_at_once_}, [&](const Sym& group) {
      out_.loop(whole(ceil_div(width_, lanes_)),
                [&](const Sym& vector) { add_up_tile(group * rows_at_once_ * pitch_ + vector * lanes_); });
    });
  }

  void add_up_tile(const Sym& corner) {
    std::vector<Variable> sums;
    while (std::ssize(sums) < rows_at_once_) sums.emplace_back(splat(out_.number(0, DType::f32), lanes_));
    out_.loop(whole(across_.taps), [&](const Sym& tap_column) {
      const Sym across = tap_column * across_.dilation;
      const Buffer column{
          out_.address(phases_, corner + phase_start(0, across % across_.stride) + across / across_.stride)};
      std::map<int64_t, Value> loaded;
      for (int64_t tap = 0; tap < down_.taps; ++tap) {
        const Value weight = splat(out_.evaluate(stencil_.weights, index(0, 0, tap, tap_column)), lanes_);
        for (int64_t row = 0; row < rows_at_once_; ++row) {
          const int64_t down = row * down_.stride + tap * down_.dilation;
          const Sym offset = phase_start(down % down_.stride, 0) + down / down_.stride * pitch_;
          if (!loaded.contains(down)) loaded[down] = load(out_.address(column, offset), {DType::f32, lanes_});
          sums[row].set(fma(loaded[down], weight, sums[row].get()));
        }
      }
    });
    for (int64_t row = 0; row < rows_at_once_; ++row)
      store(out_.address(sums_, corner + row * pitch_), sums[row].get());
  }

  Emitter& out_;
  const Stencil stencil_;
  const Axis down_;
  const Axis across_;
  const int lanes_;
  const Shape planes_;
  const Sym height_;
  const Sym width_;
  /// From one row to the next, in scratch.
  const Sym pitch_;
  int64_t band_ = 0;
  int64_t rows_at_once_ = 0;
  Sym phase_size_;
  Buffer phases_;
  Buffer sums_;
  Index plane_;
};

}  // namespace

bool emit_depthwise(Emitter& out) {
  const std::optional<Stencil> stencil = stencil_of(*out.group.anchor);
  if (stencil) Depthwise(out, *stencil).emit();
  return stencil.has_value();
}

}  // namespace fusee::kernel
