#include "kernel/cpu/emitter.h"

namespace fusee::kernel {
namespace {

constexpr int64_t cache_line = 64;

}  // namespace

Emitter::Emitter(std::string name, const Group& group, const Target& target, Subroutines& subroutines)
    : Evaluator(std::move(name), group, target), subroutines_(subroutines), scratch_bytes_(cache_line) {
  const Value buffers = parameter(pointer_type);
  const Value sizes = parameter(pointer_type);
  task_ = parameter();
  scratch_ = parameter(pointer_type);
  fault_ = parameter(pointer_type);
  readable_ = buffers;
  while (sizes_.size() < group.graph.sizes.size())
    sizes_.push_back(load(advance(sizes, std::ssize(sizes_) * 8), {}, {}, true));
  attach_buffers([&](int number) { return load(advance(buffers, number * int64_t{8}), pointer_type, {}, true); });
}

void Emitter::call_subroutine(const std::string& name, FunctionRef<void(Builder&)> build,
                              const std::vector<Value>& arguments) {
  if (!subroutines_.contains(name)) {
    Builder own(name);
    build(own);
    subroutines_[name] = own.finish();
  }
  call(name, arguments);
}

Index Emitter::task_in(const Shape& grid) {
  task_count_ = product(grid);
  return place_in(grid, task_);
}

Index Emitter::place_in(const Shape& grid, Value task) {
  Index place = unflatten(bind(task, product(grid)), grid);
  for (size_t dim = 0; dim < grid.size(); ++dim) place[dim] = bind(value_of(place[dim]), grid[dim]);
  return place;
}

Buffer Emitter::scratch(DType dtype, const Sym& elements) {
  const Buffer buffer{advance(scratch_, value_of(scratch_bytes_)), dtype};
  scratch_bytes_ = scratch_bytes_ + round_up(elements * byte_size(dtype), cache_line);
  return buffer;
}

void Emitter::once_per(const Sym& key, FunctionRef<void()> prepare) {
  branch(!equal(load(scratch_, {}), value_of(key)), [&] {
    prepare();
    store(scratch_, value_of(key));
  });
}

}  // namespace fusee::kernel
