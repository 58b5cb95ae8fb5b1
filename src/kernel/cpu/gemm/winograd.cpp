// A task is a block of the image's tiles times one panel of filters, and the lanes run along channels and filters. Each
// thread transforms the block's pixels once, into a matrix of tiles by channels for each point.
#include "graph/winograd.h"

#include <cmath>

#include "kernel/cpu/gemm/panel_operand.h"
#include "kernel/cpu/gemm/row_operand.h"
#include "kernel/cpu/gemm/schedule.h"
#include "kernel/cpu/templates.h"

namespace fusee::kernel {
namespace {

using Line = std::vector<Value>;

/// The polynomial whose roots are the points of all pairs but `skipped`, with `pixels[first + k]` for x to the k.
Value vanishing(const std::vector<double>& points, size_t skipped, const Line& pixels, size_t first) {
  std::vector<double> factors{1};
  for (size_t pair = 0; pair < points.size(); ++pair) {
    if (pair == skipped) continue;
    factors.insert(factors.begin(), 0);
    for (size_t k = 0; k + 1 < factors.size(); ++k) factors[k] -= points[pair] * points[pair] * factors[k + 1];
  }
  Value sum = pixels[first + 2 * (factors.size() - 1)];
  for (size_t k = 0; k + 1 < factors.size(); ++k) sum = fma(pixels[first + 2 * k], sum.like(factors[k]), sum);
  return sum;
}

Line from_pixels(const std::vector<double>& points, const Line& pixels) {
  Line line{vanishing(points, points.size(), pixels, 0)};
  for (size_t pair = 0; pair < points.size(); ++pair) {
    const Value odd = vanishing(points, pair, pixels, 1);
    const Value even = vanishing(points, pair, pixels, 2);
    for (const double point : {points[pair], -points[pair]}) line.push_back(fma(odd, odd.like(point), even));
  }
  line.push_back(vanishing(points, points.size(), pixels, 1));
  return line;
}

Line to_pixels(const std::vector<double>& points, const Line& products) {
  const size_t side = products.size() - 2;
  Line pixels;
  for (size_t power = 0; power < side; ++power) {
    Mask sum = power == 0 ? Mask(products[0]) : power + 1 == side ? Mask(products.back()) : std::nullopt;
    for (size_t pair = 0; pair < points.size(); ++pair) {
      const Value both =
          arithmetic(power % 2 == 0 ? Prim::add : Prim::sub, products[2 * pair + 1], products[2 * pair + 2]);
      const Value factor = both.like(std::pow(points[pair], power));
      sum = sum ? fma(both, factor, *sum) : both * factor;
    }
    pixels.push_back(*sum);
  }
  return pixels;
}

class Winograd {
 public:
  explicit Winograd(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        image_(anchor_.operands[0]),
        side_(anchor_.tile_side()),
        span_(side_ + 2),
        points_(winograd_points(side_)),
        grid_{anchor_.sizes()[0], ceil_div(anchor_.sizes()[2], side_), ceil_div(anchor_.sizes()[3], side_)},
        channels_(image_->sizes()[1].constant()),
        lanes_(channels_ % (2 * out.target.lanes()) == 0 ? 2 * out.target.lanes() : out.target.lanes()),
        tiling_(tiling_for_streamed_weights(stored_panel_tile(out.target, weight_format("f32")), weight_format("f32"),
                                            out.target, product(grid_), anchor_.sizes()[1], out.group.knobs)),
        width_(tiling_.width),
        weights_(out, *anchor_.operands[1], nullptr, weight_format("f32")) {}

  void emit() {
    const Sym count = product(grid_);
    const Sym stride = padded_row(channels_, DType::f32);
    const int64_t block = resident_rows(out_.target, count, span_ * span_ * stride.constant() * byte_size(DType::f32),
                                        tiling_.height(), 2 * tiling_.height(), out_.group.knobs);
    const Index task = out_.task_in({ceil_div(count, block), ceil_div(anchor_.sizes()[1], width_)});
    const Range tiles = even_block(out_, task[0], ceil_div(count, block), count, tiling_.height());
    const Range filters = piece(task[1], width_, anchor_.sizes()[1]);
    point_stride_ = padded_row(min(count, block) * stride, DType::f32);
    transformed_ = {out_.scratch(DType::f32, span_ * span_ * point_stride_), 0, stride};
    halfway_ = out_.scratch(DType::f32, span_ * span_ * stride);
    products_ = out_.scratch(DType::f32, tiling_.rows_written(min(count, block)) * tile_stride());
    out_.once_per(task[0], [&] {
      out_.loop(tiles, [&](const Sym& tile) { transform_pixels(tile - tiles.begin, corner_of(tile)); });
    });
    Prefetcher prefetcher(out_, 0, 0);
    out_.loop(whole(span_ * span_), [&](const Sym& point) {
      const Sym k = point * round_up(channels_, WeightFormat::group);
      const Sym bytes = weights_.bytes(channels_, width_);
      prefetcher.stream(weights_.base(), weights_.byte_offset(k, filters.begin), bytes, bytes,
                        tiling_.work(tiles.size(), filters.size(), channels_));
      const auto rows_from = [&](const Sym& tile) {
        return StridedMatrix{{transformed_.buffer, point * point_stride_ + tile * stride, stride}, 1};
      };
      const auto panel_from = [&](const Sym& distance) { return weights_.from(tiling_, k, filters.begin + distance); };
      contract(out_, tiling_, {tiles, filters, channels_, {products_, point * width_, tile_stride()}}, rows_from,
               panel_from, prefetcher);
    });
    out_.loop(tiles, [&](const Sym& tile) { store_tile(tile - tiles.begin, corner_of(tile), filters); });
  }

 private:
  /// One vector more, so that the tiles' products do not compete for the same sets of a cache.
  int64_t tile_stride() const { return span_ * span_ * width_ + out_.target.lanes(); }

  /// The image, and the first row and column.
  Index corner_of(const Sym& tile) {
    Index corner = unflatten(tile, grid_);
    for (size_t dim = 0; dim < corner.size(); ++dim)
      corner[dim] = out_.bind(out_.value_of(corner[dim]), grid_[dim]) * (dim == 0 ? 1 : side_);
    return corner;
  }

  /// Beyond the image the last pixels repeat. No result that is stored depends on them.
  Sym within(const Sym& position, int dim) {
    const Sym& size = image_->sizes()[dim];
    return out_.bind(out_.value_of(min(position, size - 1)), size);
  }

  Line load_line(const Buffer& buffer, const Sym& first, const Sym& stride, int lanes) {
    Line line;
    for (int i = 0; i < span_; ++i) line.push_back(load(out_.address(buffer, first + i * stride), {DType::f32, lanes}));
    return line;
  }

  void transform_pixels(const Sym& number, const Index& corner) {
    const int64_t pixel = transformed_.stride.constant();
    const Range parts = whole(ceil_div(channels_, lanes_));
    std::vector<Sym> rows;
    for (int i = 0; i < span_; ++i) rows.push_back(within(corner[1] + i, 2));
    out_.loop(whole(span_), [&](const Sym& j) {
      const Sym column = within(corner[2] + j, 3);
      out_.loop(parts, [&](const Sym& part) {
        const Value first = out_.address(halfway_, j * pixel + part * lanes_);
        out_.one_vector(part, whole(image_->sizes()[1]), lanes_, [&](const Sym& channel) {
          Line line;
          for (const Sym& row : rows) {
            const Value x = out_.evaluate(image_, {corner[0], channel, row, column});
            line.push_back(splat(out_.if_active(x, x.like(0)), lanes_));
          }
          line = from_pixels(points_, line);
          for (int i = 0; i < span_; ++i) store(advance(first, i * span_ * pixel * byte_size(DType::f32)), line[i]);
        });
      });
    });
    out_.loop(whole(span_), [&](const Sym& i) {
      out_.loop(parts, [&](const Sym& part) {
        const Line line = from_pixels(points_, load_line(halfway_, i * span_ * pixel + part * lanes_, pixel, lanes_));
        for (int j = 0; j < span_; ++j)
          store(out_.address(transformed_.buffer, (i * span_ + j) * point_stride_ + number * pixel + part * lanes_),
                line[j]);
      });
    });
  }

  /// Both passes work in place.
  void store_tile(const Sym& number, const Index& corner, const Range& filters) {
    const Sym start = number * tile_stride();
    const auto transform = [&](const Sym& first, int64_t stride) {
      // A line of more than two vectors would not fit the registers.
      const int lanes = 2 * out_.target.lanes();
      out_.loop(whole(width_ / lanes), [&](const Sym& part) {
        const Line line = to_pixels(points_, load_line(products_, first + part * lanes, stride, lanes));
        for (int i = 0; i < side_; ++i) store(out_.address(products_, first + part * lanes + i * stride), line[i]);
      });
    };
    out_.loop(whole(span_), [&](const Sym& j) { transform(start + j * width_, span_ * width_); });
    const Shape& sizes = anchor_.sizes();
    out_.loop({corner[1], min(corner[1] + side_, sizes[2]), sizes[2]}, [&](const Sym& row) {
      const Sym first = start + (row - corner[1]) * span_ * width_;
      transform(first, width_);
      out_.loop({corner[2], min(corner[2] + side_, sizes[3]), sizes[3]}, [&](const Sym& column) {
        out_.vector_loop(filters, out_.target.lanes(), [&](const Sym& filter) {
          out_.store_anchor({corner[0], filter, row, column},
                            out_.read(products_, first + (column - corner[2]) * width_ + filter - filters.begin));
        });
      });
    });
  }

  Emitter& out_;
  const Node& anchor_;
  const Node* image_;
  const int side_;
  const int span_;
  const std::vector<double> points_;
  /// The images, and their tiles down and across.
  const Shape grid_;
  const int64_t channels_;
  /// So many channels are transformed at once.
  const int lanes_;
  const Tiling tiling_;
  const int width_;
  const StoredPanels weights_;
  /// The first point's matrix, and the distance to the next.
  Matrix transformed_;
  Sym point_stride_;
  /// A tile's pixels after the first of the two transforms.
  Buffer halfway_;
  Buffer products_;
};

}  // namespace

void emit_winograd(Emitter& out) { Winograd(out).emit(); }

}  // namespace fusee::kernel
