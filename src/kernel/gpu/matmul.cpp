// Operands pass through a ring of stages in shared memory. The sums leave through shared memory too, so that whatever
// way they were worked out, each thread stores neighbouring elements.

#include <fmt/core.h>

#include <algorithm>

#include "kernel/fusion/placement.h"
#include "kernel/gpu/templates.h"
#include "kernel/gpu/tile_product.h"

namespace fusee::kernel::simt {
namespace {

/// With more vectors than this for each thread, the epilogue is a loop, and its other operands are not loaded early.
constexpr int most_unrolled_vectors = 4;
/// Blocks go down so many tiles of rows before they move right, so that what they share is still in level 2.
constexpr int64_t tiles_per_band = 8;

/// Whether the result's rows, and not its columns, are neighbours in memory. Then the product is done transposed.
bool is_stored_turned(const Group& group, const Target& target) {
  const Block trial(group, target, 1);
  const Index index = any_index(group.anchor->sizes());
  const Sym offset = trial.result_offset(index);
  const auto is_contiguous = [&](size_t dim) {
    return group.anchor->sizes()[dim] != 1 && slope(offset, index[dim]) == Sym(1);
  };
  return is_contiguous(index.size() - 2) && !is_contiguous(index.size() - 1);
}

MatmulProblem problem_of(const Group& group, bool is_turned) {
  const Node& anchor = *group.anchor;
  const int last = anchor.rank() - 1;
  MatmulProblem problem{.dtype = tile_dtype(anchor.operands[0]),
                        .batch = product(std::span(anchor.sizes()).first(last - 1)).hint(),
                        .rows = anchor.sizes()[is_turned ? last : last - 1].hint(),
                        .columns = anchor.sizes()[is_turned ? last - 1 : last].hint(),
                        .depth = anchor.operands[0]->sizes()[last].hint(),
                        .streams = std::ranges::all_of(anchor.operands, is_copied_whole)};
  for (const auto& node : group.graph.nodes)
    if (product(node->sizes()) == product(anchor.sizes())) problem.epilogue_cost += node->traits().cost;
  return problem;
}

class Matmul {
 public:
  Matmul(Block& out, const MatmulSchedule& schedule, bool is_turned)
      : out_(out), schedule_(schedule), dtype_(tile_dtype(out.group.anchor->operands[0])) {
    const Node& anchor = *out.group.anchor;
    result_ = {&anchor, {}, is_turned};
    choose_tile();
    left_ = {anchor.operands[is_turned ? 1 : 0], result_.batch, is_turned};
    right_ = {anchor.operands[is_turned ? 0 : 1], result_.batch, !is_turned};
    steps_ = ceil_div(left_.columns(), schedule.depth * schedule.splits);
    sums_ = {out.shared(DType::u8, schedule.shared_bytes(dtype_)).base, compute_type(dtype_)};

    const int results = schedule.rows / schedule.splits * schedule.columns;
    lanes_ = std::clamp(results / out.threads, 1, out.target.lanes(out.group.root().type.dtype));
    lanes_ = std::min(lanes_, schedule.columns);
    vectors_ = std::max(results / (out.threads * lanes_), 1);
  }

  void emit() {
    const Value right_memory =
        advance(sums_.base, schedule_.stages * SharedTile::bytes_per_stage(dtype_, schedule_.rows, schedule_.depth));
    const SharedTile left(out_, left_, schedule_.rows, schedule_.depth, sums_.base);
    const SharedTile right(out_, right_, schedule_.columns, schedule_.depth, right_memory);
    const auto fill = [&](Value stage, const Sym& step, std::optional<bool> settled) {
      const Sym first = (split_ * steps_ + step) * schedule_.depth;
      if (settled != !out_.is_settled(left_.node)) left.fill(stage, first_row_, first);
      if (settled != !out_.is_settled(right_.node)) right.fill(stage, first_column_, first);
    };
    const bool all_fit = proves_at_most(steps_, schedule_.stages);
    const int64_t ahead = all_fit && steps_.is_constant() ? steps_.constant() : schedule_.stages - (all_fit ? 0 : 1);
    std::vector<SideValues> sides(vectors_ <= most_unrolled_vectors ? vectors_ : 0);

    // Weights come in while the kernel before still runs.
    out_.loop(whole(ahead), [&](const Sym& step) { fill(out_.position_of(step), step, true); });
    evaluate_sides(true, sides);
    out_.await_predecessor();
    out_.loop(whole(ahead), [&](const Sym& step) {
      fill(out_.position_of(step), step, false);
      out_.intrinsic(Intrinsic::commit_copies);
    });
    evaluate_sides(false, sides);

    const TileProduct product(out_, schedule_, dtype_);
    out_.loop(whole(steps_), [&](const Sym& step) {
      out_.intrinsic(Intrinsic::await_copies, {out_.integer(ahead - 1, DType::i32)});
      out_.barrier();
      if (!all_fit)
        out_.when(out_.is_less(step + ahead, steps_),
                  [&] { fill(out_.position_of((step + ahead) % schedule_.stages), step + ahead, std::nullopt); });
      out_.intrinsic(Intrinsic::commit_copies);
      product.add(left, right, out_.position_of(step % schedule_.stages));
    });
    if (!steps_.is_constant()) out_.intrinsic(Intrinsic::await_copies, {out_.integer(0, DType::i32)});
    out_.barrier();
    product.write(sums_);
    out_.intrinsic(schedule_.splits > 1 ? Intrinsic::cluster_barrier : Intrinsic::barrier);
    store_results(sides);
  }

 private:
  void choose_tile() {
    const Shape& sizes = result_.node->sizes();
    const Sym row_tiles = ceil_div(result_.rows(), schedule_.rows);
    const Sym band = row_tiles.is_constant() && row_tiles.constant() < 2 * tiles_per_band ? row_tiles
                     : proves_multiple(row_tiles, tiles_per_band)                         ? tiles_per_band
                                                                                          : 1;
    Shape grid(sizes.begin(), sizes.end() - 2);
    const size_t batch_rank = grid.size();
    grid.insert(grid.end(), {row_tiles / band, ceil_div(result_.columns(), schedule_.columns), band, schedule_.splits});
    const Index place = out_.block_in(grid, schedule_.splits);
    result_.batch.assign(place.begin(), place.begin() + static_cast<ptrdiff_t>(batch_rank));
    first_row_ = (place[batch_rank] * band + place[batch_rank + 2]) * schedule_.rows;
    first_column_ = place[batch_rank + 1] * schedule_.columns;
    split_ = place.back();
  }

  /// One of a thread's vectors of results: its row and its number within the tile.
  struct Vector {
    Sym row;
    Sym number;
    /// A thread of a small tile may have none.
    Sym own_row;
  };

  Vector vector_at(const Sym& count) {
    const int per_row = schedule_.columns / lanes_;
    const Sym flat = count * out_.threads + out_.thread_in({out_.threads})[0];
    return {split_ * (schedule_.rows / schedule_.splits) + flat / per_row, flat % per_row, flat / per_row};
  }

  void evaluate_sides(bool settled, std::vector<SideValues>& sides) {
    for (size_t count = 0; count < sides.size(); ++count) {
      const Vector vector = vector_at(static_cast<int64_t>(count));
      const Sym row = out_.clamped(first_row_ + vector.row, result_.rows());
      const Sym number = out_.clamped(first_column_ / lanes_ + vector.number, ceil_div(result_.columns(), lanes_));
      out_.one_vector(number, whole(result_.columns()), lanes_, [&](const Sym& column) {
        out_.evaluate_sides(result_.index(row, column), settled, sides[count]);
      });
    }
  }

  /// Adds up the parts of all workers and blocks, always in the same order.
  Value total_of(const Vector& vector) {
    const Sym row = out_.clamped(vector.row, schedule_.rows);
    const int alignment = std::min(lanes_ * static_cast<int>(byte_size(sums_.dtype)), out_.target.vector_bytes);
    std::optional<Value> total;
    for (int block = 0; block < schedule_.splits; ++block) {
      Value place = out_.address(sums_, row * schedule_.sums_pitch() + vector.number * lanes_);
      if (schedule_.splits > 1)
        place = out_.intrinsic(Intrinsic::peer_memory, {place, out_.integer(block, DType::i32)}, pointer_type);
      for (int worker = 0; worker < schedule_.depth_workers; ++worker) {
        const int64_t bytes = byte_size(sums_.dtype) * worker * schedule_.rows * schedule_.sums_pitch();
        const Value part = load(advance(place, bytes), {sums_.dtype, lanes_}, {}, false, alignment);
        total = total ? *total + part : part;
      }
    }
    return *total;
  }

  void store_vector(const Vector& vector, Value total, const SideValues& sides) {
    out_.within(vector.own_row, schedule_.rows / schedule_.splits, [&](const Sym&) {
      out_.within(first_row_ + vector.row, result_.rows(), [&](const Sym& row) {
        out_.within(
            first_column_ / lanes_ + vector.number, ceil_div(result_.columns(), lanes_), [&](const Sym& number) {
              out_.one_vector(number, whole(result_.columns()), lanes_, [&](const Sym& column) {
                out_.store_anchor(result_.index(row, column), out_.lanes() == 1 ? extract(total, 0) : total, sides);
              });
            });
      });
    });
  }

  void store_results(const std::vector<SideValues>& sides) {
    if (sides.empty())
      out_.loop(whole(vectors_),
                [&](const Sym& count) { store_vector(vector_at(count), total_of(vector_at(count)), {}); });
    std::vector<Value> totals;
    for (int count = 0; count < std::ssize(sides); ++count) totals.push_back(total_of(vector_at(count)));
    for (int count = 0; count < std::ssize(sides); ++count) store_vector(vector_at(count), totals[count], sides[count]);
    // A block's shared memory goes with it.
    if (schedule_.splits > 1) out_.intrinsic(Intrinsic::cluster_barrier);
  }

  Block& out_;
  const MatmulSchedule& schedule_;
  const DType dtype_;
  MatrixOperand result_;
  /// The depth runs along the columns of both.
  MatrixOperand left_;
  MatrixOperand right_;
  Sym first_row_;
  Sym first_column_;
  Sym split_;
  Sym steps_;
  Buffer sums_;
  /// Each thread stores so many vectors of so many lanes.
  int vectors_ = 0;
  int lanes_ = 0;
};

}  // namespace

Kernels generate_matmul(const Group& group, const Target& target) {
  const bool is_turned = is_stored_turned(group, target);
  const MatmulSchedule schedule = choose_schedule(problem_of(group, is_turned), *target.gpu, group.knobs);
  Block out(group, target, schedule.threads());
  Matmul(out, schedule, is_turned).emit();
  Kernel kernel = out.finish();
  kernel.function.name +=
      fmt::format("_in_{}x{}x{}_by_{}", schedule.rows, schedule.columns, schedule.depth, schedule.splits);
  return {kernel};
}

}  // namespace fusee::kernel::simt
