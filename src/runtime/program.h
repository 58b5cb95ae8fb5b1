#pragma once

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "core/shape.h"

namespace fusee {

/// Position-independent machine code, with its constants.
struct Code {
  struct Symbol {
    std::string name;
    size_t offset = 0;
    size_t size = 0;
  };

  std::vector<std::byte> bytes;
  std::vector<Symbol> functions;
  /// C library functions that the code calls. The loader writes the address of each at its offset.
  std::vector<Symbol> imports;
};

/// A kernel computes one task of a step per call. `scratch` belongs to the calling thread; its first word is -1 when
/// the step begins, so that a kernel can note there what it has prepared. A fault is reported by storing its number
/// plus one.
using KernelFunction = void (*)(void* const* buffers, const int64_t* sizes, int64_t task, void* scratch,
                                int32_t* fault);

struct BufferId {
  enum class Space : uint8_t { input, output, constant, temporary };

  Space space = Space::input;
  int index = 0;

  bool operator==(const BufferId&) const = default;
};

struct BufferView {
  BufferId buffer;
  Type type;
  Shape strides;
};

struct Fault {
  enum class Kind : uint8_t { index_out_of_range, division_by_zero };

  Kind kind = Kind::index_out_of_range;
  /// The operator and the user's line.
  std::string origin;
};

struct KernelStep {
  int function = 0;
  std::vector<BufferId> buffers;
  Sym tasks;
  Sym scratch_bytes;
  std::vector<Fault> faults;
};

/// Runs an operator in the host, which finds it by `id`.
struct CallOutStep {
  int id = 0;
  std::vector<BufferView> operands;
  std::vector<BufferView> results;
  std::vector<Sym> integers;
};

using Step = std::variant<KernelStep, CallOutStep>;

struct Temporary {
  Sym bytes;
  /// Temporaries that are never alive together share a slot of the arena.
  int slot = 0;
};

/// A compiled model, as plain data.
struct Program {
  Code code;
  int size_count = 0;
  int input_count = 0;
  std::vector<Guard> guards;
  std::vector<BufferView> outputs;
  std::vector<std::vector<std::byte>> constants;
  std::vector<Temporary> temporaries;
  int slot_count = 0;
  std::vector<Step> steps;
};

/// Every buffer that a step reads or writes.
std::vector<BufferId> buffers_of(const Step& step);

/// Throws if a step names something that does not exist, or if two live temporaries share a slot.
/// It works from the steps alone, so it does not share the planner's mistakes.
void verify(const Program& program);

}  // namespace fusee
