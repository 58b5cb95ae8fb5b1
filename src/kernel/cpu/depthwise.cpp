// Convolutions whose groups are no wider than two vectors. A task is a patch of one image's results, for a few blocks
// of channels. For each block it copies the patch's pixels to scratch, with their padding, so that the stencil needs no
// masks, and then computes and stores a row at a time. If the image is the result of a matmul in the same group, as in
// an inverted residual block, the patch is computed instead, and so never leaves the cache.

#include <algorithm>
#include <array>
#include <numeric>

#include "graph/cells.h"
#include "graph/windows.h"
#include "kernel/cpu/gemm/panel_operand.h"
#include "kernel/cpu/gemm/row_operand.h"
#include "kernel/cpu/gemm/schedule.h"
#include "kernel/cpu/stencil.h"
#include "kernel/cpu/templates.h"

namespace fusee::kernel {
namespace {

/// A patch's pixels for one block of channels. They stay in level 1 if the image is narrow, and else in level 2.
constexpr int64_t pixels_per_patch = 320;
constexpr int64_t widest_patch = 256;
/// Neighbouring patches both copy the rows between them, which should be no more than this part of each.
constexpr int64_t rows_per_shared_row = 4;
/// So many vectors of products take a microsecond or two.
constexpr int64_t products_per_task = 4096;

/// Rows or columns. A convolution in one dimension has a single row.
struct Axis {
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Sym results = 1;
  /// The image without its padding, of which so much comes first.
  Sym length = 1;
  Sym padding = 0;
  /// The results in a patch.
  int64_t patch = 1;

  Sym span(const Sym& count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
};

/// Along one axis: a patch's results, where their first window begins in the image, and the pixels that exist.
struct Span {
  Range results;
  Sym origin;
  Range pixels;
};

class Depthwise {
 public:
  explicit Depthwise(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        image_(anchor_.operands[0]),
        weights_(anchor_.operands[1]),
        channels_(anchor_.sizes()[1]),
        width_(vectors_per_pixel * out.target.lanes()),
        is_planar_(anchor_.innermost_dim() == anchor_.rank() - 1) {
    describe_axes();
    for (const auto& node : out.group.graph.nodes)
      if (node->op == Prim::packed_matmul || node->op == Prim::matmul) expansion_ = node.get();
    Axis& down = axes_[0];
    Axis& across = axes_[1];
    // Sizes that vary get the tiles of a large image.
    const int64_t columns =
        across.results.is_constant() ? across.results.constant() : std::max<int64_t>(across.results.hint(), 16);
    const int64_t in_patch = even_piece(columns, widest_patch / across.stride);
    stencil_ = {down.taps,
                across.taps,
                across.stride,
                across.dilation,
                weights_->sizes()[1].constant(),
                stencil_pixels(out.target, in_patch, across.taps)};
    // Vectors along a row begin where its patches do.
    across.patch =
        round_up(in_patch, is_planar_ && across.results != in_patch ? std::lcm(stencil_.pixels, out.target.lanes())
                                                                    : stencil_.pixels)
            .constant();
    pitch_ = across.span(across.patch).constant();
    const int64_t shared_rows = std::max<int64_t>(down.span(1).constant() - down.stride, 0);
    const int64_t rows =
        std::max(pixels_per_patch / pitch_, rows_per_shared_row * shared_rows * (expansion_ != nullptr ? 2 : 1)) /
        down.stride;
    const int64_t usual =
        down.results.is_constant() ? even_piece(down.results.constant(), rows) : std::max<int64_t>(rows, 1);
    down.patch = out.group.knobs.pick("rows", usual, {(usual + 1) / 2, 2 * usual, 4 * usual});
  }

  void emit() {
    const Sym blocks = ceil_div(channels_, width_);
    const int64_t taps = stencil_.tap_rows * stencil_.tap_columns * stencil_.group;
    const int64_t products = axes_[0].patch * axes_[1].patch * taps * vectors_per_pixel;
    const int64_t per_task = std::max<int64_t>(products_per_task / products, 1);
    const Shape patches{ceil_div(axes_[0].results, axes_[0].patch), ceil_div(axes_[1].results, axes_[1].patch)};
    const Index task = out_.task_in({anchor_.sizes()[0], patches[0], patches[1], ceil_div(blocks, per_task)});
    number_ = task[0];
    spans_ = {span_of(axes_[0], task[1]), span_of(axes_[1], task[2])};
    patch_ = out_.scratch(DType::f32, (axes_[0].span(axes_[0].patch) * pitch_ + out_.target.lanes()) * width_);
    const Sym stride = padded_row(pitch_ + 2 * out_.target.lanes(), DType::f32);
    if (is_planar_) turned_ = {out_.scratch(DType::f32, width_ * stride), 0, stride};
    own_weights_ = out_.scratch(DType::f32, taps * width_);
    sums_ = out_.scratch(DType::f32, axes_[1].patch * width_);
    out_.once_per(task[1] * patches[1] + task[2], [&] { clear_margins(); });
    out_.loop(piece(task[3], per_task, blocks), [&](const Sym& block) {
      copy_weights(block);
      expansion_ != nullptr ? compute_patch(block) : copy_patch(block);
      out_.loop(spans_[0].results, [&](const Sym& row) { compute_row(block, row); });
    });
  }

 private:
  void describe_axes() {
    const auto axis_of = [&](int dim) -> Axis& { return axes_[dim + 2 - anchor_.rank()]; };
    for (; pads_image(*image_); image_ = image_->operands[1])
      axis_of(image_->dim()).padding = axis_of(image_->dim()).padding + image_->start();
    for (int dim = 2; dim < anchor_.rank(); ++dim) {
      Axis& axis = axis_of(dim);
      axis.taps = weights_->sizes()[dim].constant();
      axis.stride = anchor_.steps()[dim - 2].constant();
      axis.dilation = anchor_.dilations()[dim - 2].constant();
      axis.results = anchor_.sizes()[dim];
      axis.length = image_->sizes()[dim];
    }
  }

  Span span_of(const Axis& axis, const Sym& number) {
    const Range results = piece(number, axis.patch, axis.results);
    const Sym origin = results.begin * axis.stride - axis.padding;
    const auto inside = [&](const Sym& position) {
      const Sym clamped = min(max(position, 0), axis.length);
      return clamped.is_constant() ? clamped : out_.bind(out_.value_of(clamped), axis.length + 1);
    };
    return {results, origin, {inside(origin), inside(origin + axis.span(results.size())), axis.length}};
  }

  Index index(const Sym& first, const Sym& second, const Sym& row, const Sym& column) const {
    return anchor_.rank() == 3 ? Index{first, second, column} : Index{first, second, row, column};
  }

  /// Gives `body` a block's channels, and their places within a pixel.
  void with_channels(const Sym& block, FunctionRef<void(const Sym&, const Sym&)> body) {
    out_.one_vector(block, whole(channels_), width_,
                    [&](const Sym& channel) { body(channel, channel - block * width_); });
  }

  Sym place_of(const Sym& row, const Sym& column) const {
    return ((row - spans_[0].origin) * pitch_ + column - spans_[1].origin) * width_;
  }

  /// Zeroes what `copy_patch` leaves: the padding, and what only the sums beyond a row's end read.
  void clear_margins() {
    const Value zeros = splat(out_.number(0, DType::f32), width_);
    const auto& [down, across] = spans_;
    const Sym rows = axes_[0].span(axes_[0].patch);
    out_.loop({0, axes_[0].span(down.results.size()), rows}, [&](const Sym& row) {
      const auto clear = [&](const Sym& begin, const Sym& end) {
        out_.loop({begin, end, pitch_},
                  [&](const Sym& column) { store(out_.address(patch_, (row * pitch_ + column) * width_), zeros); });
      };
      const auto within = [&](const Sym& column) { return min(max(column - across.origin, 0), pitch_); };
      out_.branch(
          out_.is_less(row + down.origin, down.pixels.begin) | out_.is_less(down.pixels.end - 1, row + down.origin),
          [&] { clear(0, pitch_); },
          [&] {
            clear(0, within(across.pixels.begin));
            clear(within(across.pixels.end), pitch_);
          });
    });
  }

  void copy_weights(const Sym& block) {
    with_channels(block, [&](const Sym& filter, const Sym& lane) {
      out_.loop(whole(stencil_.tap_rows), [&](const Sym& row) {
        out_.loop(whole(stencil_.group), [&](const Sym& channel) {
          out_.loop(whole(stencil_.tap_columns), [&](const Sym& column) {
            out_.write_padded(own_weights_,
                              ((row * stencil_.group + channel) * stencil_.tap_columns + column) * width_ + lane,
                              out_.evaluate(weights_, index(filter, channel, row, column)));
          });
        });
      });
    });
  }

  void copy_pixel(const Sym& channel, const Sym& lane, const Sym& row, const Sym& column) {
    out_.write_padded(patch_, place_of(row, column) + lane,
                      out_.evaluate(image_, index(number_, channel, row, column)));
  }

  /// Gives `body` each of a block's channels with vectors of a row's columns, and their place in `turned_`.
  void along_row(const Sym& block, const Range& columns, FunctionRef<void(const Sym&, const Sym&, const Sym&)> body) {
    const int lanes = out_.target.lanes();
    const Sym first = columns.begin / lanes * lanes;
    out_.loop(piece(block, width_, channels_), [&](const Sym& channel) {
      out_.vector_loop({first, columns.end, columns.extent}, lanes, [&](const Sym& column) {
        body(channel, column, (channel - block * width_) * turned_.stride + column - first);
      });
    });
  }

  /// The last block of a row spills zeros into the margin and the next row, which is copied later.
  void transpose_patch(const Sym& block) {
    const Range& columns = spans_[1].pixels;
    out_.loop(spans_[0].pixels, [&](const Sym& row) {
      along_row(block, columns, [&](const Sym& channel, const Sym& column, const Sym& place) {
        out_.write_padded(turned_.buffer, place, out_.evaluate(image_, index(number_, channel, row, column)));
      });
      transpose(out_, {turned_.buffer, columns.begin % out_.target.lanes(), turned_.stride},
                {patch_, place_of(row, columns.begin), width_}, piece(block, width_, channels_).size(), columns.size());
    });
  }

  void copy_patch(const Sym& block) {
    if (is_planar_) return transpose_patch(block);
    with_channels(block, [&](const Sym& channel, const Sym& lane) {
      out_.loop(spans_[0].pixels, [&](const Sym& row) {
        out_.loop(spans_[1].pixels, [&](const Sym& column) { copy_pixel(channel, lane, row, column); });
      });
    });
  }

  Microkernel expansion_tile() const {
    if (expansion_->op != Prim::packed_matmul) return tall_tile(out_.target);
    const int cell = expansion_->cell_size();
    Microkernel tile =
        cell == 0 ? tall_tile(out_.target) : integer_tile(out_.target, weight_format(expansion_->format()), cell);
    tile.vectors = vectors_per_pixel;
    tile.sums_in_order = cell == 0 && expansion_->sums_in_order();
    return tile;
  }

  Panel expansion_weights(const Tiling& tiling, const Range& filters) {
    if (expansion_->op == Prim::packed_matmul) return StoredPanels(out_, *expansion_).from(tiling, 0, filters.begin);
    const Node& weights = *expansion_->operands[1];
    PackedPanels panels(out_, tiling, width_, weights.sizes()[0]);
    panels.pack({&weights}, filters);
    return panels.from(0, 0, width_);
  }

  void compute_patch(const Sym& block) {
    const Slab slab{expansion_->operands[0]};
    const Range& columns = spans_[1].pixels;
    const Tiling tiling(expansion_tile(), out_.target, columns.size(), channels_);
    RowOperand rows(out_, slab, tiling, pitch_, slab.columns());
    const Matrix sums{out_.scratch(DType::f32, tiling.rows_written(pitch_) * width_), 0, width_};
    const Prefetcher idle(out_, 0, 0);
    const Range filters = piece(block, width_, channels_);
    const Panel panel = expansion_weights(tiling, filters);
    out_.loop(spans_[0].pixels, [&](const Sym& row) {
      const auto place = [&](const Sym& channel, const Sym& column) {
        return pixel_in_matrix(index(number_, channel, row, column), image_->sizes());
      };
      const Range pixels{place(0, columns.begin)[0], place(0, columns.end)[0], slab.rows()};
      rows.pack(pixels, whole(slab.columns()));
      contract(
          out_, tiling, {columns, filters, depth_of(*expansion_), sums},
          [&](const Sym& distance) { return rows.from(pixels.begin + distance, 0, pixels.begin, 0); },
          [&](const Sym&) { return panel; }, idle);
      with_channels(block, [&](const Sym& channel, const Sym& lane) {
        out_.loop(columns, [&](const Sym& column) {
          out_.given = {
              {expansion_, place(channel, column), out_.read(sums.buffer, (column - columns.begin) * width_ + lane)}};
          copy_pixel(channel, lane, row, column);
          out_.given.clear();
        });
      });
    });
  }

  void compute_row(const Sym& block, const Sym& row) {
    const Axis& down = axes_[0];
    const Range& columns = spans_[1].results;
    const int64_t row_size = pitch_ * width_;
    apply_stencil(out_, stencil_, out_.address(patch_, (row - spans_[0].results.begin) * down.stride * row_size),
                  out_.integer(down.dilation * row_size * byte_size(DType::f32)), own_weights_.base, sums_.base,
                  out_.value_of(ceil_div(columns.size(), stencil_.pixels)),
                  out_.value_of(ceil_div(piece(block, width_, channels_).size(), out_.target.lanes())));
    if (is_planar_) {
      transpose(out_, {sums_, 0, width_}, turned_, columns.size(), width_);
      return along_row(block, columns, [&](const Sym& channel, const Sym& column, const Sym& place) {
        out_.store_anchor(index(number_, channel, row, column), out_.read(turned_.buffer, place));
      });
    }
    with_channels(block, [&](const Sym& channel, const Sym& lane) {
      out_.loop(columns, [&](const Sym& column) {
        out_.store_anchor(index(number_, channel, row, column),
                          out_.read(sums_, (column - columns.begin) * width_ + lane));
      });
    });
  }

  Emitter& out_;
  const Node& anchor_;
  /// Without its padding.
  const Node* image_;
  const Node* weights_;
  /// The matmul that the image comes from, or null.
  const Node* expansion_ = nullptr;
  const Sym channels_;
  /// The channels in a block.
  const int width_;
  /// Whether the image and the result have their columns innermost, so that each row is transposed both ways.
  const bool is_planar_;
  std::array<Axis, 2> axes_;
  Stencil stencil_;
  /// The pixels from one row of the patch to the next.
  int64_t pitch_ = 0;
  /// This task's image and patch.
  Sym number_;
  std::array<Span, 2> spans_;
  Buffer patch_;
  Buffer own_weights_;
  Buffer sums_;
  /// One row of the patch or of the sums, with a row for each channel.
  Matrix turned_;
};

}  // namespace

void emit_depthwise(Emitter& out) { Depthwise(out).emit(); }

}  // namespace fusee::kernel
