// Attention for one query, as in a step of decoding. A task is one head, and the lanes run along its features, so keys
// and values are read once, where they lie, also in the pages of a cache. Blocks of keys that the mask rules out are
// not read at all. Hidden keys before the first only rotate the lanes' totals, which changes no bit of their sum.
#include <cmath>

#include "graph/index_values.h"
#include "kernel/cpu/gemm/slab.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/placement.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

/// Memory delivers about this much to one core while it answers one request.
constexpr int64_t streaming_distance = 4096;
constexpr int64_t cache_line = 64;
/// Masks often hide keys with the lowest float in place of minus infinity. Beside a score above half of this, those
/// get a weight of exactly 0.
constexpr double hiding_entry = -1e38;

class AttentionStep {
 public:
  explicit AttentionStep(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        dtype_(anchor_.type.dtype),
        lanes_(out.target.lanes(dtype_)),
        batch_(out.task_in({anchor_.sizes().begin(), anchor_.sizes().end() - 2})),
        key_{anchor_.operands[1], batch_},
        value_{anchor_.operands[2], batch_},
        keys_(whole(key_.rows())),
        blocks_(ceil_div(key_.rows(), lanes_)),
        scores_(out.scratch(dtype_, blocks_ * lanes_)),
        visible_(out.scratch(DType::i64, blocks_)),
        count_(out.integer(0)) {}

  void emit() {
    const Value highest = score();
    const Value shift = select(equal(highest, number(-INFINITY)), number(0), highest);
    const Variable total(splat(number(0), lanes_));
    std::vector<Variable> sums;
    while (std::ssize(sums) < vectors_of(value_)) sums.emplace_back(splat(number(0), lanes_));
    out_.repeat(out_.integer(0), count_.get(), [&](Value entry) {
      const Sym block = out_.bind(out_.read(visible_, out_.bind(entry, blocks_)), blocks_);
      const Value place = out_.address(scores_, block * lanes_);
      const Value weights = exp_of_negative(load(place, {dtype_, lanes_}) - shift);
      store(place, weights);
      total.set(total.get() + weights);
      out_.loop(piece(block, lanes_, keys_.extent), [&](const Sym& key) {
        const std::vector<Value> row = row_of(value_, key);
        for (size_t i = 0; i < row.size(); ++i) sums[i].set(fma(out_.read(scores_, key), row[i], sums[i].get()));
      });
    });
    const Value sum = sum_of_lanes(total.get());
    const Value inverse = number(1) / sum;
    const Value factor = anchor_.zeroes_masked_rows() ? select(equal(sum, number(0)), number(0), inverse) : inverse;
    const Buffer result = out_.scratch(dtype_, std::ssize(sums) * lanes_);
    for (int64_t i = 0; i < std::ssize(sums); ++i) store(out_.address(result, i * lanes_), sums[i].get() * factor);
    out_.vector_loop(whole(value_.columns()), lanes_, [&](const Sym& feature) {
      out_.store_anchor(Slab{&anchor_, batch_}.index(0, feature), out_.read(result, feature));
    });
  }

 private:
  Value number(double value) const { return out_.number(value, dtype_); }
  int64_t vectors_of(const Slab& slab) const { return ceil_div(slab.columns(), lanes_).constant(); }

  /// The memory from the first feature of a key or a value on.
  Buffer start_of(const Slab& slab, const Sym& key) {
    const Node* node = slab.node;
    Index index = slab.index(key, 0);
    for (; node->is(Family::view); node = node->operands[0]) index = source_index(*node, index);
    if (node->op == Prim::gather) {
      Index picked;
      for (const Sym& size : node->operands[0]->sizes()) {
        const Node* positions = node->operands[picked.size() + 1];
        const std::optional<Sym> known = index_value(*positions, index);
        picked.push_back(known ? *known : out_.bind(out_.evaluate(positions, index), size));
      }
      std::tie(node, index) = std::pair(node->operands[0], picked);
    }
    const Location first = locate(node, index);
    return {out_.address(out_.buffer_of(first.base), first.offset), first.base->type.dtype};
  }

  /// A key or a value, padded with zeros.
  std::vector<Value> row_of(const Slab& slab, const Sym& key) {
    const auto [start, stored_type, never_changes] = start_of(slab, key);
    const int64_t size = byte_size(stored_type);
    const int64_t features = slab.columns().constant();
    const Sym later = min(key + ceil_div(streaming_distance, features * size), keys_.end - 1);
    const Value ahead = start_of(slab, out_.bind(out_.value_of(later), keys_.extent)).base;
    for (int64_t line = 0; line < features * size; line += cache_line) prefetch(advance(ahead, line), 2);
    std::vector<Value> row;
    for (int64_t first = 0; first < features; first += lanes_) {
      Mask mask;
      if (first + lanes_ > features)
        mask = out_.lane_numbers(lanes_, DType::i32) < out_.integer(features - first, DType::i32);
      row.push_back(cast(load(advance(start, first * size), {stored_type, lanes_}, mask), dtype_));
    }
    return row;
  }

  std::vector<Value> query() {
    const Buffer padded = out_.scratch(dtype_, vectors_of(key_) * lanes_);
    out_.vector_loop(whole(key_.columns()), lanes_, [&](const Sym& feature) {
      const Slab slab{anchor_.operands[0], batch_};
      out_.write_padded(padded, feature, cast(out_.evaluate(slab.node, slab.index(0, feature)), dtype_));
    });
    std::vector<Value> vectors;
    for (int64_t i = 0; i < vectors_of(key_); ++i)
      vectors.push_back(load(out_.address(padded, i * lanes_), {dtype_, lanes_}));
    return vectors;
  }

  /// Keys past the end repeat the last one.
  Value products(const std::vector<Value>& query, const Sym& block) {
    std::vector<Value> sums;
    for (int lane = 0; lane < lanes_; ++lane) {
      const Sym key = out_.bind(out_.value_of(min(block * lanes_ + lane, keys_.end - 1)), keys_.extent);
      const std::vector<Value> row = row_of(key_, key);
      Value& sum = sums.emplace_back(query[0] * row[0]);
      for (size_t i = 1; i < row.size(); ++i) sum = fma(query[i], row[i], sum);
    }
    return combine_lanes(sums, std::plus()) * anchor_.scale();
  }

  /// Lists the blocks that have a visible key, stores their scores, and returns the highest.
  Value score() {
    const Node* mask = anchor_.operands.size() == 4 ? anchor_.operands[3] : nullptr;
    if (mask == nullptr || (mask->type.dtype == DType::boolean && anchor_.fill() == -INFINITY))
      return score_above(number(-INFINITY));
    const Variable highest(number(-INFINITY));
    out_.repeat(out_.integer(0), out_.integer(2), [&](Value attempt) {
      out_.branch(highest.get() < number(hiding_entry / 2), [&] {
        count_.set(out_.integer(0));
        highest.set(score_above(select(attempt < out_.integer(1), number(hiding_entry), number(-INFINITY))));
      });
    });
    return highest.get();
  }

  /// The same, where the mask hides a key with an entry up to `floor`.
  Value score_above(Value floor) {
    const std::vector<Value> query = this->query();
    const Node* mask = anchor_.operands.size() == 4 ? anchor_.operands[3] : nullptr;
    const bool is_boolean = mask != nullptr && mask->type.dtype == DType::boolean;
    const Variable highest(splat(number(-INFINITY), lanes_));
    out_.loop(whole(blocks_), [&](const Sym& block) {
      Value entry = mask != nullptr ? out_.number(0, is_boolean ? DType::boolean : dtype_) : number(0);
      const Variable entries(splat(entry, lanes_));
      if (mask != nullptr)
        out_.one_vector(block, keys_, lanes_, [&](const Sym& key) {
          entries.set(cast(out_.evaluate(mask, Slab{mask, batch_}.index(0, key)), entry.dtype()));
        });
      entry = entries.get();
      const Value left = cast(out_.value_of(min(keys_.end - block * lanes_, lanes_)), DType::i32);
      const Value exists = out_.lane_numbers(lanes_, DType::i32) < left;
      const Value added = is_boolean ? select(entry, number(0), number(anchor_.fill())) : entry;
      out_.branch(any(exists & !(added <= floor)), [&] {
        const Value plain = products(query, block);
        const Value masked = is_boolean ? select(entry, plain, number(anchor_.fill())) : plain + entry;
        const Value scores = select(exists, masked, number(-INFINITY));
        store(out_.address(scores_, block * lanes_), scores);
        highest.set(larger(highest.get(), scores));
        out_.write(visible_, out_.bind(count_.get(), blocks_), out_.value_of(block));
        count_.set(count_.get() + 1);
      });
    });
    Value best = highest.get();
    while (best.lanes() > 1) best = larger(half_of(best, 0), half_of(best, 1));
    return best;
  }

  Emitter& out_;
  const Node& anchor_;
  const DType dtype_;
  const int lanes_;
  const Index batch_;
  const Slab key_;
  const Slab value_;
  const Range keys_;
  const Sym blocks_;
  const Buffer scores_;
  const Buffer visible_;
  const Variable count_;
};

}  // namespace

bool emit_attention_step(Emitter& out) {
  const Node& anchor = *out.group.anchor;
  if (!attends_by_steps(anchor, out.target)) return false;
  for (const Node* operand : {anchor.operands[1], anchor.operands[2]}) {
    const auto memory = in_memory(out, {operand, Index(anchor.rank() - 2)});
    if (!(memory && memory->column_stride == 1) && !has_gathered_rows(operand)) return false;
  }
  AttentionStep(out).emit();
  return true;
}

}  // namespace fusee::kernel
