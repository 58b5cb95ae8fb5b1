#include <algorithm>

#include "core/error.h"
#include "kernel/cpu/gemm/matmul_schedule.h"
#include "kernel/cpu/gemm/panels.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/placement.h"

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
    const auto source = in_memory(out, packed_, 0, 0);
    schedule_ = choose_schedule({dtype_, result_.rows(), result_.columns(), packed_.rows(), memory->column_stride == 1,
                                 source && source->column_stride == 1, stores_along_rows(out, result_),
                                 source && stored_dtype() == DType::bf16 && packed_.node->type.dtype == DType::bf16},
                                out.target, out.group.knobs);
    in_panels_ = min(result_.columns(), (result_.columns() + lanes_ - 1 - schedule_.most_dots) / lanes_ * lanes_);
    if (schedule_.most_dots == 0) in_panels_ = result_.columns();
  }

  void emit() {
    Shape grid(result_.node->sizes().begin(), result_.node->sizes().end() - 2);
    const Sym column_blocks = max(ceil_div(in_panels_, schedule_.column_block), min(result_.columns(), 1));
    grid.push_back(column_blocks);
    const Sym row_blocks = grid.emplace_back(ceil_div(result_.rows(), schedule_.row_block));
    Index task = out_.task_in(grid);
    const Sym row_number = task.back();
    const Range rows = piece(row_number, schedule_.row_block, result_.rows());
    task.pop_back();
    grid.pop_back();
    const Sym panels_key = offset_of(task, contiguous_strides(grid));
    columns_ = piece(task.back(), schedule_.column_block, in_panels_);
    columns_.extent = result_.columns();
    // Only the last block has columns left over.
    dots_ = (result_.columns() - in_panels_) * ((task.back() + 1) / column_blocks);
    task.pop_back();
    result_.batch = broadcast_.batch = packed_.batch = task;

    const Sym most_columns = schedule_.packs ? min(round_up(in_panels_, width_), schedule_.column_block) : 0;
    const int most_dots = dots_ == 0 ? 0 : schedule_.most_dots + schedule_.dot_columns;
    panels_ = out_.scratch(panel_dtype(), most_columns / width_ * panel_size());
    dot_rows_ = out_.scratch(dtype_, most_dots * dot_stride());
    const Sym block_stride = schedule_.column_block + round_up(most_dots, lanes_);
    block_ = {out_.scratch(dtype_, schedule_.row_block * block_stride), 0, block_stride};
    if (widens_rows()) widened_ = out_.scratch(dtype_, widened_size());

    if (schedule_.packs) out_.once_per(panels_key, [&] { pack(); });
    Lookahead lookahead = plan_lookahead(rows, row_number, row_blocks);
    out_.loop(whole(max(ceil_div(packed_.rows(), schedule_.depth_block), 1)),
              [&](const Sym& number) { multiply(rows, number, lookahead); });
    store_block(out_, result_, rows, {columns_.begin, columns_.end + dots_, columns_.extent}, block_,
                schedule_.row_block);
  }

 private:
  DType stored_dtype() const { return broadcast_.node->type.dtype; }
  DType panel_dtype() const { return schedule_.pairs ? DType::i32 : dtype_; }
  Sym panel_size() const { return kernel::panel_size(out_, packed_, panel_dtype()); }
  Sym dot_stride() const { return round_up(packed_.rows(), lanes_) + lanes_; }

  /// The vectors of this task's columns beyond its whole panels.
  Sym last_vectors() const { return ceil_div(columns_.size() % width_, lanes_); }

  bool may_fold() const {
    const Sym vectors = ceil_div(in_panels_ % width_, lanes_);
    return schedule_.folds && vectors != 0 && !proves_at_most(most_folded_vectors + 1, vectors);
  }

  /// A task fetches what its epilogue will touch, and its share of the columns that this thread is likely to pack next.
  Lookahead plan_lookahead(const Range& rows, const Sym& row_number, const Sym& row_blocks) {
    const int64_t columns = std::min(schedule_.column_block, round_up(in_panels_, width_).hint());
    const int64_t depth = packed_.rows().hint();
    const int64_t size = byte_size(dtype_);
    // Only the last tasks take part, or the rows that stream through level 2 would push those columns out again.
    const int64_t fetching_tasks =
        std::max<int64_t>(out_.target.level2_bytes / 4 / std::max<int64_t>(schedule_.row_block * depth * size, 1), 1);
    const Sym shares = min(row_blocks, fetching_tasks);
    const int64_t lines =
        2 * schedule_.row_block + (in_panels_.hint() > columns ? depth / std::max<int64_t>(shares.hint(), 1) : 0);
    Lookahead lookahead(out_, lines * columns * size / Lookahead::segment_bytes,
                        schedule_.row_block / tile_rows * columns / width_ * depth);
    // With fewer columns, the rows take all that memory can give.
    constexpr int64_t fewest_columns = 48;
    if (!schedule_.looks_ahead || proves_at_most(in_panels_, fewest_columns - 1)) return lookahead;
    out_.branch(out_.is_less(fewest_columns - 1, in_panels_), [&] {
      fetch_for_store(out_, lookahead, result_, rows, columns_);
      if (proves_at_most(in_panels_, schedule_.column_block)) return;
      const Range next{columns_.end, min(columns_.end + schedule_.column_block, in_panels_), columns_.extent};
      const Sym share = row_number - (row_blocks - shares);
      out_.branch(out_.is_less(-1, share), [&] {
        fetch_columns(out_, lookahead, packed_, next, out_.bind(out_.value_of(share), shares), shares);
      });
    });
    return lookahead;
  }

  void pack() {
    // A lone panel that will be folded is packed without gaps, so that folding touches no other lines.
    const Sym vectors = ceil_div(columns_.size(), lanes_);
    const Sym stride =
        may_fold() ? min(vectors * lanes_ + max(vectors - most_folded_vectors, 0) * width_, width_) : width_;
    if (in_panels_ != 0) pack_panels(out_, packed_, columns_, panels_, stride);
    if (may_fold())
      out_.branch(out_.is_less(0, last_vectors()) & out_.is_less(last_vectors(), most_folded_vectors + 1), [&] {
        fold_panel(out_, {panels_, columns_.size() / width_ * panel_size(), stride}, packed_.rows(), last_vectors());
      });
    if (dots_ == 0) return;
    out_.loop({0, round_up(dots_, schedule_.dot_columns), lanes_}, [&](const Sym& dot) {
      const Sym column = out_.bind(out_.value_of(min(in_panels_ + dot, result_.columns() - 1)), result_.columns());
      // A lone element would not be written as a padded vector.
      if (packed_.rows() == 1)
        store(out_.address(dot_rows_, dot * dot_stride()), splat(out_.number(0, dtype_), lanes_));
      out_.vector_loop(whole(packed_.rows()), lanes_, [&](const Sym& k) {
        out_.write_padded(dot_rows_, dot * dot_stride() + k,
                          cast(out_.evaluate(packed_.node, packed_.index(k, column)), dtype_));
      });
    });
  }

  /// A tile broadcasts each element of its rows once per panel. Those in half precision or fp8 are widened once for all
  /// panels, into memory that stays in the cache.
  bool widens_rows() const { return stored_dtype() != dtype_ && !schedule_.pairs && in_panels_ != 0; }
  /// If neighbours in memory are in different rows, a whole block of rows is widened at once, and not a tile's.
  bool widens_blocks() const {
    const StridedMatrix strides = *in_memory(out_, broadcast_, 0, 0);
    return strides.matrix.stride == 1 && strides.column_stride != 1;
  }
  int64_t widened_stride() const {
    return round_up(widens_blocks() ? schedule_.row_block : schedule_.depth_block, 2 * lanes_).constant() + lanes_;
  }
  int64_t widened_size() const { return widened_stride() * (widens_blocks() ? schedule_.depth_block : tile_rows); }

  void widen(const Range& rows, const Range& depth) {
    const bool across = widens_blocks();
    const Range& lines = across ? depth : rows;
    const Range& along = across ? rows : depth;
    out_.loop({0, lines.size(), lines.extent}, [&](const Sym& line) {
      const Sym first = lines.begin + line;
      const StridedMatrix source =
          *in_memory(out_, broadcast_, across ? along.begin : first, across ? first : along.begin);
      out_.vector_loop({0, along.size(), round_up(along.extent, lanes_) + lanes_}, lanes_, [&](const Sym& position) {
        const Value narrow =
            out_.read(source.matrix.buffer, source.matrix.offset + position * (across ? 1 : source.column_stride));
        out_.write_padded(widened_, line * widened_stride() + position, cast(narrow, dtype_));
      });
    });
  }

  /// The same product as the panels' tiles take it.
  TileProduct for_panels(TileProduct product, const Sym& first_row) const {
    if (schedule_.pairs) {
      product.depth = product.depth / 2;
      product.depth_stride = 2;
    } else if (widens_rows()) {
      product.original = product.broadcast;
      product.broadcast = widens_blocks() ? Matrix{widened_, first_row, 1} : Matrix{widened_, 0, widened_stride()};
      product.depth_stride = widens_blocks() ? widened_stride() : 1;
    }
    return product;
  }

  /// A tile's rows stay in level 1 while the panels pass by.
  void multiply(const Range& rows, const Sym& depth_number, Lookahead& lookahead) {
    const Range depth = piece(depth_number, schedule_.depth_block, packed_.rows());
    const StridedMatrix strides = *in_memory(out_, broadcast_, 0, 0);
    const int64_t size = byte_size(stored_dtype());
    const Sym panel_count = ceil_div(columns_.size(), width_);
    const Sym share = lookahead.follow_rows(strides.matrix.stride * size, depth.size() * size, max(panel_count, 1),
                                            schedule_.pairs ? DType::i32 : stored_dtype());
    const auto distance_for = [&](const Sym& call) {
      return strides.column_stride == 1 && schedule_.packs ? tile_rows * strides.matrix.stride * size + call * share
                                                           : 0;
    };
    TileShapes shapes = tile_shapes(out_.target, dtype_, result_.rows(), in_panels_);
    if (may_fold()) std::erase_if(shapes.vectors, [](int vectors) { return vectors <= most_folded_vectors; });
    const auto widen_for_panels = [&](const Range& some) {
      out_.branch(out_.is_less(0, panel_count), [&] { widen(some, depth); });
    };
    if (widens_rows() && widens_blocks()) widen_for_panels(rows);

    out_.loop({0, ceil_div(rows.size(), tile_rows), schedule_.row_block / tile_rows}, [&](const Sym& tile) {
      const Sym first_row = tile * tile_rows;
      if (widens_rows() && !widens_blocks())
        widen_for_panels({rows.begin + first_row, min(rows.begin + first_row + tile_rows, rows.end), rows.extent});
      TileProduct product{.broadcast = in_memory(out_, broadcast_, rows.begin + first_row, depth.begin)->matrix,
                          .depth_stride = strides.column_stride,
                          .rows = rows.size() - first_row,
                          .depth = depth.size(),
                          .continues = depth_number,
                          .lookahead = lookahead.state()};
      const auto aim = [&](const Matrix& panel, const Sym& column, const Sym& fetch_distance) -> const TileProduct& {
        product.panel = panel;
        product.result = {block_.buffer, first_row * block_.stride + column, block_.stride};
        product.fetch_distance = fetch_distance;
        return product;
      };
      out_.loop({0, panel_count, schedule_.column_block / width_}, [&](const Sym& panel) {
        const Sym start = panel * panel_size();
        const Sym columns = columns_.size() - panel * width_;
        const auto plain = [&] {
          const Matrix source = schedule_.packs
                                    ? Matrix{panels_, start + depth.begin / (schedule_.pairs ? 2 : 1) * width_, width_}
                                    : in_memory(out_, packed_, depth.begin, columns_.begin + panel * width_)->matrix;
          multiply_panel(out_, for_panels(aim(source, panel * width_, distance_for(panel)), first_row), columns,
                         shapes);
        };
        const auto folded = [&] {
          out_.loop({0, last_vectors(), most_folded_vectors}, [&](const Sym& vector) {
            const Matrix steps{panels_, start + (depth.begin / fold * last_vectors() + vector) * width_,
                               last_vectors() * width_};
            multiply_folded(out_,
                            for_panels(aim(steps, panel * width_ + vector * lanes_, distance_for(panel) * (1 - vector)),
                                       first_row));
          });
        };
        may_fold() ? out_.branch(out_.is_less(columns, most_folded_vectors * lanes_ + 1), folded, plain) : plain();
      });
      out_.loop({0, ceil_div(dots_, schedule_.dot_columns), lanes_}, [&](const Sym& group) {
        const Sym column = group * schedule_.dot_columns;
        const Sym is_first_call = 1 - min(panel_count + group, 1);
        multiply_by_dots(out_,
                         aim({dot_rows_, column * dot_stride() + depth.begin, dot_stride()}, columns_.size() + column,
                             distance_for(0) * is_first_call),
                         schedule_.dot_columns);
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
  Buffer widened_;
  Matrix block_;
};

}  // namespace

void emit_matmul(Emitter& out) { Matmul(out).emit(); }

}  // namespace fusee::kernel
