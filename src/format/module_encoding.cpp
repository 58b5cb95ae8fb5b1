#include "format/module_encoding.h"

#include "format/encoding.h"

namespace fusee {
namespace {

flatbuffers::Offset<void> write_step(TableWriter& to, const CallStep& step) {
  const auto& [part, sizes, inputs, outputs, reads, shapes_from_data] = step;
  const auto shape = [&](const Shape& it) { return stored::CreateShape(to.out, to.shape(it)); };
  return stored::CreateCallStep(to.out, part, to.out.CreateVector(sizes), to.structs(inputs, id_of),
                                to.structs(outputs, id_of), to.out.CreateVector(reads),
                                to.tables(shapes_from_data, shape))
      .Union();
}

flatbuffers::Offset<void> write_step(TableWriter& to, const CheckStep& step) {
  const auto& [margin, origin, problem] = step;
  return stored::CreateCheckStep(to.out, to.size(margin), to.text(origin), to.text(problem)).Union();
}

flatbuffers::Offset<void> write_step(TableWriter& to, const BranchStep& step) {
  const auto& [margin, true_steps, false_steps] = step;
  return stored::CreateBranchStep(to.out, to.size(margin), true_steps, false_steps).Union();
}

flatbuffers::Offset<void> write_step(TableWriter& to, const LoopStep& step) {
  const auto& [count, reverses, body_steps, elements, stacks, carries] = step;
  const auto rows = [&](const LoopStep::Rows& it) {
    return stored::CreateRows(to.out, it.whole, it.row, to.type(it.row_type));
  };
  const auto carry = [](const LoopStep::Carry& it) { return stored::Carry(it.current, it.next); };
  return stored::CreateLoopStep(to.out, to.size(count), reverses, body_steps, to.tables(elements, rows),
                                to.tables(stacks, rows), to.structs(carries, carry))
      .Union();
}

flatbuffers::Offset<void> write_step(TableWriter& to, const ExitStep& step) {
  return stored::CreateExitStep(to.out, to.size(step.margin)).Union();
}

ModuleStep read_step(TableReader& from, const stored::ModuleStep& step) {
  if (const auto* it = step.step_as_CallStep())
    return CallStep{
        it->part(),
        from.list(it->sizes(), [](int id) { return id; }),
        from.list(it->inputs(), buffer_of),
        from.list(it->outputs(), buffer_of),
        from.list(it->reads(), [](int id) { return id; }),
        from.list(it->shapes_from_data(), [&](const stored::Shape* own) { return from.shape(own->sizes()); })};
  if (const auto* it = step.step_as_CheckStep())
    return CheckStep{from.size(it->margin()), from.text(it->origin()), from.text(it->problem())};
  if (const auto* it = step.step_as_BranchStep())
    return BranchStep{from.size(it->margin()), it->true_steps(), it->false_steps()};
  if (const auto* it = step.step_as_ExitStep()) return ExitStep{from.size(it->margin())};
  const auto* it = step.step_as_LoopStep();
  require_intact(it != nullptr, "a module's step is of an unknown kind");
  const auto rows = [&](const stored::Rows* own) {
    return LoopStep::Rows{own->whole(), own->row(), from.type(own->row_type())};
  };
  const auto carry = [](const stored::Carry* own) { return LoopStep::Carry{own->current(), own->next()}; };
  return LoopStep{from.size(it->count()),
                  it->reverses(),
                  it->body_steps(),
                  from.list(it->elements(), rows),
                  from.list(it->stacks(), rows),
                  from.list(it->carries(), carry)};
}

}  // namespace

flatbuffers::Offset<stored::Module> write_module(TableWriter& to, const Module& module) {
  const auto& [guesses, temporary_count, parts, steps, packed_batches] = module;
  const auto part = [&](const Program& it) {
    const std::string bytes = encode(it);
    return stored::CreateBytes(to.out,
                               to.out.CreateVector(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()));
  };
  const auto step = [&](const ModuleStep& it) {
    const flatbuffers::Offset<void> table = std::visit([&](const auto& own) { return write_step(to, own); }, it);
    return stored::CreateModuleStep(to.out, static_cast<stored::AnyModuleStep>(it.index() + 1), table);
  };
  const auto batch = [&](const PackedBatch& it) {
    return stored::CreatePackedBatch(to.out, to.size(it.padded), to.size(it.packed));
  };
  return stored::CreateModule(to.out, to.out.CreateVector(guesses), temporary_count, to.tables(parts, part),
                              to.tables(steps, step), to.tables(packed_batches, batch));
}

Module read_module(TableReader& from, const stored::Module& module) {
  const auto part = [&](const stored::Bytes* it) {
    const std::vector<std::byte> aligned = from.bytes(it->bytes());
    const std::string_view bytes(reinterpret_cast<const char*>(aligned.data()), aligned.size());
    require_intact(verified_root<stored::Program>(bytes).module_() == nullptr, "a module's part is a module");
    return decode_program(bytes);
  };
  return {from.list(module.guesses(), [](int64_t guess) { return guess; }), module.temporary_count(),
          from.list(module.parts(), part),
          from.list(module.steps(), [&](const stored::ModuleStep* it) { return read_step(from, *it); }),
          from.list(module.packed_batches(), [&](const stored::PackedBatch* it) {
            return PackedBatch{from.size(it->padded()), from.size(it->packed())};
          })};
}

}  // namespace fusee
