// Turns rows of activations into cells, which graph/cells.h describes. The rows are first written as floats to scratch
// memory, so that any template can make them with its own loops, and one subroutine quantises them from there.
#pragma once

#include "kernel/cpu/transpose.h"

namespace fusee::kernel {

/// Writes `columns` of one row as f32 at `offset` of `buffer`. It may fill the last vector with zeros.
using RowWriter = FunctionRef<void(const Sym& row, const Buffer& buffer, const Sym& offset)>;

/// Stores a block of what the node `to_cells` gives, where `to` is the place of its first word. The columns begin at
/// a whole cell, and end at one or with the row. There are at most `most_columns`.
void quantize_rows(Emitter& out, const Node& to_cells, const Range& rows, const Sym& columns, const Sym& most_columns,
                   const Matrix& to, RowWriter write);

/// The same for a group whose result is cells, which go to their places in it.
void store_cells(Emitter& out, const Range& rows, const Range& columns, const Sym& most_columns, RowWriter write);

}  // namespace fusee::kernel
