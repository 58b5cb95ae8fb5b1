#include "format/description.h"

#include <algorithm>

#include "format/encoding.h"
#include "format/generation_encoding.h"

namespace fusee {
namespace {

std::string name_of_symbol(const Atom& symbol, const Interface& interface) {
  const auto is_it = [&](const Sym& size) {
    const Atom* own = lone_symbol(size);
    return own != nullptr && own->id == symbol.id && size.constant() == 0 && size.terms()[0].coefficient == 1;
  };
  for (const Port& input : interface.inputs) {
    if (input.value && is_it(*input.value)) return input.name;
    if (const auto size = std::ranges::find_if(input.type.sizes, is_it); size != input.type.sizes.end())
      return fmt::format("{}.shape[{}]", input.name, size - input.type.sizes.begin());
  }
  return fmt::format("s{}", symbol.id);
}

void verify(const Description& description) {
  const size_t blobs = description.blobs.size();
  for (const StateTensor& state : description.states)
    require_intact((!state.blob || *state.blob < blobs) && std::ranges::all_of(state.type.sizes, &Sym::is_constant),
                   "a state tensor is malformed");
  for (const Attachment& attachment : description.attachments)
    require_intact(attachment.blob < blobs, "an attachment is missing");
  for (const Port& input : description.interface.inputs)
    require_intact(!input.value || input.type == Type{DType::i64, {}}, "an integer input is malformed");
  const size_t counts[] = {SIZE_MAX, description.interface.inputs.size(), blobs, description.states.size()};
  for (const TargetCode& target : description.targets) {
    require_intact(!target.variants.empty(), "a target has no program");
    for (const Variant& variant : target.variants) {
      require_intact(variant.program < blobs, "a program is missing");
      for (const Source& source : variant.sources)
        require_intact(source.index < counts[static_cast<size_t>(source.kind)], "a program's input is missing");
    }
  }
}

}  // namespace

const Atom* lone_symbol(const Sym& size) {
  if (size.terms().size() != 1) return nullptr;
  const Term& term = size.terms()[0];
  return term.coefficient > 0 && term.factors.size() == 1 && term.factors[0]->is_symbol() ? term.factors[0].get()
                                                                                          : nullptr;
}

std::string describe_size(const Sym& size, const Interface& interface) {
  return size == Port::from_data ? "?"
                                 : size.str([&](const Atom& symbol) { return name_of_symbol(symbol, interface); });
}

std::string encode(const Description& description) {
  const auto& [interface, states, custom_operators, targets, blobs, weight_format, calibrated_error, generation,
               attachments] = description;
  TableWriter to;
  const auto range = [&](const SizeRange& it) {
    return stored::CreateSizeRange(to.out, it.lowest, it.highest, it.example);
  };
  const auto port = [&](const Port& it) {
    return stored::CreatePort(to.out, to.text(it.name), to.type(it.type), it.is_written, it.value.has_value(),
                              to.size(it.value.value_or(0)));
  };
  const auto condition = [&](const Condition& it) {
    return stored::CreateCondition(to.out, to.size(it.value), to.text(it.text));
  };
  const auto state = [&](const StateTensor& it) {
    return stored::CreateStateTensor(to.out, to.text(it.name), to.type(it.type), !it.blob, it.blob.value_or(0));
  };
  const auto source = [](const Source& it) { return stored::Source(static_cast<uint8_t>(it.kind), it.index); };
  const auto variant = [&](const Variant& it) {
    return stored::CreateVariant(to.out, it.program, to.structs(it.sources, source));
  };
  const auto target = [&](const TargetCode& it) {
    return stored::CreateTargetCode(to.out, to.text(it.name), to.tables(it.variants, variant), it.needs_f64);
  };
  const auto blob = [](const Blob& it) { return stored::Blob(it.offset, it.size, it.checksum); };
  const auto attachment = [&](const Attachment& it) {
    return stored::CreateAttachment(to.out, to.text(it.name), it.blob);
  };

  const auto inputs = to.tables(interface.inputs, port);
  const auto outputs = to.tables(interface.outputs, port);
  const auto conditions = to.tables(interface.conditions, condition);
  const auto stored_states = to.tables(states, state);
  return to.finish(stored::CreateDescription(
      to.out, to.expressions(), to.tables(interface.sizes, range), inputs, outputs, conditions,
      to.text(interface.structure), stored_states, to.out.CreateVectorOfStrings(custom_operators),
      to.tables(targets, target), to.structs(blobs, blob), to.text(weight_format), calibrated_error,
      generation ? write_generation(*generation, to) : 0, to.tables(attachments, attachment)));
}

Description decode_description(std::string_view bytes) {
  const auto& root = verified_root<stored::Description>(bytes);
  TableReader from(*root.expressions(), bytes.size(), root.sizes() != nullptr ? root.sizes()->size() : 0);
  const auto range = [](const stored::SizeRange* it) { return SizeRange{it->lowest(), it->highest(), it->example()}; };
  const auto port = [&](const stored::Port* it) {
    return Port{from.text(it->name()), from.type(it->type()), it->is_written(),
                it->has_value() ? std::optional(from.size(it->value())) : std::nullopt};
  };
  const auto condition = [&](const stored::Condition* it) {
    return Condition{from.size(it->value()), from.text(it->text())};
  };
  const auto state = [&](const stored::StateTensor* it) {
    return StateTensor{from.text(it->name()), from.type(it->type()),
                       it->is_zero() ? std::nullopt : std::optional(it->blob())};
  };
  const auto source = [](const stored::Source* it) {
    return Source{TableReader::choice(it->kind(), Source::Kind::state), it->index()};
  };
  const auto variant = [&](const stored::Variant* it) {
    return Variant{it->program(), from.list(it->sources(), source)};
  };
  const auto target = [&](const stored::TargetCode* it) {
    return TargetCode{from.text(it->name()), from.list(it->variants(), variant), it->needs_f64()};
  };
  Description description{
      {from.list(root.sizes(), range), from.list(root.inputs(), port), from.list(root.outputs(), port),
       from.list(root.conditions(), condition), from.text(root.structure())},
      from.list(root.states(), state),
      from.list(root.custom_operators(), [&](const flatbuffers::String* it) { return from.text(it); }),
      from.list(root.targets(), target),
      from.list(root.blobs(), [](const stored::Blob* it) { return Blob{it->offset(), it->size(), it->checksum()}; }),
      from.text(root.weight_format()),
      root.calibrated_error()};
  if (root.generation() != nullptr)
    description.generation = read_generation(*root.generation(), description.interface, from);
  description.attachments = from.list(
      root.attachments(), [&](const stored::Attachment* it) { return Attachment{from.text(it->name()), it->blob()}; });
  verify(description);
  return description;
}

}  // namespace fusee
