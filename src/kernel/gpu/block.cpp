#include "kernel/gpu/block.h"

#include <algorithm>

#include "core/error.h"
#include "kernel/fusion/fusion.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel::simt {
namespace {

/// Leaves room in 31 bits for the last tile to reach past the end.
constexpr int64_t most_for_32_bits = int64_t{1} << 30;
constexpr int64_t memory_alignment = 128;

/// No position, count or offset in a kernel is larger than one of these.
Shape reaches_of(const Group& group) {
  Shape reaches;
  for (const auto& node : group.graph.nodes) {
    reaches.push_back(product(node->sizes()));
    if (node->op == Prim::input || node->op == Prim::copy) reaches.push_back(span_of(node->sizes(), strides_of(*node)));
  }
  return reaches;
}

}  // namespace

Block::Block(const Group& group, const Target& target, int threads)
    : Evaluator(name_for(group), group, target), gpu(*target.gpu), threads(threads), kernel_{.threads = threads} {
  require(threads <= gpu.threads, "a kernel needs blocks of {} threads, but the device has {}", threads, gpu.threads);
  const Shape reaches = reaches_of(group);
  if (std::ranges::all_of(reaches, [](const Sym& reach) { return reach.hint() <= most_for_32_bits; })) {
    position_type_ = DType::i32;
    for (const Sym& reach : reaches) assume_at_most(reach, most_for_32_bits);
  }
  attach_buffers([&](int number) { return pointer_parameter(number); });
  if (std::ranges::any_of(group.graph.nodes, [](const auto& node) { return may_fault(*node); }))
    fault_ = pointer_parameter(Kernel::fault);
  thread_ = bind(intrinsic(Intrinsic::thread, {}, {DType::i32}), threads);
  await_predecessor();
}

Value Block::pointer_parameter(int buffer) {
  kernel_.buffers.push_back(buffer);
  return emit({.op = Op::parameter, .type = pointer_type, .integer = std::ssize(kernel_.buffers) - 1});
}

Index Block::thread_in(const Shape& grid) {
  require(product(grid) == threads, "a block of {} threads is not a grid of {}", threads, text_of(grid));
  return unflatten(thread_, grid);
}

Index Block::block_in(const Shape& grid, int cluster) {
  kernel_.blocks = product(grid);
  kernel_.cluster = cluster;
  Index place = unflatten(bind(intrinsic(Intrinsic::block, {}, {DType::i32}), kernel_.blocks), grid);
  for (size_t dim = 0; dim < grid.size(); ++dim) place[dim] = bind(position_of(place[dim]), grid[dim]);
  return place;
}

void Block::within(const Sym& position, const Sym& extent, Body body) {
  if (proves_at_most(position + 1, extent)) return body(position);
  when(is_less(position, extent), [&] { body(bind(position_of(position), extent)); });
}

Sym Block::clamped(const Sym& position, const Sym& extent) {
  return proves_at_most(position + 1, extent) ? position : bind(position_of(min(position, extent - 1)), extent);
}

Buffer Block::shared(DType dtype, int64_t elements) {
  const Value start = advance(intrinsic(Intrinsic::shared_memory, {}, pointer_type), kernel_.shared_bytes);
  kernel_.shared_bytes += round_up(elements * byte_size(dtype), memory_alignment).constant();
  return {start, dtype};
}

Buffer Block::scratch(DType dtype, const Sym& elements) {
  if (scratch_.builder == nullptr) scratch_ = pointer_parameter(Kernel::scratch);
  if (position_type_ == DType::i32) assume_at_most(elements, 2 * most_for_32_bits - 1);
  const Value start = advance(scratch_, value_of(kernel_.scratch_bytes));
  kernel_.scratch_bytes = kernel_.scratch_bytes + round_up(elements * byte_size(dtype), memory_alignment);
  return {start, dtype};
}

void Block::await_predecessor() {
  if (!gpu.has_clusters) return;
  // The constructor's wait gives way to the template's.
  if (first_wait_ != 0) function_.body[first_wait_] = function_.body[first_wait_ + 1] = {};
  first_wait_ = function_.body.size();
  intrinsic(Intrinsic::await_predecessor);
  // Releasing it before the wait, or only at the end, measured slower.
  intrinsic(Intrinsic::release_successor);
}

void Block::assume_at_most(const Sym& size, int64_t limit) {
  require(size.hint() <= limit, "a size of {} is past a kernel's limit of {}", size.hint(), limit);
  const Guard guard{limit - size};
  if (!proves_at_most(size, limit) && std::ranges::count(kernel_.guards, guard) == 0) kernel_.guards.push_back(guard);
}

Kernel Block::finish() {
  require(kernel_.shared_bytes <= gpu.shared_bytes, "a kernel needs {} bytes of shared memory, but the device has {}",
          kernel_.shared_bytes, gpu.shared_bytes);
  kernel_.function = Builder::finish();
  const auto is_f64 = [](const Instruction& instruction) { return instruction.type.dtype == DType::f64; };
  require<Unsupported>(gpu.has_f64 || std::ranges::none_of(kernel_.function.body, is_f64), "{} has no float64",
                       target.name);
  kernel_.integers = launch_integers_;
  return std::move(kernel_);
}

}  // namespace fusee::kernel::simt
