#include "core/error.h"
#include "kernel/matmul_schedule.h"
#include "kernel/panels.h"
#include "kernel/placement.h"
#include "kernel/templates.h"

namespace fusee::kernel {
namespace {

class Matmul {
 public:
  explicit Matmul(Emitter& out)
      : out_(out),
        dtype_(out.group.anchor->type.dtype),
        lanes_(out.target.lanes(dtype_)),
        width_(panel_width(out.target, dtype_)) {
    const Node& anchor = *out.group.anchor;
    const int side = broadcast_operand(anchor);
    const Index origin(anchor.rank() - 2);
    result_ = {&anchor, origin, side == 1};
    broadcast_ = {anchor.operands[side], origin, side == 1};
    packed_ = {anchor.operands[1 - side], origin, side == 1};
    const auto memory = in_memory(out, broadcast_, 0, 0);
    require(memory.has_value(), "a matmul's operand is not in memory");
    schedule_ = default_schedule({dtype_, result_.rows(), result_.columns(), packed_.rows(), memory->column_stride == 1,
                                  stores_along_rows(out, result_)},
                                 out.target);
    in_panels_ = min(result_.columns(), (result_.columns() + lanes_ - 1 - schedule_.most_dots) / lanes_ * lanes_);
    if (schedule_.most_dots == 0) in_panels_ = result_.columns();
  }

  void emit() {
    Shape grid(result_.node->sizes().begin(), result_.node->sizes().end() - 2);
    const Sym column_blocks = max(ceil_div(in_panels_, schedule_.column_block), min(result_.columns(), 1));
    grid.push_back(column_blocks);
    grid.push_back(ceil_div(result_.rows(), schedule_.row_block));
    Index task = out_.task_in(grid);
    const Range rows = piece(task.back(), schedule_.row_block, result_.rows());
    task.pop_back();
    grid.pop_back();
    const Sym panels_key = offset_of(task, contiguous_strides(grid));
    columns_ = piece(task.back(), schedule_.column_block, in_panels_);
    columns_.extent = result_.columns();
    // Only the last block has columns left over.
    dots_ = (result_.columns() - in_panels_) * ((task.back() + 1) / column_blocks);
    task.pop_back();
    result_.batch = broadcast_.batch = packed_.batch = task;

    const Sym most_columns = min(round_up(in_panels_, width_), schedule_.column_block);
    const int most_dots = dots_ == 0 ? 0 : schedule_.most_dots + schedule_.dot_columns;
    panels_ = out_.scratch(dtype_, most_columns / width_ * panel_size(out_, packed_));
    dot_rows_ = out_.scratch(dtype_, most_dots * dot_stride());
    const Sym block_stride = schedule_.column_block + round_up(most_dots, lanes_);
    block_ = {out_.scratch(dtype_, schedule_.row_block * block_stride), 0, block_stride};

    out_.once_per(panels_key, [&] { pack(); });
    out_.loop(whole(max(ceil_div(packed_.rows(), schedule_.depth_block), 1)),
              [&](const Sym& number) { multiply(rows, number); });
    store_block(out_, result_, rows, {columns_.begin, columns_.end + dots_, columns_.extent}, block_,
                schedule_.row_block);
  }

 private:
  Sym dot_stride() const { return round_up(packed_.rows(), lanes_) + lanes_; }

  void pack() {
    if (in_panels_ != 0) pack_panels(out_, packed_, columns_, panels_);
    if (dots_ == 0) return;
    out_.loop({0, round_up(dots_, schedule_.dot_columns), lanes_}, [&](const Sym& dot) {
      const Sym column = out_.bind(out_.value_of(min(in_panels_ + dot, result_.columns() - 1)), result_.columns());
      // A lone element would not be written as a padded vector.
      if (packed_.rows() == 1)
        store(out_.address(dot_rows_, dot * dot_stride()), splat(out_.number(0, dtype_), lanes_));
      out_.vector_loop(whole(packed_.rows()), lanes_, [&](const Sym& k) {
        out_.write_padded(dot_rows_, dot * dot_stride() + k, out_.evaluate(packed_.node, packed_.index(k, column)));
      });
    });
  }

  /// A tile's rows stay in level 1 while the panels pass by.
  void multiply(const Range& rows, const Sym& depth_number) {
    const Range depth = piece(depth_number, schedule_.depth_block, packed_.rows());
    const Sym panel_count = ceil_div(columns_.size(), width_);
    out_.loop({0, ceil_div(rows.size(), tile_rows), schedule_.row_block / tile_rows}, [&](const Sym& tile) {
      const Sym first_row = tile * tile_rows;
      const StridedMatrix source = *in_memory(out_, broadcast_, rows.begin + first_row, depth.begin);
      const Sym next_tile = tile_rows * source.matrix.stride;
      TileProduct product{.broadcast = source.matrix,
                          .depth_stride = source.column_stride,
                          .rows = rows.size() - first_row,
                          .depth = depth.size(),
                          .continues = depth_number,
                          .prefetch_distance = next_tile};
      const auto result_from = [&](const Sym& column) {
        return Matrix{block_.buffer, first_row * block_.stride + column, block_.stride};
      };
      out_.loop({0, panel_count, schedule_.column_block / width_}, [&](const Sym& panel) {
        product.panel = {panels_, panel * panel_size(out_, packed_) + depth.begin * width_, width_};
        product.result = result_from(panel * width_);
        // Each panel fetches its share of the next tile, so that memory is busy all the time.
        product.prefetch_share = panel_count;
        product.prefetch_distance = next_tile + panel * (depth.size() / panel_count) * source.column_stride;
        multiply_panel(out_, product, columns_.size() - panel * width_, {result_.rows(), in_panels_});
      });
      out_.loop({0, ceil_div(dots_, schedule_.dot_columns), lanes_}, [&](const Sym& group) {
        product.panel = {dot_rows_, group * schedule_.dot_columns * dot_stride() + depth.begin, dot_stride()};
        product.result = result_from(columns_.size() + group * schedule_.dot_columns);
        product.prefetch_share = 1;
        product.prefetch_distance = next_tile;
        multiply_by_dots(out_, product, schedule_.dot_columns);
      });
    });
  }

  Emitter& out_;
  const DType dtype_;
  const int lanes_;
  const int width_;
  Slab result_;
  Slab broadcast_;
  Slab packed_;
  MatmulSchedule schedule_;
  /// How many columns go into panels. The rest are dot products.
  Sym in_panels_;
  /// This task's columns of each kind.
  Range columns_;
  Sym dots_;
  Buffer panels_;
  Buffer dot_rows_;
  Matrix block_;
};

}  // namespace

void emit_matmul(Emitter& out) { Matmul(out).emit(); }

}  // namespace fusee::kernel
