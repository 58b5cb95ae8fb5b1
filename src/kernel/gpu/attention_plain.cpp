// The threads that share some rows first divide the keys among them, and then the features. The weights pass through
// shared memory in between.

#include <algorithm>
#include <cmath>

#include "kernel/gpu/attention_tile.h"

namespace fusee::kernel::simt {
namespace {

class PlainAttention {
 public:
  explicit PlainAttention(const AttentionTile& tile)
      : tile_(tile),
        out_(tile.out),
        schedule_(tile.schedule),
        dtype_(compute_type(tile.operands.dtype)),
        query_(tile_for(tile.operands.query(tile.batch), schedule_.rows, schedule_.depth)),
        key_(tile_for(tile.operands.key(tile.batch), schedule_.keys, schedule_.depth)),
        value_(tile_for(tile.operands.value(tile.batch), schedule_.keys, schedule_.features)),
        weights_(out_.shared(dtype_, schedule_.rows * schedule_.weights_pitch())),
        peaks_(out_.shared(dtype_, schedule_.rows * schedule_.key_workers)),
        stage_(out_.integer(0, DType::i32)),
        own_keys_(schedule_.keys / schedule_.key_workers),
        parts_(ceil_div(tile.operands.depth, schedule_.depth)) {
    const Index place = out_.thread_in({schedule_.row_workers, schedule_.key_workers});
    worker_ = place[1];
    const int own_features = schedule_.features / schedule_.key_workers;
    lanes_ = std::min(own_features & -own_features, out_.target.lanes(tile.operands.dtype));
    for (int row = 0; row < schedule_.rows; row += schedule_.row_workers)
      rows_.push_back(
          {place[0] + row, Variable(number(-INFINITY)), Variable(number(0)), zeros(own_features / lanes_, lanes_)});
  }

  void emit() {
    out_.await_predecessor();
    if (parts_ == 1) query_.fill(stage_, tile_.first_row, 0);
    out_.loop(tile_.steps_in_reach(), [&](const Sym& step) {
      value_.fill(stage_, step * schedule_.keys, tile_.first_feature);
      weigh(scores_of(step));
      out_.barrier();
      add_values();
      out_.barrier();
    });
    for (const Row& row : rows_)
      for (int i = 0; i < std::ssize(row.sums); ++i)
        tile_.deliver(row.position, vector_number(i), {row.highest.get(), row.total.get(), row.sums[i].get()});
  }

 private:
  struct Row {
    Sym position;
    Variable highest;
    Variable total;
    std::vector<Variable> sums;
  };

  SharedTile tile_for(const MatrixOperand& operand, int rows, int columns) const {
    return {out_, operand, rows, columns, out_.shared(tile_.operands.dtype, rows * columns).base};
  }
  Value number(double value) const { return out_.number(value, dtype_); }
  std::vector<Variable> zeros(int count, int lanes) const {
    std::vector<Variable> variables;
    for (int i = 0; i < count; ++i) variables.emplace_back(splat(number(0), lanes));
    return variables;
  }
  Sym vector_number(int i) const { return worker_ + i * schedule_.key_workers; }
  Value read(const SharedTile& from, const Sym& row, const Sym& column, int count) const {
    return cast(from.read(stage_, tile_.as_i32(row), tile_.as_i32(column), count), dtype_);
  }
  Value read(const Buffer& from, const Sym& offset, int count) const {
    const int bytes = std::min(count * static_cast<int>(byte_size(dtype_)), out_.target.vector_bytes);
    return load(out_.address(from, offset), {dtype_, count}, {}, false, bytes);
  }

  /// For each of the thread's rows, a lane per key.
  std::vector<Value> scores_of(const Sym& step) const {
    std::vector<Sym> positions;
    for (const Row& row : rows_) positions.push_back(row.position);
    const std::vector<Variable> products = zeros(static_cast<int>(rows_.size()), own_keys_);
    const auto masks = tile_.masks_of(positions, step, {worker_, own_keys_, 1, schedule_.key_workers});
    out_.loop(whole(max(parts_, 1)), [&](const Sym& part) {
      key_.fill(stage_, step * schedule_.keys, part * schedule_.depth);
      if (parts_ != 1) query_.fill(stage_, tile_.first_row, part * schedule_.depth);
      out_.intrinsic(Intrinsic::commit_copies);
      out_.intrinsic(Intrinsic::await_copies, {out_.integer(0, DType::i32)});
      out_.barrier();
      add_products(products);
      if (parts_ != 1) out_.barrier();
    });
    std::vector<Value> scores;
    for (size_t i = 0; i < rows_.size(); ++i) scores.push_back(tile_.scores_of(products[i].get(), masks[i]));
    return scores;
  }

  void add_products(const std::vector<Variable>& products) const {
    const int count = out_.target.lanes(tile_.operands.dtype);
    out_.loop(whole(schedule_.depth / count), [&](const Sym& slice) {
      std::vector<Value> keys;
      for (int i = 0; i < own_keys_; ++i) keys.push_back(read(key_, vector_number(i), slice * count, count));
      for (size_t i = 0; i < rows_.size(); ++i) {
        const Value query = read(query_, rows_[i].position, slice * count, count);
        Value sums = products[i].get();
        for (int k = 0; k < count; ++k) {
          std::vector<Value> column;
          for (Value key : keys) column.push_back(extract(key, k));
          sums = fma(extract(query, k), vector_of(column), sums);
        }
        products[i].set(sums);
      }
    });
  }

  /// One step of the online softmax: turns scores into weights, and brings earlier sums to the new highest score.
  void weigh(const std::vector<Value>& scores) const {
    for (size_t i = 0; i < rows_.size(); ++i)
      out_.write(peaks_, rows_[i].position * schedule_.key_workers + worker_, highest_lane(scores[i]));
    out_.barrier();
    for (size_t i = 0; i < rows_.size(); ++i) {
      const Row& row = rows_[i];
      const Value peaks = read(peaks_, row.position * schedule_.key_workers, schedule_.key_workers);
      const Value highest = higher(highest_lane(peaks), row.highest.get());
      const Value weights = weights_of(scores[i], highest);
      for (int key = 0; key < own_keys_; ++key)
        out_.write(weights_, row.position * schedule_.weights_pitch() + vector_number(key), extract(weights, key));
      const Value decay = weights_of(row.highest.get(), highest);
      row.highest.set(highest);
      row.total.set(row.total.get() * decay);
      for (const Variable& sum : row.sums) sum.set(sum.get() * decay);
    }
  }

  void add_values() const {
    const int count = out_.target.lanes(dtype_);
    out_.loop(whole(schedule_.keys / count), [&](const Sym& slice) {
      std::vector<Value> weights;
      for (const Row& row : rows_) {
        weights.push_back(read(weights_, row.position * schedule_.weights_pitch() + slice * count, count));
        row.total.set(row.total.get() + total_of_lanes(weights.back()));
      }
      for (int i = 0; i < std::ssize(rows_[0].sums); ++i) {
        std::vector<Value> values;
        for (int k = 0; k < count; ++k)
          values.push_back(read(value_, slice * count + k, vector_number(i) * lanes_, lanes_));
        for (size_t row = 0; row < rows_.size(); ++row) {
          Value sums = rows_[row].sums[i].get();
          for (int k = 0; k < count; ++k) sums = fma(extract(weights[row], k), values[k], sums);
          rows_[row].sums[i].set(sums);
        }
      }
    });
  }

  const AttentionTile& tile_;
  Block& out_;
  const AttentionSchedule& schedule_;
  const DType dtype_;
  const SharedTile query_;
  const SharedTile key_;
  const SharedTile value_;
  const Buffer weights_;
  /// Each thread's highest score of each row.
  const Buffer peaks_;
  const Value stage_;
  const int own_keys_;
  /// Queries and keys come in so many parts.
  const Sym parts_;
  Sym worker_;
  int lanes_ = 0;
  std::vector<Row> rows_;
};

}  // namespace

void attend_with_plain_threads(const AttentionTile& tile) { PlainAttention(tile).emit(); }

}  // namespace fusee::kernel::simt
