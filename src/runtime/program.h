#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/launch_integer.h"
#include "core/packing.h"
#include "core/shape.h"
#include "core/weight_note.h"

namespace fusee {

struct LinkedKernel;
struct Module;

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

enum class DeviceKind : uint8_t { cpu, cuda, opencl };

/// A GPU kernel. Its parameters are a step's buffers, each aligned to 16 bytes, and then its integers.
struct DeviceFunction {
  std::string name;
  std::string source;
  /// CUDA's machine code. OpenCL's drivers compile the source when the program is loaded.
  std::vector<std::byte> binary;
  int threads = 0;
  /// CUDA is told this at the launch; in OpenCL the source declares it.
  int64_t shared_bytes = 0;
  /// It waits by itself for the kernel before it, and so may be started early: CUDA's programmatic dependent launch.
  /// Until then it reads only what no step writes, so the first launch after any other kind of work must start late.
  bool starts_early = false;
};

struct BufferId {
  /// A `fault` buffer is one i32, which a GPU kernel sets to 1 to report that entry of `Program::faults`.
  enum class Space : uint8_t { input, output, constant, temporary, fault };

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

/// Runs one of `Program::device_functions`, unless `blocks` is 0.
struct LaunchStep {
  int function = 0;
  std::vector<BufferId> buffers;
  std::vector<LaunchInteger> integers;
  Sym blocks;
};

/// Has cuBLASLt compute `activation(scales left right + bias)`. The result is row-major, and the bias is one of its
/// rows.
struct MatmulStep {
  /// Positions in `buffers`. The bias may be missing. The scales come last.
  enum Buffer : uint8_t { left_buffer, right_buffer, result_buffer, workspace_buffer, bias_buffer };
  enum class Activation : uint8_t { none, relu, tanh_gelu };

  /// A batch of matrices. Distances are in elements.
  struct Matrices {
    DType dtype = DType::f32;
    bool is_column_major = false;
    Sym offset;
    /// From one row to the next, or from one column to the next.
    Sym leading;
    Sym batch_stride;
  };

  std::vector<BufferId> buffers;
  Sym batches, rows, columns, depth;
  Matrices left, right, result;
  Sym bias_offset;
  Activation activation = Activation::none;
  int64_t workspace_bytes = 0;
  /// Which of the algorithms that the library suggests, counting from its favourite. If it has fewer, the last.
  uint8_t suggestion = 0;
  /// Factors in fp8 may have a scale each, which is one f32.
  uint8_t scale_count = 0;
  /// Factors in f32 may be rounded to TF32, for the tensor cores.
  bool allows_tf32 = false;

  static constexpr size_t most_scales = 2;
  bool has_bias() const { return first_scale() > bias_buffer; }
  size_t first_scale() const { return buffers.size() - scale_count; }
};

/// A transfer between ranks is two steps with the same buffers: one starts it, and a later one waits for it.
enum class Phase : uint8_t { whole, start, wait };

/// Runs an operator in the host, which finds it by `id`. Transfers are numbered apart, in the order of their starts.
struct CallOutStep {
  int id = 0;
  std::vector<BufferView> operands;
  std::vector<BufferView> results;
  std::vector<Sym> integers;
  Phase phase = Phase::whole;
};

using Step = std::variant<KernelStep, LaunchStep, MatmulStep, CallOutStep>;

struct Input {
  Type type;
  Shape strides;
  /// From the first element to the end of the last.
  Sym bytes;
  bool is_written = false;
};

struct Temporary {
  Sym bytes;
  /// Temporaries that are never alive together share a slot of the arena.
  int slot = 0;
};

/// What one kernel or call-out does, for people. Amounts are for the sizes that were traced.
struct Note {
  /// The main primitive, or the operator that is called, and the sizes that it works on.
  std::string operation;
  std::vector<int64_t> sizes;
  /// The dtype of what it stores.
  DType dtype = DType::f32;
  /// The operators and the user's lines.
  std::vector<std::string> origins;
  double flops = 0;
  bool computes_in_f64 = false;
  /// The bytes that it must read or write: of the program's inputs, and of all other buffers.
  double input_bytes = 0;
  double other_bytes = 0;
  /// The `id` of a call-out, or -1.
  int call_out = -1;
};

/// A compiled model, as plain data.
struct Program {
  DeviceKind device = DeviceKind::cpu;
  Code code;
  std::vector<DeviceFunction> device_functions;
  std::vector<Fault> faults;
  int size_count = 0;
  std::vector<Input> inputs;
  std::vector<Guard> guards;
  std::vector<BufferView> outputs;
  std::vector<std::vector<std::byte>> constants;
  std::vector<Temporary> temporaries;
  int slot_count = 0;
  std::vector<Step> steps;
  /// What the call-outs with the ids -1, -2, ... run. A program that has any is valid only in this process.
  std::vector<std::shared_ptr<const LinkedKernel>> linked_kernels;
  /// On the CPU there is one for each step. A GPU may split a kernel into several launches, or merge several into one.
  std::vector<Note> notes;
  /// Recipes for packed weights. Their results follow the caller's inputs, in this order.
  std::vector<Packing> packings;
  /// Empty unless it was compiled with `quantize`.
  std::vector<WeightNote> weight_notes;
  /// If set, the module's steps and programs do the work, and this program has no code or steps of its own.
  std::shared_ptr<const Module> module;
  /// Why a batch's padding is computed although attention masks it. Empty if there is no such batch.
  std::string padding_obstacle;
};

/// Every buffer that a step reads or writes.
std::vector<BufferId> buffers_of(const Step& step);

/// Throws if a step names something that does not exist or is still on its way, or if two live temporaries share a
/// slot. It works from the steps alone, so it does not share the planner's mistakes.
void verify(const Program& program);

}  // namespace fusee
