// A task is one panel of one head's queries. The lanes run along the queries, so keys and values are the broadcast
// operands of both products, and the softmax needs no work across lanes. In bf16, both products take pairs if the
// processor can, and the softmax's weights are rounded to bf16, as they are in PyTorch.

#include <algorithm>
#include <cmath>

#include "graph/spans.h"
#include "kernel/cpu/gemm/matrix_tiles.h"
#include "kernel/cpu/gemm/panel_operand.h"
#include "kernel/cpu/gemm/row_operand.h"
#include "kernel/cpu/templates.h"
#include "kernel/ir/exponentials.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

/// The scores of this many tiles of keys are held at a time. They fit in level 1 beside the queries.
constexpr int64_t usual_key_tiles = 22;

/// Keys that are packed come in blocks of whole tiles, vectors and cells.
constexpr int64_t packed_key_unit = 96;

Microkernel tile_for(Emitter& out) {
  const Node& anchor = *out.group.anchor;
  const Microkernel tile = wide_tile(out.target, anchor.type.dtype);
  const auto is_contiguous = [&](int operand, bool transposed) {
    const auto memory = in_memory(out, {anchor.operands[operand], Index(anchor.rank() - 2), transposed});
    return memory && memory->column_stride == 1;
  };
  const Sym& features = anchor.operands[0]->sizes().back();
  const bool has_pairs_of_values = is_contiguous(2, true);
  if (out.target.bf16_pairs == Target::Bf16Pairs::none || anchor.operands[0]->type.dtype != DType::bf16 ||
      !proves_multiple(features, 2) || !is_contiguous(1, false) || !(has_pairs_of_values || is_contiguous(2, false)))
    return tile;
  const bool suits_unit =
      out.target.has_matrix_unit && has_pairs_of_values && proves_multiple(features, WeightFormat::group);
  return suits_unit ? matrix_tile() : in_pairs(tile);
}

int64_t key_block_for(const Emitter& out, const Microkernel& tile) {
  const Node& anchor = *out.group.anchor;
  if (anchor.operands[2]->type.dtype == anchor.type.dtype)
    return tile.rows * out.group.knobs.pick("key_tiles", usual_key_tiles, {8, 11, 16, 33, 44});
  return out.group.knobs.pick("keys", packed_key_unit, {2 * packed_key_unit, 3 * packed_key_unit});
}

class Attention {
 public:
  Attention(Emitter& out, const Microkernel& tile)
      : out_(out),
        anchor_(*out.group.anchor),
        dtype_(anchor_.type.dtype),
        lanes_(out.target.lanes(dtype_)),
        tile_(tile),
        width_(tile_.vectors * lanes_),
        key_block_(key_block_for(out, tile)),
        mask_(anchor_.operands.size() >= 4 ? anchor_.operands[3] : nullptr) {}

  void emit() {
    const Shape& padded = has_spans(anchor_) ? mask_->sizes() : anchor_.sizes();
    Shape grid(padded.begin(), padded.end() - 1);
    grid.back() = ceil_div(grid.back(), width_);
    Index place = out_.task_in(grid);
    const Sym task = offset_of(place, contiguous_strides(grid));
    const Sym panel = place.back();
    place.pop_back();
    head_ = head_at(place);
    queries_ = head_.panel(panel, width_);
    if (!has_packed_queries(anchor_)) return attend(grid, task + 1);
    // The panels beyond a sequence's span are tasks with nothing to do.
    const Sym next_task =
        task + 1 + (grid.back() - panel - 1) * min(max(queries_.begin + width_ + 1 - head_.query_count, 0), 1);
    out_.branch(out_.is_less(queries_.begin, queries_.end), [&] { attend(grid, next_task); });
  }

 private:
  /// One head of one sequence.
  struct Head {
    Slab query;
    Slab key;
    Slab value;
    Slab result;
    /// Null `node` without a mask.
    Slab mask;
    /// The mask's column for the first key.
    Sym first_key;
    Sym query_count;
    Sym key_count;

    Range panel(const Sym& number, int width) const {
      if (query_count == query.columns()) return piece(number, width, query_count);
      return {number * width, min((number + 1) * width, query_count), query.columns()};
    }
  };

  Head head_at(const Index& batch) {
    const std::vector<Node*>& operands = anchor_.operands;
    Head head{{operands[0], batch, true},
              {operands[1], batch},
              {operands[2], batch, true},
              {&anchor_, batch, true},
              {mask_, batch}};
    head.query_count = head.query.columns();
    head.key_count = head.key.rows();
    if (!has_spans(anchor_)) return head;
    const auto entry = [&](int column, const Sym& extent) {
      return out_.bind(out_.evaluate(operands[4], {batch[0], column}), extent);
    };
    const Sym row = entry(span_row, head.key.rows());
    head.first_key = entry(span_position, mask_->sizes().back());
    head.key_count = entry(span_length, head.key.rows() + 1);
    std::vector packed{&head.key, &head.value};
    if (has_packed_queries(anchor_)) {
      packed.insert(packed.end(), {&head.query, &head.result});
      head.mask.first = head.first_key;
      head.query_count = head.key_count;
    }
    for (Slab* slab : packed) {
      slab->batch[0] = 0;
      slab->first = row;
    }
    return head;
  }

  void attend(const Shape& grid, const Sym& next_task) {
    const Slab& query = head_.query;
    const Tiling for_scores(tile_, out_.target, head_.key.rows(), query.columns());
    const Tiling for_results(tile_, out_.target, head_.value.rows(), query.columns());
    PackedPanels query_panel(out_, for_scores, width_, query.rows());
    scores_ = out_.scratch(dtype_, key_block_ * width_);
    weights_ = tile_.format != nullptr ? out_.scratch(DType::i32, key_block_ / 2 * width_) : scores_;
    weighted_ = out_.scratch(dtype_, for_results.rows_written(head_.value.rows()) * width_);
    pairs_per_step_ = for_results.largest.depth_per_step() / 2;
    highest_ = out_.scratch(dtype_, width_);
    total_ = out_.scratch(dtype_, width_);

    query_panel.pack(query, queries_);
    for_each_query([&](const Sym&, const Sym& column) {
      out_.write_padded(highest_, column, number(-INFINITY));
      out_.write_padded(total_, column, number(0));
    });
    const Prefetcher prefetcher = look_ahead(grid, next_task);
    const Sym key_count = keys_in_reach();
    const Sym blocks = max(ceil_div(key_count, key_block_), 1);
    const Sym hidden = hidden_blocks(blocks);
    out_.loop(whole(blocks - hidden), [&](const Sym& block) {
      const Sym first = (hidden + block) * key_block_;
      const Range keys{first, min(first + key_block_, key_count), head_.key.rows()};
      multiply(for_scores, head_.key, keys, whole(head_.key.columns()), query_panel.from(0, 0, width_), scores_, 0,
               prefetcher);
      for_each_query([&](const Sym& position, const Sym& column) { weigh(keys, block, position, column); });
      multiply(for_results, head_.value, whole(head_.value.rows()), keys, {{weights_, 0, width_}}, weighted_, block,
               prefetcher);
    });
    for_each_query([&](const Sym&, const Sym& column) {
      const Value total = out_.read(total_, column);
      const Value inverse = number(1) / total;
      rescale(column, anchor_.zeroes_masked_rows() ? select(equal(total, number(0)), number(0), inverse) : inverse);
    });
    store_block(out_, head_.result, whole(head_.value.rows()), queries_, {weighted_, 0, width_}, head_.value.rows());
  }

  Value number(double value) const { return out_.number(value, dtype_); }

  /// Gives each vector of queries as positions in the sequence and as columns of the panel.
  void for_each_query(FunctionRef<void(const Sym&, const Sym&)> body) {
    out_.vector_loop(queries_, lanes_, [&](const Sym& position) { body(position, position - queries_.begin); });
  }

  /// Fetches this task's result, and what the next task begins with.
  Prefetcher look_ahead(const Shape& grid, const Sym& next_task) {
    const int64_t features = head_.key.columns().hint();
    const int64_t keys = std::min<int64_t>(head_.key.rows().hint(), 2 * key_block_);
    Prefetcher prefetcher(out_, (2 * width_ + 2 * keys) * features * byte_size(dtype_) / segment_bytes,
                          2 * keys * features / tile_.rows / depth_per_turn);
    prefetch_for_store(out_, prefetcher, head_.result, whole(head_.value.rows()), queries_);
    if (out_.task_count() == 1) return prefetcher;
    out_.branch(out_.is_less(next_task, out_.task_count()), [&] {
      Index batch = out_.place_in(grid, out_.value_of(next_task));
      const Sym panel = batch.back();
      batch.pop_back();
      const Head next = head_at(batch);
      prefetch_columns(out_, prefetcher, next.query, next.panel(panel, width_));
      out_.branch(out_.is_less(panel, 1), [&] {
        for (const Slab& slab : {next.key, next.value})
          prefetch_columns(out_, prefetcher, {slab.node, slab.batch, true, slab.first},
                           {0, min(next.key_count, 2 * key_block_), next.key.rows()});
      });
    });
    return prefetcher;
  }

  Value mask_at(const Sym& query, const Sym& key) {
    return out_.evaluate(mask_, head_.mask.index(query, head_.first_key + key));
  }

  bool mask_removes_keys() const {
    return mask_ != nullptr && (mask_->type.dtype != DType::boolean || anchor_.fill() == -INFINITY);
  }

  /// If `found` is 0, and any of these queries may see a key, sets it to the key's position plus 1.
  void look_at(const Sym& position, const Variable& found) {
    out_.branch(equal(found.get(), out_.integer(0)), [&] {
      const Sym key = out_.bind(out_.value_of(position), head_.key.rows());
      for_each_query([&](const Sym& query, const Sym&) {
        const Value entry = mask_at(query, key);
        const Value visible = entry.dtype() == DType::boolean ? entry : !equal(cast(entry, dtype_), number(-INFINITY));
        found.set(select(any(out_.if_active(visible, visible.like(0))), out_.value_of(key + 1), found.get()));
      });
    });
  }

  /// Keys after the last that any of these queries may see are skipped.
  Sym keys_in_reach() {
    Sym limit = anchor_.is_causal() ? min(queries_.end, head_.key_count) : head_.key_count;
    if (!mask_removes_keys()) return limit;
    const Variable reach(out_.integer(0));
    out_.loop(whole(limit), [&](const Sym& from_end) { look_at(limit - 1 - from_end, reach); });
    return out_.bind(reach.get(), head_.key.rows() + 1);
  }

  /// So are whole blocks before the first, as under a sliding window. The last block is always computed.
  Sym hidden_blocks(const Sym& blocks) {
    if (!mask_removes_keys() || proves_at_most(head_.key.rows(), key_block_)) return 0;
    const Variable found(out_.integer(0));
    const Variable hidden(out_.integer(0));
    out_.loop(whole(blocks - 1), [&](const Sym& block) {
      out_.branch(equal(found.get(), out_.integer(0)), [&] {
        out_.loop(whole(key_block_), [&](const Sym& key) { look_at(block * key_block_ + key, found); });
        hidden.set(select(equal(found.get(), out_.integer(0)), out_.value_of(block + 1), hidden.get()));
      });
    });
    return out_.bind(hidden.get(), ceil_div(head_.key.rows(), key_block_) + 1);
  }

  void multiply(const Tiling& tiling, const Slab& slab, const Range& rows, const Range& depth, const Panel& panel,
                const Buffer& result, const Sym& continues, const Prefetcher& prefetcher) {
    const auto most = [&](const Range& range, bool are_keys) {
      return are_keys ? min(range.extent, key_block_) : range.extent;
    };
    RowOperand operand(out_, slab, tiling, most(rows, !slab.transposed), most(depth, slab.transposed));
    operand.pack(rows, depth);
    const auto rows_from = [&](const Sym& row) {
      return operand.from(rows.begin + row, depth.begin, rows.begin, depth.begin);
    };
    contract(
        out_, tiling, {rows, queries_, depth.size(), {result, 0, width_}, continues}, rows_from,
        [&](const Sym&) { return panel; }, prefetcher);
  }

  Value masked_score(Value product, const Sym& query, const Sym& key) {
    Value score = product * anchor_.scale();
    if (mask_ != nullptr) {
      const Value entry = mask_at(query, key);
      score =
          entry.dtype() == DType::boolean ? select(entry, score, number(anchor_.fill())) : score + cast(entry, dtype_);
    }
    return anchor_.is_causal() ? select(out_.is_less(query, key), number(-INFINITY), score) : score;
  }

  /// One step of the online softmax: turns scores into weights, and brings earlier sums to the new maximum.
  void weigh(const Range& keys, const Sym& block, const Sym& query, const Sym& column) {
    const auto place = [&](const Sym& key) { return (key - keys.begin) * width_ + column; };
    const Value earlier = splat(out_.read(highest_, column), out_.lanes());
    const Variable highest(earlier);
    out_.loop(keys, [&](const Sym& key) {
      const Value score = masked_score(out_.read(scores_, place(key)), query, key);
      out_.write_padded(scores_, place(key), score);
      highest.set(larger(highest.get(), score));
    });
    const Value shift = select(equal(highest.get(), number(-INFINITY)), number(0), highest.get());
    const Value decay = exp_of_negative(earlier - shift);
    const Variable total(out_.read(total_, column) * decay);
    const auto weight_of = [&](const Sym& key) {
      const Value x = out_.read(scores_, place(key)) - shift;
      return tile_.format == nullptr ? exp_of_negative(x) : rough_exponential(x, false);
    };
    if (tile_.format == nullptr) {
      out_.loop(keys, [&](const Sym& key) {
        const Value weight = weight_of(key);
        out_.write_padded(weights_, place(key), weight);
        total.set(total.get() + weight);
      });
    } else {
      out_.loop({0, round_up(ceil_div(keys.size(), 2), pairs_per_step_), key_block_ / 2}, [&](const Sym& pair) {
        const auto rounded = [&](const Sym& key) {
          const Value weight = select(out_.is_less(key, keys.end), weight_of(key), number(0));
          total.set(total.get() + weight);
          // Should this turn a NaN into a number, the total still has it.
          return bitcast(weight, DType::i32) + 0x8000;
        };
        const Value low = rounded(keys.begin + 2 * pair);
        const Value high = rounded(keys.begin + 2 * pair + 1);
        out_.write_padded(weights_, pair * width_ + column,
                          ((low >> 16) & low.like(0xffff)) | (high & high.like(-0x10000)));
      });
    }
    out_.write_padded(highest_, column, highest.get());
    out_.write_padded(total_, column, total.get());
    if (block != 0) out_.branch(out_.is_less(0, block), [&] { rescale(column, decay); });
  }

  void rescale(const Sym& column, Value factor) {
    out_.loop(whole(head_.value.rows()), [&](const Sym& feature) {
      out_.write_padded(weighted_, feature * width_ + column, out_.read(weighted_, feature * width_ + column) * factor);
    });
  }

  Emitter& out_;
  const Node& anchor_;
  const DType dtype_;
  const int lanes_;
  const Microkernel tile_;
  const int width_;
  const int64_t key_block_;
  const Node* mask_;
  Head head_;
  Range queries_;
  int pairs_per_step_ = 0;
  // In scratch, each with a column per query.
  Buffer scores_;
  /// The same as the scores, unless they are pairs of bf16.
  Buffer weights_;
  Buffer weighted_;
  Buffer highest_;
  Buffer total_;
};

}  // namespace

void emit_attention(Emitter& out) {
  Microkernel tile = tile_for(out);
  // The padded length decides the tiles' heights, and must change no bit.
  tile.sums_in_order = is_self_attention(*out.group.anchor);
  const auto run = [&] { Attention(out, tile).emit(); };
  tile.kind == Microkernel::Kind::matrix_unit ? with_matrix_unit(out, run) : run();
}

}  // namespace fusee::kernel
