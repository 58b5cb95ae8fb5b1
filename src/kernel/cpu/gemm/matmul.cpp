// The driver for all matmuls and convolutions. A task is a block of rows times a block of columns. Each thread packs
// its block of the resident operand once for all the tasks that share it, and the other operand piece by piece.
#include <algorithm>

#include "graph/cells.h"
#include "graph/groups.h"
#include "kernel/cpu/gemm/matrix_tiles.h"
#include "kernel/cpu/gemm/panel_operand.h"
#include "kernel/cpu/gemm/row_operand.h"
#include "kernel/cpu/gemm/schedule.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/placement.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

/// With fewer rows, at most two tiles would share the work.
constexpr int64_t fewest_rows_to_widen = 17;

/// One matrix of each in the batch, the way round that the tiles see them.
struct Operands {
  Slab result;
  Slab rows;
  Slab columns;
};

struct Task {
  Range rows;
  /// Those in panels, and how many more follow as dot products.
  Range columns;
  Sym dots;
  /// Tasks with the same key have the same block of the resident operand.
  Sym key;
  Sym row_number;
  /// Where the matrix starts among the stored panels.
  Sym stored_column = 0;
};

Operands operands_of(const Node& anchor) {
  const bool transposed = anchor.op == Prim::matmul && broadcast_operand(anchor) == 1;
  const Index origin(anchor.rank() - 2);
  return {{&anchor, origin, transposed},
          {anchor.operands[transposed ? 1 : 0], origin, transposed},
          {anchor.operands[transposed ? 0 : 1], origin, transposed}};
}

Sym run_count(const Node& anchor) { return anchor.operands.back()->sizes()[0] - 1; }

MatmulProblem problem_of(Emitter& out, const Operands& operands) {
  const auto& [result, rows, columns] = operands;
  MatmulProblem problem{.dtype = result.dtype(),
                        .rows = result.rows(),
                        .columns = result.columns(),
                        .depth = depth_of(*result.node),
                        .row_dtype = rows.dtype(),
                        .run = run_length(rows),
                        .weights_are_cached = out.group.has_cached_weights,
                        .stores_along_rows = stores_along_rows(out, result),
                        .column_unit = out.group.cells() != nullptr ? out.group.cells()->cell_size() : 1};
  if (const auto memory = in_memory(out, rows)) {
    problem.row_stride = memory->matrix.stride;
    problem.rows_are_contiguous = memory->column_stride == 1;
  }
  if (result.node->op == Prim::packed_matmul) {
    problem.format = &weight_format(result.node->format());
    problem.sums_in_order = result.node->sums_in_order();
    problem.cell = result.node->cell_size();
    problem.has_runs = has_runs(*result.node);
    // A run's length is data. This size stands for it in the schedule alone.
    if (problem.has_runs)
      problem.rows = Sym::size(-1, 1, result.rows().hint() / std::max<int64_t>(run_count(*result.node).hint(), 1));
    return problem;
  }
  const auto memory = in_memory(out, columns);
  problem.sums_in_order = out.group.sums_in_order;
  problem.column_dtype = columns.dtype();
  problem.columns_are_side_by_side = memory && memory->column_stride == 1;
  problem.is_plain_bf16 = memory && problem.row_stride && rows.dtype() == DType::bf16 && columns.dtype() == DType::bf16;
  return problem;
}

/// Also moves the operands to the task's place in the batch.
Task take_task(Emitter& out, const MatmulSchedule& schedule, Operands& operands) {
  const Slab& result = operands.result;
  const bool streams_panels = schedule.tiling.streams_panels;
  const Sym in_panels = columns_in_panels(result.columns(), out.target.lanes(result.dtype()), schedule.most_dots);
  const Sym column_blocks = max(ceil_div(in_panels, schedule.column_block), min(result.columns(), 1));
  const Sym& row_blocks = schedule.row_blocks;
  Shape grid(result.node->sizes().begin(), result.node->sizes().end() - 2);
  grid.insert(grid.end(), {streams_panels ? row_blocks : column_blocks, streams_panels ? column_blocks : row_blocks});
  Index place = out.task_in(grid);
  const Sym row_number = place.end()[streams_panels ? -2 : -1];
  const Sym column_number = place.end()[streams_panels ? -1 : -2];
  place.pop_back();
  grid.pop_back();
  Task task{.rows = streams_panels ? even_block(out, row_number, row_blocks, result.rows(), schedule.row_unit)
                                   : piece(row_number, schedule.row_block, result.rows()),
            .columns = piece(column_number, schedule.column_block, in_panels),
            // Only the last block has columns left over.
            .dots = (result.columns() - in_panels) * ((column_number + 1) / column_blocks),
            .key = offset_of(place, contiguous_strides(grid)),
            .row_number = row_number};
  task.columns.extent = result.columns();
  place.pop_back();
  operands.result.batch = operands.rows.batch = operands.columns.batch = place;
  return task;
}

/// In a grouped product, a task is a block of columns for one run, whose blocks of rows it takes in turn. So a matrix
/// that no row has chosen is never read.
void for_each_block_of_run(Emitter& out, const MatmulSchedule& schedule, const Node& anchor,
                           FunctionRef<void(const Task&)> body) {
  const Sym& rows = anchor.sizes()[0];
  const Sym& columns = anchor.sizes()[1];
  const Index place = out.task_in({run_count(anchor), ceil_div(columns, schedule.column_block)});
  // Tuning runs kernels on any data.
  const auto read = [&](int from_end, const Sym& at, const Sym& extent) {
    const Value number = out.evaluate(anchor.operands.end()[-from_end], {at});
    return out.bind(minimum(maximum(number, out.value_of(0)), out.value_of(extent - 1)), extent);
  };
  const Sym begin = read(1, place[0], rows + 1);
  const Sym end = read(1, place[0] + 1, rows + 1);
  const Sym stored_columns = round_up(columns, WeightFormat::panel_width);
  const Sym groups = anchor.operands[1]->sizes()[0] * WeightFormat::panel_width / stored_columns;
  out.repeat(out.value_of(0), out.value_of(ceil_div(max(end - begin, 0), schedule.row_block)), [&](Value block) {
    const Sym first = out.bind(out.value_of(begin) + block * schedule.row_block, rows);
    const Sym last = out.bind(out.value_of(min(first + schedule.row_block, end) - 1), rows);
    body({.rows = {first, last + 1, rows},
          .columns = piece(place[1], schedule.column_block, columns),
          .key = first,
          .stored_column = read(2, first, groups) * stored_columns});
  });
}

class MatmulTask {
 public:
  MatmulTask(Emitter& out, const MatmulSchedule& schedule, const Operands& operands, const Task& task)
      : out_(out),
        schedule_(schedule),
        tiling_(schedule.tiling),
        operands_(operands),
        task_(task),
        dtype_(operands.result.dtype()),
        lanes_(out.target.lanes(dtype_)),
        depth_(depth_of(*operands.result.node)),
        most_rows_(min(task.rows.extent, schedule.row_block)),
        packs_tiles_(!tiling_.streams_panels &&
                     row_packing_for(out, operands.rows, tiling_) != RowPacking::side_by_side),
        rows_(out, operands.rows, tiling_, packs_tiles_ ? tiling_.height() : most_rows_,
              tiling_.streams_panels ? depth_ : min(depth_, schedule.depth_block)),
        prefetcher_(make_prefetcher()) {
    const Node& anchor = *operands.result.node;
    if (anchor.op == Prim::packed_matmul) stored_.emplace(out, anchor);
    if (schedule.packs_panels) packed_.emplace(out, tiling_, min(task.columns.extent, schedule.column_block), depth_);
    const int most_dots = task.dots == 0 ? 0 : schedule.most_dots + schedule.dot_tiling.width;
    dot_columns_ = {out.scratch(dtype_, most_dots * (round_up(depth_, lanes_) + lanes_)), 0,
                    round_up(depth_, lanes_) + lanes_};
    const Sym stride =
        round_up(min(task.columns.extent, schedule.column_block), tiling_.width) + round_up(most_dots, lanes_);
    sums_ = {out.scratch(dtype_, tiling_.rows_written(most_rows_) * stride), 0, stride};
  }

  void emit() {
    out_.once_per(task_.key, [&] { tiling_.streams_panels ? prepare_resident_rows() : prepare_resident_panels(); });
    const Sym depth_blocks = max(ceil_div(depth_, schedule_.depth_block), 1);
    out_.loop(whole(depth_blocks), [&](const Sym& number) {
      if (schedule_.looks_ahead) out_.branch(out_.is_less(depth_blocks - 2, number), [&] { look_ahead(); });
      const Range depth = depth_blocks == 1 ? whole(depth_) : piece(number, schedule_.depth_block, depth_);
      const auto multiply = [&](const Range& rows) {
        if (task_.columns.size() != 0) multiply_panels(rows, depth, number);
        if (task_.dots != 0) out_.branch(out_.is_less(0, task_.dots), [&] { multiply_by_dots(rows, depth, number); });
      };
      if (task_.dots == 0 || task_.columns.size() == 0) return multiply(task_.rows);
      // The dot products then find a tile's rows in level 1.
      const int height = tiling_.height();
      out_.loop({0, ceil_div(task_.rows.size(), height), ceil_div(most_rows_, height)},
                [&](const Sym& tile) { multiply(tile_at(task_.rows, tile * height)); });
    });
    const Range& columns = task_.columns;
    store_block(out_, operands_.result, task_.rows, {columns.begin, columns.end + task_.dots, columns.extent}, sums_,
                most_rows_);
  }

 private:
  /// Only the last tasks of a block fetch the next one, or the rows that stream by would push it out again.
  Sym fetching_tasks() const {
    const int64_t bytes = std::max<int64_t>(schedule_.row_block * depth_.hint() * byte_size(dtype_), 1);
    return min(row_blocks(), std::max<int64_t>(out_.target.level2_bytes / 4 / bytes, 1));
  }
  Sym row_blocks() const { return ceil_div(task_.rows.extent, schedule_.row_block); }
  bool fetches_next_block() const {
    return schedule_.packs_panels &&
           !proves_at_most(task_.columns.extent, schedule_.column_block + schedule_.most_dots);
  }

  Prefetcher make_prefetcher() const {
    const int64_t columns = std::min(schedule_.column_block, round_up(task_.columns.extent, tiling_.width).hint());
    const int64_t depth = min(schedule_.depth_block, depth_).hint();
    const int64_t lines = 2 * most_rows_.hint() +
                          (fetches_next_block() ? depth_.hint() / std::max<int64_t>(fetching_tasks().hint(), 1) : 0);
    const int64_t tiles = ceil_div(most_rows_.hint(), tiling_.height()).constant() * (columns / tiling_.width);
    const int64_t turns = tiles * depth / std::max(tiling_.largest.depth_per_step(), depth_per_turn);
    // Rows that are cut along the depth go through the queue too.
    const bool is_busy = !tiling_.streams_panels && depth < depth_.hint();
    return {out_, is_busy ? turns : lines * ceil_div(columns * byte_size(dtype_), segment_bytes).constant(), turns};
  }

  /// Queues what the epilogue will touch, and this task's share of the columns that its thread is likely to pack next.
  void look_ahead() {
    // With fewer columns, streamed rows take all that memory can give.
    const int64_t fewest_columns = schedule_.packs_panels ? 48 : 1;
    out_.branch(out_.is_less(fewest_columns - 1, task_.columns.extent), [&] {
      prefetch_for_store(out_, prefetcher_, operands_.result, task_.rows, task_.columns);
      if (!fetches_next_block()) return;
      const Range& own = task_.columns;
      const Range next{own.end, min(own.end + schedule_.column_block, own.extent), own.extent};
      const Sym shares = fetching_tasks();
      const Sym share = task_.row_number - (row_blocks() - shares);
      out_.branch(out_.is_less(-1, share), [&] {
        prefetch_columns(out_, prefetcher_, operands_.columns, next, out_.bind(out_.value_of(share), shares), shares);
      });
    });
  }

  /// How far the stream must be ahead when a panel of weights begins. The tiles fetch equal shares of the next, but the
  /// first of them reads all of this one. Only its own share may still be on the way, and none if the panel is widened.
  Sym lead_for(const Sym& depth) const {
    const Sym bytes = stored_->bytes(depth, tiling_.width);
    return tiling_.largest.is_widened ? bytes : bytes - bytes / max(ceil_div(task_.rows.size(), tiling_.height()), 1);
  }

  void prepare_resident_rows() {
    if (tiling_.largest.bursts > 0)
      prefetcher_.start_stream(stored_->base(), stored_->byte_offset(0, task_.stored_column + task_.columns.begin),
                               lead_for(min(depth_, schedule_.depth_block)));
    if (stored_) stored_->fetch_first_scales(task_.stored_column + task_.columns.begin);
    rows_.pack(task_.rows, whole(depth_));
  }

  void prepare_resident_panels() {
    if (stored_ && !out_.group.has_cached_weights)
      prefetcher_.start_stream(stored_->base(), 0, stored_->bytes(depth_, schedule_.column_block) - stream_lead);
    if (packed_ && task_.columns.size() != 0) packed_->pack(operands_.columns, task_.columns);
    if (task_.dots == 0) return;
    const Slab& slab = operands_.columns;
    const Sym all = slab.columns();
    out_.loop({0, round_up(task_.dots, schedule_.dot_tiling.width), lanes_}, [&](const Sym& dot) {
      const Sym column = out_.bind(out_.value_of(min(task_.columns.end + dot, all - 1)), all);
      const Sym start = dot * dot_columns_.stride;
      // A lone element would not be written as a padded vector.
      if (depth_ == 1) store(out_.address(dot_columns_.buffer, start), splat(out_.number(0, dtype_), lanes_));
      out_.vector_loop(whole(depth_), lanes_, [&](const Sym& k) {
        out_.write_padded(dot_columns_.buffer, start + k,
                          cast(out_.evaluate(slab.node, slab.index(k, column)), dtype_));
      });
    });
  }

  /// Has the tiles that work on these rows fetch the next ones. They do so much `work`, or fetch nothing if that is 0.
  void fetch_after(const Range& tile, const Range& depth, const Tiling& tiling, const Sym& columns) {
    const std::optional<StridedMatrix> source = in_memory(out_, operands_.rows, tile.begin, depth.begin);
    if (tiling.largest.bursts == 0 || !source || proves_at_most(tile.extent, tiling.height())) return;
    const Matrix& rows = source->matrix;
    const int64_t size = byte_size(rows.buffer.dtype);
    // The stream would fetch the gaps between rows too.
    if (depth_.hint() <= schedule_.depth_block.hint() && depth_.hint() * 5 >= rows.stride.hint() * 4) {
      const Sym bytes = tiling.height() * rows.stride * size;
      prefetcher_.stream(rows.buffer.base, rows.offset * size, bytes, bytes,
                         tiling.work(tiling.height(), columns, depth.size()));
      return;
    }
    const Range next{tile.end, min(tile.end + tiling.height(), tile.extent), tile.extent};
    prefetcher_.queue(next, depth, rows.buffer.dtype, [&](const Sym& row, const Sym& k) {
      out_.evaluate(operands_.rows.node, operands_.rows.index(row, k));
    });
  }

  Range tile_at(const Range& rows, const Sym& distance) const {
    return {rows.begin + distance, min(rows.begin + distance + tiling_.height(), rows.end), rows.extent};
  }

  Matrix sums_at(const Range& rows, const Sym& column) const {
    return {sums_.buffer, (rows.begin - task_.rows.begin) * sums_.stride + column, sums_.stride};
  }

  void multiply_panels(const Range& rows, const Range& depth, const Sym& continues) {
    const auto rows_from = [&](const Sym& distance) {
      const Range tile = tile_at(rows, distance);
      if (tiling_.streams_panels) return rows_.from(tile.begin, depth.begin, task_.rows.begin, 0);
      if (packs_tiles_) rows_.pack(tile, depth);
      fetch_after(tile, depth, tiling_, task_.columns.size());
      return rows_.from(tile.begin, depth.begin, packs_tiles_ ? tile.begin : task_.rows.begin, depth.begin);
    };
    const auto panel_from = [&](const Sym& distance) -> Panel {
      const Sym column = task_.columns.begin + distance;
      if (tiling_.streams_panels && tiling_.largest.bursts > 0) {
        const Sym columns = tiling_.widths.size() == 1 ? tiling_.width : min(task_.columns.end - column, tiling_.width);
        prefetcher_.stream(stored_->base(), stored_->byte_offset(depth.begin, task_.stored_column + column),
                           lead_for(depth.size()), stored_->bytes(depth.size(), tiling_.width),
                           tiling_.work(task_.rows.size(), columns, depth.size()));
      }
      if (stored_) return stored_->from(tiling_, depth.begin, task_.stored_column + column);
      if (packed_) return packed_->from(depth.begin, distance, task_.columns.size());
      return {in_memory(out_, operands_.columns, depth.begin, column)->matrix};
    };
    out_.branch(out_.is_less(0, task_.columns.size()), [&] {
      if (!tiling_.streams_panels && !packs_tiles_) rows_.pack(task_.rows, depth);
      contract(out_, tiling_, {rows, task_.columns, depth.size(), sums_at(rows, 0), continues}, rows_from, panel_from,
               prefetcher_);
    });
  }

  void multiply_by_dots(const Range& rows, const Range& depth, const Sym& continues) {
    const Tiling& tiling = schedule_.dot_tiling;
    const auto rows_from = [&](const Sym& distance) {
      const Range tile = tile_at(rows, distance);
      const std::optional<StridedMatrix> source = in_memory(out_, operands_.rows, tile.begin, depth.begin);
      if (!source) {
        rows_.pack(tile, depth);
        return rows_.from(tile.begin, depth.begin, tile.begin, depth.begin);
      }
      // After the panels' tiles, these rows are in the cache.
      out_.branch(
          out_.is_less(task_.columns.size(), 1), [&] { fetch_after(tile, depth, tiling, task_.dots); },
          [&] { prefetcher_.pause_stream(); });
      return *source;
    };
    const auto panel_from = [&](const Sym& distance) {
      return Panel{{dot_columns_.buffer, distance * dot_columns_.stride + depth.begin, dot_columns_.stride}};
    };
    const Matrix sums = sums_at(rows, task_.columns.size());
    contract(out_, tiling, {rows, {0, task_.dots, schedule_.most_dots}, depth.size(), sums, continues}, rows_from,
             panel_from, prefetcher_);
  }

  Emitter& out_;
  const MatmulSchedule& schedule_;
  const Tiling& tiling_;
  const Operands& operands_;
  const Task& task_;
  const DType dtype_;
  const int lanes_;
  const Sym depth_;
  const Sym most_rows_;
  /// Whether streamed rows are packed for one tile at a time, which keeps them in level 1.
  const bool packs_tiles_;
  RowOperand rows_;
  Prefetcher prefetcher_;
  /// Without either, the panels are read where they lie.
  std::optional<StoredPanels> stored_;
  std::optional<PackedPanels> packed_;
  /// It has a row for each column.
  Matrix dot_columns_;
  Matrix sums_;
};

/// Fewer rows than `fewest` do not suit the schedule.
void emit_task(Emitter& out, const MatmulProblem& problem, const MatmulSchedule& schedule, const Operands& operands,
               const Task& task, int64_t fewest) {
  const auto multiply = [&] { MatmulTask(out, schedule, operands, task).emit(); };
  const auto run = [&] { problem.uses_matrix_unit ? with_matrix_unit(out, multiply) : multiply(); };
  if (const int lanes = out.target.lanes(problem.dtype);
      problem.format == nullptr && !schedule.packs_panels && problem.columns % lanes != 0) {
    // In place, a last vector would be read beyond the matrix.
    MatmulSchedule packing = schedule;
    packing.packs_panels = true;
    packing.tiling.largest.panel_dtype = problem.dtype;
    return out.branch(
        out.is_less(0, task.columns.size() % lanes), [&] { MatmulTask(out, packing, operands, task).emit(); }, run);
  }
  if (fewest == 0) return run();

  // A call with few rows does the same tasks with vector tiles that read the weights as they are.
  MatmulProblem small = problem;
  small.rows = min(problem.rows, fewest - 1);
  small.uses_matrix_unit = small.widens = false;
  MatmulSchedule for_few = choose_schedule(small, out.target, {});
  for_few.column_block = schedule.column_block;
  Task with_few = task;
  if (!problem.has_runs) with_few.rows = whole(small.rows);
  out.branch(
      out.is_less(problem.has_runs ? task.rows.size() : problem.rows, fewest),
      [&] { MatmulTask(out, for_few, operands, with_few).emit(); }, run);
}

}  // namespace

void emit_matmul(Emitter& out) {
  Operands operands = operands_of(*out.group.anchor);
  MatmulProblem problem = problem_of(out, operands);
  const WeightFormat* format = problem.format;
  const bool may_use_unit = out.target.has_matrix_unit && format != nullptr &&
                            (format->is_integer() || !problem.sums_in_order) &&
                            suits_matrix_unit(*format, problem.cell > 0 ? problem.cell : problem.depth);
  const bool may_widen = format != nullptr && format->has_cell_scales();
  const int64_t fewest = may_use_unit ? fewest_matrix_rows(*format) : may_widen ? fewest_rows_to_widen : 0;
  const bool may_have_many = fewest > 0 && !proves_at_most(problem.rows, fewest - 1);
  problem.uses_matrix_unit = may_use_unit && may_have_many;
  problem.widens = may_widen && may_have_many;
  const MatmulSchedule schedule = choose_schedule(problem, out.target, out.group.knobs);
  const auto run = [&](const Task& task) {
    emit_task(out, problem, schedule, operands, task,
              may_have_many && !proves_at_most(fewest, problem.rows) ? fewest : 0);
  };
  problem.has_runs ? for_each_block_of_run(out, schedule, *out.group.anchor, run)
                   : run(take_task(out, schedule, operands));
}

}  // namespace fusee::kernel
