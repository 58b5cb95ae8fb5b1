// A binding has to name every field, so one that is added to its struct but not here fails to build.

#include "format/encoding.h"
#include "format/module_encoding.h"

namespace fusee {
namespace {

template <class Enum>
uint8_t number_of(Enum value) {
  return static_cast<uint8_t>(value);
}

/// A call's arguments are evaluated in no fixed order, but each one finishes its own table before the next begins.
class ProgramWriter : TableWriter {
 public:
  std::string program(const Program& program) {
    const auto& [device, code, device_functions, faults, size_count, inputs, guards, outputs, constants, temporaries,
                 slot_count, steps, linked_kernels, notes, packings, weight_notes, module, padding_obstacle] = program;
    const auto stored_inputs = each(inputs);
    const auto stored_guards =
        structs(guards, [&](const Guard& guard) { return stored::Guard(size(guard.value), guard.is_equality); });
    const auto stored_outputs = each(outputs);
    const auto stored_temporaries = structs(temporaries, [&](const Temporary& temporary) {
      const auto& [bytes, slot] = temporary;
      return stored::Temporary(size(bytes), slot);
    });
    const auto stored_steps = each(steps);
    const auto stored_module = module ? write_module(*this, *module) : 0;
    return finish(stored::CreateProgram(out, expressions(), number_of(device), bytes(code.bytes), each(code.functions),
                                        each(code.imports), each(device_functions), each(faults), size_count,
                                        stored_inputs, stored_guards, stored_outputs, each(constants),
                                        stored_temporaries, slot_count, stored_steps, each(notes), each(packings),
                                        each(weight_notes), stored_module, text(padding_obstacle)));
  }

 private:
  template <class Table>
  using Offset = flatbuffers::Offset<Table>;

  Offset<flatbuffers::String> put(const std::string& item) { return text(item); }
  Offset<stored::Bytes> put(const std::vector<std::byte>& item) { return stored::CreateBytes(out, bytes(item)); }

  Offset<stored::Symbol> put(const Code::Symbol& item) {
    const auto& [name, offset, length] = item;
    return stored::CreateSymbol(out, text(name), offset, length);
  }

  Offset<stored::DeviceFunction> put(const DeviceFunction& item) {
    const auto& [name, source, binary, threads, shared_bytes, starts_early] = item;
    return stored::CreateDeviceFunction(out, text(name), text(source), bytes(binary), threads, shared_bytes,
                                        starts_early);
  }

  Offset<stored::Fault> put(const Fault& item) {
    const auto& [kind, origin] = item;
    return stored::CreateFault(out, number_of(kind), text(origin));
  }

  Offset<stored::BufferView> put(const BufferView& item) {
    const auto& [buffer, its_type, strides] = item;
    const stored::BufferId id = id_of(buffer);
    return stored::CreateBufferView(out, &id, type(its_type), shape(strides));
  }

  Offset<stored::Input> put(const Input& item) {
    const auto& [its_type, strides, extent, is_written] = item;
    return stored::CreateInput(out, type(its_type), shape(strides), size(extent), is_written);
  }

  Offset<stored::Packing> put(const Packing& item) {
    const auto& [sources, recipe] = item;
    return stored::CreatePacking(out, out.CreateVector(sources), text(recipe));
  }

  Offset<stored::WeightNote> put(const WeightNote& item) {
    const auto& [input, format, reason, name] = item;
    return stored::CreateWeightNote(out, input, text(format), text(reason), text(name));
  }

  Offset<stored::Step> put(const Step& item) {
    const Offset<void> table = std::visit([&](const auto& step) { return put_step(step).Union(); }, item);
    return stored::CreateStep(out, static_cast<stored::AnyStep>(item.index() + 1), table);
  }

  Offset<stored::Note> put(const Note& item) {
    const auto& [operation, sizes, dtype, origins, flops, computes_in_f64, input_bytes, other_bytes, call_out] = item;
    return stored::CreateNote(out, text(operation), out.CreateVector(sizes), static_cast<stored::DType>(dtype),
                              each(origins), flops, computes_in_f64, input_bytes, other_bytes, call_out);
  }

  Offset<stored::KernelStep> put_step(const KernelStep& step) {
    const auto& [function, buffers, tasks, scratch_bytes, faults] = step;
    return stored::CreateKernelStep(out, function, structs(buffers, id_of), size(tasks), size(scratch_bytes),
                                    each(faults));
  }

  Offset<stored::LaunchStep> put_step(const LaunchStep& step) {
    const auto& [function, buffers, integers, blocks] = step;
    const auto integer = [&](const LaunchInteger& item) {
      const auto& [value, form] = item;
      return stored::LaunchInteger(size(value), number_of(form));
    };
    return stored::CreateLaunchStep(out, function, structs(buffers, id_of), structs(integers, integer), size(blocks));
  }

  Offset<stored::MatmulStep> put_step(const MatmulStep& step) {
    const auto& [buffers, batches, rows, columns, depth, left, right, result, bias_offset, activation, workspace,
                 suggestion, scale_count, allows_tf32] = step;
    const auto convert = [&](const MatmulStep::Matrices& item) {
      const auto& [dtype, is_column_major, offset, leading, batch_stride] = item;
      return stored::Matrices(static_cast<stored::DType>(dtype), is_column_major, size(offset), size(leading),
                              size(batch_stride));
    };
    const stored::Matrices matrices[] = {convert(left), convert(right), convert(result)};
    return stored::CreateMatmulStep(out, structs(buffers, id_of), size(batches), size(rows), size(columns), size(depth),
                                    &matrices[0], &matrices[1], &matrices[2], size(bias_offset), number_of(activation),
                                    workspace, suggestion, scale_count, allows_tf32);
  }

  Offset<stored::CallOutStep> put_step(const CallOutStep& step) {
    const auto& [id, operands, results, integers, phase] = step;
    return stored::CreateCallOutStep(out, id, each(operands), each(results), shape(integers),
                                     static_cast<uint8_t>(phase));
  }

  template <class Item>
  auto each(const std::vector<Item>& items) -> Offset<flatbuffers::Vector<decltype(put(items[0]))>> {
    return tables(items, [&](const Item& item) { return put(item); });
  }
};

class ProgramReader : TableReader {
 public:
  using TableReader::TableReader;

  Program program(const stored::Program& it) {
    return {choice(it.device(), DeviceKind::opencl),
            {bytes(it.code()), each(it.functions()), each(it.imports())},
            each(it.device_functions()),
            each(it.faults()),
            it.size_count(),
            each(it.inputs()),
            each(it.guards()),
            each(it.outputs()),
            each(it.constants()),
            each(it.temporaries()),
            it.slot_count(),
            each(it.steps()),
            {},
            each(it.notes()),
            each(it.packings()),
            each(it.weight_notes()),
            it.module_() != nullptr ? std::make_shared<const Module>(read_module(*this, *it.module_())) : nullptr,
            text(it.padding_obstacle())};
  }

 private:
  static int64_t get(int64_t item) { return item; }
  static size_t get(uint64_t item) { return item; }
  std::string get(const flatbuffers::String* it) { return text(it); }
  std::vector<std::byte> get(const stored::Bytes* it) { return bytes(it->bytes()); }
  Code::Symbol get(const stored::Symbol* it) { return {text(it->name()), it->offset(), it->size()}; }
  static BufferId get(const stored::BufferId* it) { return buffer_of(it); }
  BufferView get(const stored::BufferView* it) { return {get(it->buffer()), type(it->type()), shape(it->strides())}; }
  Fault get(const stored::Fault* it) { return {choice(it->kind(), Fault::Kind::division_by_zero), text(it->origin())}; }
  Guard get(const stored::Guard* it) { return {size(it->value()), it->is_equality()}; }
  Temporary get(const stored::Temporary* it) { return {size(it->bytes()), it->slot()}; }
  Packing get(const stored::Packing* it) { return {each(it->sources()), text(it->recipe())}; }

  WeightNote get(const stored::WeightNote* it) {
    return {it->input(), text(it->format()), text(it->reason()), text(it->name())};
  }

  LaunchInteger get(const stored::LaunchInteger* it) {
    return {size(it->value()), choice(it->form(), LaunchInteger::Form::shift)};
  }

  Input get(const stored::Input* it) {
    return {type(it->type()), shape(it->strides()), size(it->bytes()), it->is_written()};
  }

  DeviceFunction get(const stored::DeviceFunction* it) {
    return {text(it->name()), text(it->source()), bytes(it->binary()),
            it->threads(),    it->shared_bytes(), it->starts_early()};
  }

  MatmulStep::Matrices get(const stored::Matrices* it) {
    return {choice(it->dtype(), DType::f64), it->is_column_major(), size(it->offset()), size(it->leading()),
            size(it->batch_stride())};
  }

  Note get(const stored::Note* it) {
    return {text(it->operation()), each(it->sizes()), choice(it->dtype(), DType::f64),
            each(it->origins()),   it->flops(),       it->computes_in_f64(),
            it->input_bytes(),     it->other_bytes(), it->call_out()};
  }

  Step get(const stored::Step* step) {
    if (const auto* it = step->step_as_KernelStep())
      return KernelStep{it->function(), each(it->buffers()), size(it->tasks()), size(it->scratch_bytes()),
                        each(it->faults())};
    if (const auto* it = step->step_as_LaunchStep())
      return LaunchStep{it->function(), each(it->buffers()), each(it->integers()), size(it->blocks())};
    if (const auto* it = step->step_as_CallOutStep())
      return CallOutStep{it->id(), each(it->operands()), each(it->results()), shape(it->integers()),
                         choice(it->phase(), Phase::wait)};
    const auto* it = step->step_as_MatmulStep();
    require_intact(it != nullptr, "a step is of an unknown kind");
    return MatmulStep{each(it->buffers()),     size(it->batches()),
                      size(it->rows()),        size(it->columns()),
                      size(it->depth()),       get(it->left()),
                      get(it->right()),        get(it->result()),
                      size(it->bias_offset()), choice(it->activation(), MatmulStep::Activation::tanh_gelu),
                      it->workspace_bytes(),   it->suggestion(),
                      it->scale_count(),       it->allows_tf32()};
  }

  template <class Item>
  auto each(const flatbuffers::Vector<Item>* items) -> std::vector<decltype(get(items->Get(0)))> {
    return list(items, [&](auto item) { return get(item); });
  }
};

}  // namespace

std::string encode(const Program& program) { return ProgramWriter().program(program); }

Program decode_program(std::string_view bytes) {
  const auto& root = verified_root<stored::Program>(bytes);
  const auto* guesses = root.module_() != nullptr ? root.module_()->guesses() : nullptr;
  const int64_t size_count = int64_t{root.size_count()} + (guesses != nullptr ? guesses->size() : 0);
  return ProgramReader(*root.expressions(), bytes.size(), size_count).program(root);
}

std::string encode(const Sym& size) {
  TableWriter writer;
  writer.size(size);
  return writer.finish(writer.expressions());
}

Sym decode_size(std::string_view bytes) {
  const TableReader reader(verified_root<stored::Expressions>(bytes), bytes.size(), INT32_MAX);
  return reader.size(reader.sizes().size() - 1);
}

}  // namespace fusee
