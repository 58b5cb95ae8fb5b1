#include "compile/encoding.h"

#include <cereal/archives/binary.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>
#include <sstream>

namespace fusee {

using Writer = cereal::BinaryOutputArchive;
using Reader = cereal::BinaryInputArchive;

// NOLINTBEGIN(misc-use-internal-linkage): cereal finds these in the namespace of their types.
void save(Writer& out, const Sym& size) {
  out(size.constant(), size.terms().size());
  for (const Term& term : size.terms()) {
    out(term.coefficient, term.factors.size());
    for (const AtomPtr& atom : term.factors) out(atom->kind, atom->id, atom->lowest, atom->hint, atom->a, atom->b);
  }
}

void load(Reader& in, Sym& size) {
  int64_t number = 0;
  size_t terms = 0;
  in(number, terms);
  for (size = number; terms > 0; --terms) {
    size_t factors = 0;
    in(number, factors);
    Sym term = number;
    for (Atom atom{}; factors > 0; --factors) {
      in(atom.kind, atom.id, atom.lowest, atom.hint, atom.a, atom.b);
      term = term * (atom.is_symbol() ? Sym::size(atom.id, atom.lowest, atom.hint) : opaque(atom.kind, atom.a, atom.b));
    }
    size = size + term;
  }
}

// A binding has to name every field, so one that is added to its struct but not here fails to build.
#define FUSEE_FIELDS(Struct, ...)                                                            \
  template <class Archive>                                                                   \
  void serialize(Archive& archive, Struct& whole) { /* NOLINT(bugprone-macro-parentheses) */ \
    auto& [__VA_ARGS__] = whole;                                                             \
    archive(__VA_ARGS__);                                                                    \
  }

FUSEE_FIELDS(Code::Symbol, name, offset, size)
FUSEE_FIELDS(Code, bytes, functions, imports)
FUSEE_FIELDS(DeviceFunction, name, source, binary, threads, shared_bytes, starts_early)
FUSEE_FIELDS(BufferId, space, index)
FUSEE_FIELDS(Type, dtype, sizes)
FUSEE_FIELDS(Guard, value, is_equality)
FUSEE_FIELDS(LaunchInteger, value, form)
FUSEE_FIELDS(BufferView, buffer, type, strides)
FUSEE_FIELDS(Fault, kind, origin)
FUSEE_FIELDS(KernelStep, function, buffers, tasks, scratch_bytes, faults)
FUSEE_FIELDS(LaunchStep, function, buffers, integers, blocks)
FUSEE_FIELDS(MatmulStep::Matrices, dtype, is_column_major, offset, leading, batch_stride)
FUSEE_FIELDS(MatmulStep, buffers, batches, rows, columns, depth, left, right, result, bias_offset, activation,
             workspace_bytes)
FUSEE_FIELDS(CallOutStep, id, operands, results, integers)
FUSEE_FIELDS(Input, type, strides, bytes, is_written)
FUSEE_FIELDS(Temporary, bytes, slot)
FUSEE_FIELDS(Note, operation, sizes, dtype, origins, flops, computes_in_f64, input_bytes, other_bytes, call_out)
FUSEE_FIELDS(Packing, sources, recipe)
#undef FUSEE_FIELDS

template <class Archive>
void serialize(Archive& archive, Program& program) {
  auto& [device, code, device_functions, faults, size_count, inputs, guards, outputs, constants, temporaries,
         slot_count, steps, linked_kernels, notes, packings] = program;
  archive(device, code, device_functions, faults, size_count, inputs, guards, outputs, constants, temporaries,
          slot_count, steps, notes, packings);
}
// NOLINTEND(misc-use-internal-linkage)

namespace {

template <class T>
std::string encoded(const T& value) {
  std::ostringstream bytes;
  Writer out(bytes);
  out(value);
  return std::move(bytes).str();
}

template <class T>
T decoded(const std::string& bytes) {
  std::istringstream stream(bytes);
  Reader in(stream);
  T value;
  in(value);
  return value;
}

}  // namespace

std::string encode(const Program& program) { return encoded(program); }
std::string encode(const Sym& size) { return encoded(size); }

Program decode_program(const std::string& bytes) { return decoded<Program>(bytes); }
Sym decode_size(const std::string& bytes) { return decoded<Sym>(bytes); }

}  // namespace fusee
