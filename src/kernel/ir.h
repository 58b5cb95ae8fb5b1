#pragma once

#include <string>
#include <vector>

#include "core/dtype.h"
#include "graph/primitive.h"

namespace fusee::kernel {

struct ValueType {
  DType dtype = DType::i64;
  int lanes = 1;
  bool is_pointer = false;

  bool operator==(const ValueType&) const = default;
};

inline constexpr ValueType pointer_type{.is_pointer = true};

/// Operands are in brackets. A mask is optional, and inactive lanes load as zero.
enum class Op : uint8_t {
  parameter,     ///< Number `integer` of the function.
  constant,      ///< `real` for floating point, else `integer`.
  lane_numbers,  ///< 0, 1, 2, ...
  arithmetic,    ///< `prim`, which is one that processors have an instruction for.
  fma,           ///< [a, b, c]
  quotient,      ///< [a, b], neither negative.
  cast,          ///< [value]
  bitcast,       ///< [value]
  select,        ///< [condition, if true, if false]
  splat,         ///< [scalar]
  shuffle,       ///< [a, b]: the lanes that `picks` names, counted through both.
  extract,       ///< [vector, lane]
  any,           ///< [mask]
  advance,       ///< [pointer, bytes]
  load,          ///< [pointer, mask]. If `integer` is set, nothing writes there while the function runs.
  store,         ///< [pointer, value, mask]
  gather,        ///< [pointer, offsets in elements, mask]
  scatter,       ///< [pointer, offsets in elements, value, mask]. Later lanes win.
  prefetch,      ///< [pointer], into cache level `integer`.
  variable,      ///< Holds a value that changes.
  get,           ///< [variable]
  set,           ///< [variable, value]
  call,          ///< Function `name` of the same program, which returns nothing.
  libm,          ///< C's function `name`, on scalars.
  loop,          ///< [begin, end]: gives the counter, and repeats what comes before the matching `end`.
  branch,        ///< [condition], followed by `otherwise` and `end`.
  otherwise,
  end,
};

struct Instruction {
  Op op = Op::constant;
  ValueType type;
  /// Positions of earlier instructions.
  std::vector<int> operands;
  Prim prim = Prim::add;
  int64_t integer = 0;
  double real = 0;
  std::string name;
  std::vector<int> picks;
};

/// Structured SSA with explicit vectors. It begins with its parameters.
struct Function {
  std::string name;
  std::vector<Instruction> body;
};

}  // namespace fusee::kernel
