#include "runtime/module.h"

#include <algorithm>
#include <utility>

#include "core/size_ids.h"

namespace fusee {
namespace {

using Space = BufferId::Space;

/// Goes through the steps as a call would, and keeps track of what has been set on every way there.
class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program), module_(*program.module) {}

  void run() {
    size_t named = 0;
    for (const ModuleStep& step : module_.steps) {
      if (const auto* call = std::get_if<CallStep>(&step)) named += call->outputs.size();
      if (const auto* loop = std::get_if<LoopStep>(&step)) named += loop->elements.size() + 2 * loop->stacks.size();
    }
    require(
        program_.size_count >= 0 && module_.temporary_count >= 0 && std::cmp_less_equal(module_.temporary_count, named),
        "a module has temporaries that no step sets");
    set_ = {std::vector<bool>(module_.guesses.size()), std::vector<bool>(module_.temporary_count)};
    for (const Guard& guard : program_.guards) use(guard.value);
    for (const Input& input : program_.inputs)
      for (const Shape& shape : {input.type.sizes, input.strides, Shape{input.bytes}}) use(shape);
    require(program_.steps.empty() && program_.temporaries.empty(), "a module has kernels of its own");
    require(!module_.steps.empty() && std::holds_alternative<CallStep>(module_.steps.back()),
            "a module does not end in a call");
    const std::span steps(module_.steps);
    check_steps(steps.first(steps.size() - 1), 0, false);
    for (const BufferView& output : program_.outputs) use(output.type.sizes), use(output.strides);
    for (const PackedBatch& batch : module_.packed_batches) use(batch.padded), use(batch.packed);
    check_call(std::get<CallStep>(steps.back()), true);
    require(called_.size() == module_.parts.size(), "a module has a part that no step calls");
  }

 private:
  struct Set {
    std::vector<bool> sizes;
    std::vector<bool> temporaries;
  };

  bool is_read_size(int id) const {
    return id >= program_.size_count && id - program_.size_count < std::ssize(set_.sizes);
  }

  void use_size(int id) const {
    require(is_read_size(id) ? set_.sizes[id - program_.size_count] : id >= 0 && id < program_.size_count,
            "a step uses a size that has not been read");
  }

  void use(std::span<const Sym> shape) const {
    for (const int id : size_ids(shape)) use_size(id);
  }
  void use(const Sym& size) const { use({&size, 1}); }

  std::vector<bool>::reference temporary(int index) {
    require(index >= 0 && index < module_.temporary_count, "a step names a missing temporary");
    return set_.temporaries[index];
  }

  void use_temporary(int index) { require(temporary(index), "a step reads a temporary that has no contents"); }

  void check_call(const CallStep& step, bool is_last) {
    require(step.part >= 0 && step.part < std::ssize(module_.parts), "a step calls a missing part");
    const Program& part = module_.parts[step.part];
    called_.insert(step.part);
    require(std::ssize(step.sizes) == part.size_count && step.inputs.size() == part.inputs.size() &&
                step.outputs.size() + (step.reads.empty() ? 0 : 1) == part.outputs.size() &&
                (step.reads.empty() || part.outputs.back().type == Type{DType::i64, {std::ssize(step.reads)}}) &&
                (!is_last || step.outputs.size() == program_.outputs.size()),
            "a call does not fit its part");
    for (const int id : step.sizes) use_size(id);
    for (const Shape& shape : step.shapes_from_data) use(shape);
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const auto [space, index] = step.inputs[i];
      if (space == Space::temporary) use_temporary(index);
      const bool is_input = space == Space::input && index >= 0 && index < std::ssize(program_.inputs);
      require(is_input || space == Space::temporary, "a call reads a missing buffer");
      require(!part.inputs[i].is_written || (is_input && program_.inputs[index].is_written),
              "a call writes what it may only read");
    }
    for (int i = 0; i < std::ssize(step.outputs); ++i) {
      const BufferId output = step.outputs[i];
      require(is_last ? output == BufferId{Space::output, i} : output.space == Space::temporary,
              "only a module's last call gives its outputs");
      require(std::ranges::count(step.inputs, output) == 0, "a call writes a buffer that it reads");
      if (!is_last) temporary(output.index) = true;
    }
    for (const int id : step.reads) {
      require(is_read_size(id), "a call reads a number into a missing size");
      set_.sizes[id - program_.size_count] = true;
    }
  }

  void check_branch(std::span<const ModuleStep> if_true, std::span<const ModuleStep> if_false, int depth) {
    Set other = set_;
    check_steps(if_true, depth, false);
    std::swap(other, set_);
    check_steps(if_false, depth, false);
    for (const auto member : {&Set::sizes, &Set::temporaries})
      for (size_t i = 0; i < (set_.*member).size(); ++i) (set_.*member)[i] = (set_.*member)[i] && (other.*member)[i];
  }

  void check_loop(const LoopStep& loop, std::span<const ModuleStep> body, int depth) {
    use(loop.count);
    for (const LoopStep::Rows& rows : loop.elements) use(rows.row_type.sizes), use_temporary(rows.whole);
    for (const LoopStep::Rows& rows : loop.stacks) use(rows.row_type.sizes), temporary(rows.whole) = true;
    for (const LoopStep::Carry& carry : loop.carries) use_temporary(carry.current);
    const Set before = set_;
    for (const LoopStep::Rows& rows : loop.elements) temporary(rows.row) = true;
    check_steps(body, depth, true);
    for (const LoopStep::Rows& rows : loop.stacks) use_temporary(rows.row);
    for (const LoopStep::Carry& carry : loop.carries) use_temporary(carry.next);
    set_ = before;
  }

  void check_steps(std::span<const ModuleStep> steps, int depth, bool is_loop_body) {
    require(depth <= Module::most_nesting, "branches and loops nest more than {} deep", Module::most_nesting);
    const auto take = [&](int count) {
      require(count >= 0 && count <= std::ssize(steps), "a branch or a loop reaches past its end");
      return std::exchange(steps, steps.subspan(count)).first(count);
    };
    while (!steps.empty()) {
      const ModuleStep& step = take(1)[0];
      if (const auto* call = std::get_if<CallStep>(&step)) {
        check_call(*call, false);
      } else if (const auto* check = std::get_if<CheckStep>(&step)) {
        use(check->margin);
      } else if (const auto* branch = std::get_if<BranchStep>(&step)) {
        use(branch->margin);
        const std::span if_true = take(branch->true_steps);
        check_branch(if_true, take(branch->false_steps), depth + 1);
      } else if (const auto* loop = std::get_if<LoopStep>(&step)) {
        check_loop(*loop, take(loop->body_steps), depth + 1);
      } else {
        require(is_loop_body, "a step leaves a loop that it is not in");
        use(std::get<ExitStep>(step).margin);
      }
    }
  }

  const Program& program_;
  const Module& module_;
  Set set_;
  std::set<int> called_;
};

}  // namespace

std::span<const Program> parts_of(const Program& program) {
  return program.module ? std::span(program.module->parts) : std::span(&program, 1);
}

size_t step_count(const Program& program) {
  size_t count = 0;
  for (const Program& part : parts_of(program)) count += part.steps.size();
  return count;
}

std::vector<Note> notes_of(const Program& program) {
  std::vector<Note> notes;
  for (const Program& part : parts_of(program)) notes.insert(notes.end(), part.notes.begin(), part.notes.end());
  return notes;
}

void verify_module(const Program& program) {
  for (const Program& part : program.module->parts) {
    require(!part.module && part.device == program.device, "a module's part is a module, or is for another device");
    verify(part);
  }
  Verifier(program).run();
}

}  // namespace fusee
