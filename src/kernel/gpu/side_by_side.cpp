#include "kernel/gpu/side_by_side.h"

#include <algorithm>

namespace fusee::kernel::simt {
namespace {

class Merger : public Builder {
 public:
  explicit Merger(std::span<const Repeats> parts) : Builder(parts[0].kernel->function.name + "_and_more", true) {
    merged_.threads = parts[0].kernel->threads;
    merged_.cluster = parts[0].kernel->cluster;
    block_ = intrinsic(Intrinsic::block, {}, {DType::i32});
    add(parts);
    merged_.function = finish();
  }

  Kernel take() { return std::move(merged_); }

 private:
  Value count_of(const Sym& blocks) {
    return blocks.is_constant() ? integer(blocks.constant(), DType::i32)
                                : cast(integer_parameter({blocks}), DType::i32);
  }

  Value integer_parameter(const LaunchInteger& wanted) {
    const int64_t number = std::ranges::find(merged_.integers, wanted) - merged_.integers.begin();
    if (number == std::ssize(merged_.integers)) merged_.integers.push_back(wanted);
    return emit({.op = Op::parameter, .integer = number});
  }

  void add(std::span<const Repeats> parts) {
    if (parts.size() == 1) return add(parts[0]);
    const Value end = count_of(merged_.blocks + parts[0].kernel->blocks * parts[0].count);
    branch(block_ < end, [&] { add(parts[0]); }, [&] { add(parts.subspan(1)); });
  }

  /// The code appears once, and each block picks its buffers.
  void add(const Repeats& part) {
    const Kernel& kernel = *part.kernel;
    std::vector<Value> pointers(kernel.buffers.size());
    Value first;
    for (int repeat = 0; repeat < part.count; ++repeat) {
      const Value start = count_of(merged_.blocks);
      const Value reached = start <= block_;
      first = repeat == 0 ? start : select(reached, start, first);
      for (Value& pointer : pointers) {
        const auto number = static_cast<int>(merged_.buffers.size());
        merged_.buffers.push_back(number);
        const Value own = emit({.op = Op::parameter, .type = pointer_type, .integer = number});
        pointer = repeat == 0 ? own : select(reached, own, pointer);
      }
      merged_.blocks = merged_.blocks + kernel.blocks;
    }
    merged_.shared_bytes = std::max(merged_.shared_bytes, kernel.shared_bytes);
    splice(kernel, pointers, block_ - first);
  }

  void splice(const Kernel& kernel, const std::vector<Value>& pointers, Value block) {
    std::vector<int> ids;
    for (Instruction instruction : kernel.function.body) {
      for (int& operand : instruction.operands) operand = ids[operand];
      if (instruction.op == Op::parameter) {
        const int64_t number = instruction.integer;
        ids.push_back((instruction.type.is_pointer ? pointers[number] : integer_parameter(kernel.integers[number])).id);
      } else if (instruction.op == Op::intrinsic && instruction.intrinsic == Intrinsic::block) {
        ids.push_back(block.id);
      } else {
        ids.push_back(emit(std::move(instruction)).id);
      }
    }
  }

  Kernel merged_;
  Value block_;
};

}  // namespace

Kernel side_by_side(std::span<const Repeats> parts) { return Merger(parts).take(); }

}  // namespace fusee::kernel::simt
