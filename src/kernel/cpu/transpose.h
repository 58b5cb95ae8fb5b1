#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

/// Part of a buffer whose rows are `stride` elements apart.
struct Matrix {
  Buffer buffer;
  Sym offset;
  Sym stride;
};

/// Transposes every square of `rows.size()` lanes, by swapping the off-diagonal quarters of ever smaller blocks.
void transpose_registers(std::vector<Value>& rows);

/// A vector whose lanes combine the lanes of each of these.
Value combine_lanes(std::vector<Value> vectors, FunctionRef<Value(Value, Value)> combine);

/// to[column, row] = from[row, column]. It writes whole blocks of a vector's lanes squared. Half precision and fp8 are
/// widened to f32, or moved in pairs if `to` is i32: `columns` then counts those.
void transpose(Emitter& out, const Matrix& from, const Matrix& to, const Sym& rows, const Sym& columns);

}  // namespace fusee::kernel
