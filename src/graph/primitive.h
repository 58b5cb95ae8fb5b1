#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace fusee {

enum class Family : uint8_t {
  source,       ///< Has no operands.
  elementwise,  ///< Operands have the result's shape.
  view,         ///< Each element is one element of operand 0, at a position that arithmetic gives.
  assembly,     ///< Each element is one element of an operand, chosen by position or by data.
  anchor,       ///< Has a kernel template of its own.
  storage,      ///< Says where values lie, or has effects. Never merged, folded or moved.
  control,      ///< Reads or checks a number, or marks a branch or a loop. No pass sees one: see `split_module`.
};

/// What a primitive asks of its operands' dtype, and gives. No arithmetic is done in half precision.
enum class Domain : uint8_t { any, numbers, floats, bits, comparison };

// name, family, operands (-1: varies), domain, commutative, rough cost in instructions, attributes as in a schema
// clang-format off
#define FUSEE_PRIMITIVES(X) \
  X(input,         source,       0, any,        false,  0, "ScalarType dtype, SymInt[] sizes, SymInt[] strides") \
  X(constant,      source,       0, any,        false,  0, "ScalarType dtype, SymInt[] sizes, str bytes") \
  X(full,          source,       0, any,        false,  0, "ScalarType dtype, SymInt[] sizes, Scalar value") \
  X(iota,          source,       0, any,        false,  0, "SymInt size") \
  X(cast,          elementwise,  1, any,        false,  1, "ScalarType dtype") \
  X(bitcast,       elementwise,  1, any,        false,  0, "ScalarType dtype") \
  X(where,         elementwise,  3, any,        false,  1, "") \
  X(check_index,   elementwise,  1, any,        false,  4, "SymInt size, bool wrap_negative") \
  X(neg,           elementwise,  1, numbers,    false,  1, "") \
  X(abs,           elementwise,  1, numbers,    false,  1, "") \
  X(floor,         elementwise,  1, floats,     false,  1, "") \
  X(ceil,          elementwise,  1, floats,     false,  1, "") \
  X(trunc,         elementwise,  1, floats,     false,  1, "") \
  X(round,         elementwise,  1, floats,     false,  1, "") \
  X(sqrt,          elementwise,  1, floats,     false,  8, "") \
  X(exp,           elementwise,  1, floats,     false, 16, "") \
  X(tanh,          elementwise,  1, floats,     false, 16, "") \
  X(erf,           elementwise,  1, floats,     false, 16, "") \
  X(gelu,          elementwise,  1, floats,     false, 20, "bool use_tanh") \
  X(approximate,   elementwise,  1, floats,     false, 10, "str function") \
  X(libm,          elementwise, -1, floats,     false, 40, "str function") \
  X(add,           elementwise,  2, numbers,    true,   1, "") \
  X(sub,           elementwise,  2, numbers,    false,  1, "") \
  X(mul,           elementwise,  2, numbers,    true,   1, "") \
  X(div,           elementwise,  2, numbers,    false,  8, "") \
  X(rem,           elementwise,  2, numbers,    false, 20, "") \
  X(maximum,       elementwise,  2, numbers,    true,   2, "") \
  X(minimum,       elementwise,  2, numbers,    true,   2, "") \
  X(bit_and,       elementwise,  2, bits,       true,   1, "") \
  X(bit_or,        elementwise,  2, bits,       true,   1, "") \
  X(bit_xor,       elementwise,  2, bits,       true,   1, "") \
  X(shift_left,    elementwise,  2, bits,       false,  2, "") \
  X(shift_right,   elementwise,  2, bits,       false,  2, "") \
  X(equal,         elementwise,  2, comparison, true,   1, "") \
  X(not_equal,     elementwise,  2, comparison, true,   1, "") \
  X(less,          elementwise,  2, comparison, false,  1, "") \
  X(less_equal,    elementwise,  2, comparison, false,  1, "") \
  X(dequantize,    elementwise, -1, any,        false,  4, "str format, ScalarType dtype") \
  X(reshape,       view,         1, any,        false,  0, "SymInt[] sizes") \
  X(permute,       view,         1, any,        false,  0, "int[] dims") \
  X(expand,        view,         1, any,        false,  0, "SymInt[] sizes") \
  X(slice,         view,         1, any,        false,  0, "int dim, SymInt start, SymInt size, SymInt step") \
  X(window,        view,         1, any,        false,  0, "int dim, SymInt count, SymInt step, SymInt size, SymInt dilation") \
  X(concat,        assembly,    -1, any,        false,  2, "int dim") \
  X(slice_scatter, assembly,     2, any,        false,  2, "int dim, SymInt start, SymInt step") \
  X(gather,        assembly,    -1, any,        false,  2, "") \
  X(repack,        assembly,     1, any,        false,  2, "ScalarType dtype") \
  X(to_cells,      assembly,     1, any,        false,  8, "int cell, bool rotates, int zero") \
  X(from_cells,    assembly,     1, any,        false,  3, "int cell, SymInt columns, int zero") \
  X(scatter,       anchor,      -1, any,        false,  0, "bool accumulate") \
  X(scatter_reduce, anchor,     -1, any,        false,  0, "str kind") \
  X(reduce,        anchor,       1, numbers,    false,  0, "int[] dims, str kind") \
  X(segment_reduce, anchor,      2, any,        false,  0, "str kind") \
  X(scan,          anchor,       1, numbers,    false,  0, "int[] dims, str kind") \
  X(argsort,       anchor,       1, numbers,    false,  0, "int[] dims, bool descending") \
  X(top_k,         anchor,       1, numbers,    false,  0, "int[] dims, bool descending, SymInt count") \
  X(layer_norm,    anchor,       1, floats,     false,  0, "int[] dims, float eps") \
  X(rms_norm,      anchor,       1, floats,     false,  0, "int[] dims, float eps") \
  X(softmax,       anchor,       1, floats,     false,  0, "int[] dims, bool zero_masked_rows") \
  X(matmul,        anchor,       2, floats,     false,  0, "") \
  X(grouped_matmul, anchor,      3, any,        false,  0, "") \
  X(packed_matmul, anchor,      -1, any,        false,  0, "str format, SymInt columns, int cell, bool in_order") \
  X(winograd,      anchor,       2, any,        false,  0, "int side, SymInt filters") \
  X(convolution,   anchor,       2, floats,     false,  0, "SymInt[] stride, SymInt[] dilation, SymInt groups") \
  X(attention,     anchor,      -1, any,        false,  0, "float scale, bool causal, bool zero_masked_rows, float fill") \
  X(fft,           anchor,      -1, floats,     false,  0, "int dim, SymInt size, bool inverse, str kind") \
  X(copy,          storage,      1, any,        false,  0, "SymInt[] strides") \
  X(update,        storage,      3, any,        false,  0, "str combine") \
  X(call_out,      storage,     -1, any,        false,  0, "int id, str name, SymInt[] integers") \
  X(result,        storage,      1, any,        false,  0, "ScalarType dtype, SymInt[] sizes, SymInt[] strides") \
  X(collective,    storage,      1, any,        false,  0, "str kind, str how, str group, int rank, int ranks, SymInt[] counts") \
  X(wait,          storage,      1, any,        false,  0, "") \
  X(read,          control,      1, any,        false,  0, "SymInt size") \
  X(check,         control,      0, any,        false,  0, "SymInt margin, str problem") \
  X(cut,           control,      0, any,        false,  0, "") \
  X(branch,        control,      0, any,        false,  0, "SymInt margin") \
  X(otherwise,     control,      0, any,        false,  0, "") \
  X(merge,         control,      2, any,        false,  0, "SymInt[] sizes") \
  X(loop,          control,      0, any,        false,  0, "SymInt size, bool reverses") \
  X(carried,       control,      1, any,        false,  0, "") \
  X(element,       control,      1, any,        false,  0, "") \
  X(exit_unless,   control,      0, any,        false,  0, "SymInt margin") \
  X(carry,         control,      2, any,        false,  0, "") \
  X(stack,         control,      1, any,        false,  0, "SymInt size") \
  X(end,           control,      0, any,        false,  0, "")
// clang-format on

/// The operations that graphs are made of. docs/graph.md says what each one means.
enum class Prim : uint8_t {
#define FUSEE_ENUMERATOR(name, ...) name,
  FUSEE_PRIMITIVES(FUSEE_ENUMERATOR)
#undef FUSEE_ENUMERATOR
};

struct PrimitiveTraits {
  Prim op;
  std::string_view name;
  Family family;
  int operands;
  Domain domain;
  bool commutative;
  int cost;
  std::string_view attributes;
};

inline constexpr PrimitiveTraits primitives[] = {
#define FUSEE_TRAITS(name, family, operands, domain, ...) \
  {Prim::name, #name, Family::family, operands, Domain::domain, __VA_ARGS__},
    FUSEE_PRIMITIVES(FUSEE_TRAITS)
#undef FUSEE_TRAITS
};

constexpr const PrimitiveTraits& traits_of(Prim op) { return primitives[static_cast<size_t>(op)]; }

}  // namespace fusee
