// A warp keeps its scores in registers, where the first product leaves them just as the second takes them. Warps that
// share rows take different keys, and meet only at the end.

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernel/gpu/attention_tile.h"

namespace fusee::kernel::simt {
namespace {

/// The sums in 16 bytes.
constexpr int piece = 4;
constexpr int threads_per_row = 4;

class WarpAttention {
 public:
  explicit WarpAttention(const AttentionTile& tile)
      : tile_(tile),
        out_(tile.out),
        schedule_(tile.schedule),
        dtype_(tile.operands.dtype),
        memory_(out_.shared(DType::u8, schedule_.shared_bytes(dtype_)).base),
        query_(out_, tile.operands.query(tile.batch), schedule_.rows, schedule_.depth, memory_),
        key_(out_, tile.operands.key(tile.batch), schedule_.keys, schedule_.depth, memory_after(0)),
        value_(out_, turned_values(), schedule_.features, schedule_.keys,
               memory_after(schedule_.stages * schedule_.keys)),
        own_keys_(schedule_.keys / schedule_.key_workers),
        strips_(schedule_.rows / schedule_.row_workers / 16) {
    out_.assume_at_most(tile.operands.depth, schedule_.depth);
    const Index place = out_.thread_in({schedule_.key_workers, schedule_.row_workers, 8, threads_per_row});
    key_worker_ = place[0];
    first_row_ = place[1] * strips_ * 16;
    pair_ = place[3];
    for (int i = 0; i < 2 * strips_; ++i) {
      rows_.push_back(first_row_ + i * 8 + place[2]);
      highest_.emplace_back(number(-INFINITY));
      totals_.emplace_back(number(0));
    }
    for (int i = 0; i < strips_ * schedule_.features / 8; ++i) sums_.emplace_back(splat(number(0), 4));
    const auto spread = static_cast<int>(std::bit_ceil<unsigned>(schedule_.rows * schedule_.features / out_.threads));
    lanes_ = std::min({spread, out_.target.lanes(out_.group.root().type.dtype), 2 * piece});
  }

  void emit() {
    query_.prepare(tile_.first_row, 0);
    key_.prepare(tile_.steps.begin * schedule_.keys, 0);
    value_.prepare(tile_.first_feature, tile_.steps.begin * schedule_.keys);
    out_.await_predecessor();
    schedule_.stages == 1 ? take_all_keys() : walk_keys();
    out_.barrier();
    write_parts();
    out_.barrier();
    merge_parts();
  }

 private:
  using Masks = std::vector<AttentionTile::RowMask>;

  Value number(double value) const { return out_.number(value, DType::f32); }
  Value i32(int value) const { return out_.integer(value, DType::i32); }
  Value memory_after(int keys) const {
    return advance(memory_, SharedTile::bytes_per_stage(dtype_, schedule_.rows + keys, schedule_.depth));
  }
  MatrixOperand turned_values() const {
    MatrixOperand values = tile_.operands.value(tile_.batch);
    values.is_turned = true;
    return values;
  }

  void await_copies(int batches_left) const {
    out_.intrinsic(Intrinsic::await_copies, {i32(batches_left)});
    out_.barrier();
  }
  void commit_copies() const { out_.intrinsic(Intrinsic::commit_copies); }
  void fill_queries() const { query_.fill(i32(0), tile_.first_row, 0); }
  Masks masks_of(const Sym& step) const {
    return tile_.masks_of(rows_, step, {key_worker_ * own_keys_ + pair_ * 2, own_keys_ / 8, 2, 8});
  }

  /// Everything is asked for at once, and the scores are worked out while the values arrive.
  void take_all_keys() {
    if (query_.copies_in_background()) fill_queries();
    key_.fill(i32(0), 0, 0);
    commit_copies();
    const Masks masks = masks_of(0);
    value_.fill(i32(0), tile_.first_feature, 0);
    commit_copies();
    if (!query_.copies_in_background()) fill_queries();
    // Otherwise ptxas moves some of the mask's loads past the wait.
    if (masks[0].entries) out_.barrier();
    await_copies(1);
    const std::vector<Value> weights = weigh(products(i32(0)), masks);
    await_copies(0);
    add_values(i32(0), weights);
  }

  void walk_keys() {
    const auto fill = [&](const Sym& step) {
      key_.fill(tile_.as_i32(step % 2), step * schedule_.keys, 0);
      value_.fill(tile_.as_i32(step % 2), tile_.first_feature, step * schedule_.keys);
    };
    fill(tile_.steps.begin);
    fill_queries();
    commit_copies();
    const Range steps = tile_.steps_in_reach();
    out_.loop(steps, [&](const Sym& step) {
      const Masks masks = masks_of(step);
      await_copies(0);
      out_.when(out_.is_less(step + 1, steps.end), [&] { fill(step + 1); });
      commit_copies();
      const Value stage = tile_.as_i32(step % 2);
      const auto attend = [&] { add_values(stage, weigh(products(stage), masks)); };
      schedule_.skips_hidden_steps ? out_.when(shows_any(masks), attend) : attend();
    });
    // A block without steps has not waited yet.
    out_.intrinsic(Intrinsic::await_copies, {i32(0)});
  }

  /// For each of the thread's rows, a lane per key.
  std::vector<Value> products(Value stage) const {
    const int columns = own_keys_ / 8;
    std::vector<Value> sums(strips_ * columns, number(0));
    for (int k = 0; k < schedule_.depth; k += 16) {
      std::vector<Value> lefts;
      for (int strip = 0; strip < strips_; ++strip)
        lefts.push_back(query_.left_fragment(i32(0), tile_.as_i32(first_row_) + strip * 16, i32(k)));
      for (int column = 0; column < columns; column += 2) {
        const Value right = key_.right_fragments(stage, tile_.as_i32(key_worker_ * own_keys_) + column * 8, i32(k));
        for (int i = 0; i < 2 * strips_; ++i) {
          Value& sum = sums[i / 2 * columns + column + i % 2];
          sum = multiply_fragments(dtype_, lefts[i / 2], right, i % 2, sum);
        }
      }
    }
    std::vector<Value> by_row;
    for (int row = 0; row < 2 * strips_; ++row) {
      std::vector<Value> lanes;
      for (int i = 0; i < 2 * columns; ++i)
        lanes.push_back(extract(sums[row / 2 * columns + i / 2], row % 2 * 2 + i % 2));
      by_row.push_back(vector_of(lanes));
    }
    return by_row;
  }

  /// Combines the values of so many neighbouring threads.
  Value across(int threads, Value value, Value (*combine)(Value, Value)) const {
    const Value thread = out_.intrinsic(Intrinsic::thread, {}, {DType::i32});
    for (int distance = 1; distance < threads; distance *= 2)
      value = combine(value, out_.intrinsic(Intrinsic::exchange, {value, thread ^ i32(distance)}, value.type()));
    return value;
  }

  /// Whether a bool mask shows the warp any key.
  Value shows_any(const Masks& masks) const {
    Value shown = *masks[0].entries;
    for (const auto& mask : masks) shown = shown | *mask.entries;
    return cast(across(warp_size, cast(any(shown), DType::i32), operator|), DType::boolean);
  }

  Variable& sum(int strip, int column) { return sums_[strip * schedule_.features / 8 + column]; }

  /// One step of the online softmax: turns products into weights, and brings earlier sums to the new highest score.
  std::vector<Value> weigh(const std::vector<Value>& products, const Masks& masks) {
    const bool has_earlier = schedule_.stages > 1;
    std::vector<Value> weights;
    std::vector<Value> decays;
    for (size_t row = 0; row < rows_.size(); ++row) {
      const Value scores = tile_.scores_of(products[row], masks[row]);
      Value highest = across(threads_per_row, highest_lane(scores), higher);
      if (has_earlier) highest = higher(highest, highest_[row].get());
      weights.push_back(weights_of(scores, highest));
      Value total = total_of_lanes(weights.back());
      if (has_earlier) {
        decays.push_back(weights_of(highest_[row].get(), highest));
        total = fma(totals_[row].get(), decays.back(), total);
      }
      highest_[row].set(highest);
      totals_[row].set(total);
    }
    for (int strip = 0; has_earlier && strip < strips_; ++strip) {
      const Value decay = shuffle(decays[2 * strip], decays[2 * strip + 1], {0, 0, 1, 1});
      for (int column = 0; column < schedule_.features / 8; ++column)
        sum(strip, column).set(sum(strip, column).get() * decay);
    }
    return weights;
  }

  /// The weights of 16 keys, from lane `at` of a strip's two rows, as a left fragment.
  Value fragment_of(Value upper, Value lower, int at) const {
    const int below = upper.lanes() + at;
    const Value halves =
        cast(shuffle(upper, lower, {at, at + 1, below, below + 1, at + 2, at + 3, below + 2, below + 3}), dtype_);
    return out_.emit({.op = Op::bitcast, .type = {DType::i32, 4}, .operands = {halves.id}});
  }

  void add_values(Value stage, const std::vector<Value>& weights) {
    std::vector<Value> sums;
    for (const Variable& variable : sums_) sums.push_back(variable.get());
    const int columns = schedule_.features / 8;
    for (int k = 0; k < own_keys_; k += 16) {
      std::vector<Value> lefts;
      for (int strip = 0; strip < strips_; ++strip)
        lefts.push_back(fragment_of(weights[2 * strip], weights[2 * strip + 1], k / 4));
      for (int column = 0; column < columns; column += 2) {
        const Value right = value_.right_fragments(stage, i32(column * 8), tile_.as_i32(key_worker_ * own_keys_) + k);
        for (int i = 0; i < 2 * strips_; ++i) {
          Value& sum = sums[i / 2 * columns + column + i % 2];
          sum = multiply_fragments(dtype_, lefts[i / 2], right, i % 2, sum);
        }
      }
    }
    for (size_t i = 0; i < sums.size(); ++i) sums_[i].set(sums[i]);
  }

  /// Where a worker leaves a sum. A reader of two pieces finds them in the two halves of the line, so that neighbours
  /// read neighbouring banks.
  Value sum_place(const Sym& worker, const Sym& row, const Sym& feature) const {
    const Sym spread =
        feature / (2 * piece) * piece + feature / piece % 2 * (schedule_.features / 2 + piece) + feature % piece;
    return place_in_line(worker, row, lanes_ > piece ? spread : feature);
  }
  /// The highest score and the total take the line's last piece.
  Value softmax_place(const Sym& worker, const Sym& row) const {
    return place_in_line(worker, row, schedule_.sums_pitch() - piece);
  }
  Value place_in_line(const Sym& worker, const Sym& row, const Sym& position) const {
    return out_.address({memory_, DType::f32}, (worker * schedule_.rows + row) * schedule_.sums_pitch() + position);
  }

  void write_parts() {
    constexpr int pair_bytes = 8;
    for (int row = 0; row < 2 * strips_; ++row) {
      const Value softmax = vector_of({highest_[row].get(), across(threads_per_row, totals_[row].get(), operator+)});
      for (int column = 0; column < schedule_.features / 8; ++column)
        store(sum_place(key_worker_, rows_[row], column * 8 + pair_ * 2), half_of(sum(row / 2, column).get(), row % 2),
              {}, pair_bytes);
      store(softmax_place(key_worker_, rows_[row]), softmax, out_.is_less(pair_, 1), pair_bytes);
    }
  }

  void merge_parts() const {
    const auto read = [&](Value place, int lanes) { return load(place, {DType::f32, lanes}, {}, false, lanes * 4); };
    const int per_row = schedule_.features / lanes_;
    const int vectors = schedule_.rows * per_row;
    out_.loop(whole(ceil_div(vectors, out_.threads)), [&](const Sym& round) {
      out_.within(round * out_.threads + out_.thread_in({out_.threads})[0], vectors, [&](const Sym& flat) {
        const Sym row = flat / per_row;
        const Sym feature = flat % per_row * lanes_;
        std::vector<PartialAttention> parts;
        for (int worker = 0; worker < schedule_.key_workers; ++worker) {
          const Value softmax = read(softmax_place(worker, row), 2);
          Value sums = read(sum_place(worker, row, feature), std::min(lanes_, piece));
          if (lanes_ > piece)
            sums = shuffle(sums, read(sum_place(worker, row, feature + piece), piece), {0, 1, 2, 3, 4, 5, 6, 7});
          parts.push_back({extract(softmax, 0), extract(softmax, 1), sums});
        }
        tile_.deliver(row, flat % per_row, merged(parts));
      });
    });
  }

  const AttentionTile& tile_;
  Block& out_;
  const AttentionSchedule& schedule_;
  const DType dtype_;
  /// It holds the tiles, and afterwards the workers' parts.
  const Value memory_;
  const SharedTile query_;
  const SharedTile key_;
  const SharedTile value_;
  /// The warp has so many of a step's keys, and so many strips of 16 rows.
  const int own_keys_;
  const int strips_;
  Sym key_worker_;
  Sym first_row_;
  /// Which two of every 8 columns the thread holds.
  Sym pair_;
  /// The thread has two rows of each strip.
  std::vector<Sym> rows_;
  std::vector<Variable> highest_;
  std::vector<Variable> totals_;
  std::vector<Variable> sums_;
  /// Results are stored in vectors of so many.
  int lanes_ = 0;
};

}  // namespace

void attend_with_tensor_cores(const AttentionTile& tile) { WarpAttention(tile).emit(); }

}  // namespace fusee::kernel::simt
