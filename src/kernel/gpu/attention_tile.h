#pragma once

#include "kernel/gpu/attention_results.h"

namespace fusee::kernel::simt {

/// The keys of a step that one thread scores: `runs` runs of `length` neighbours, `stride` apart.
struct KeySpread {
  Sym first;
  int runs = 1;
  int length = 1;
  int stride = 1;
};

/// One block's part of an attention, however its products are done. Rows and features count from the block's first.
class AttentionTile {
 public:
  AttentionTile(Block& out, const AttentionOperands& operands, const AttentionSchedule& schedule, const Sym& splits);

  Block& out;
  const AttentionOperands& operands;
  const AttentionSchedule& schedule;
  Index batch;
  Sym first_row;
  Sym first_feature;
  /// The steps through the keys that this block takes.
  Range steps;

  /// Those up to the last in which the mask shows a key. Every thread must come here, after the kernel's wait.
  Range steps_in_reach() const;

  /// A lane for each of a thread's keys.
  struct RowMask {
    std::optional<Value> entries;
    /// False for keys that lie past the end, or in the future.
    Mask counts;
  };

  /// Starts to load the mask, which need not arrive until the products are known.
  std::vector<RowMask> masks_of(const std::vector<Sym>& rows, const Sym& step, const KeySpread& keys) const;
  Value scores_of(Value products, const RowMask& mask) const;

  /// Takes the `number`-th vector of a row's features.
  void deliver(const Sym& row, const Sym& number, const PartialAttention& part) const;

  Value as_i32(const Sym& position) const { return cast(out.position_of(position), DType::i32); }

 private:
  bool mask_varies_by_row() const;
  Value mask_entries(const Sym& row, const Sym& first_key, const KeySpread& keys) const;

  AttentionResults results_;
  Sym split_;
};

void attend_with_tensor_cores(const AttentionTile& tile);
void attend_with_plain_threads(const AttentionTile& tile);

}  // namespace fusee::kernel::simt
