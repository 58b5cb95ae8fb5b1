#include "kernel/cpu/gemm/slab.h"

#include "kernel/cpu/quantizer.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {

Index Slab::index(const Sym& row, const Sym& column) const {
  Index index = batch;
  index.push_back(first + (transposed ? column : row));
  index.push_back(transposed ? row : column);
  return index;
}

std::optional<StridedMatrix> in_memory(Emitter& out, const Slab& slab, const Sym& row, const Sym& column) {
  std::optional<MatrixStrides> strides =
      viewed(slab.node)->op == Prim::input ? matrix_strides(slab.node) : std::nullopt;
  if (!strides) return std::nullopt;
  if (slab.transposed) std::swap(strides->row, strides->column);
  const Location first = locate(slab.node, slab.index(0, 0));
  return StridedMatrix{
      {out.buffer_of(first.base), first.offset + row * strides->row + column * strides->column, strides->row},
      strides->column};
}

void prefetch_for_store(Emitter& out, Prefetcher& prefetcher, const Slab& anchor, const Range& rows,
                        const Range& columns) {
  const DType dtype = anchor.node->type.dtype;
  const auto touch = [&](const Sym& row, const Sym& column) {
    out.store_anchor(anchor.index(row, column), out.number(0, dtype));
  };
  if (!stores_along_rows(out, anchor)) return prefetcher.queue(rows, columns, dtype, touch);
  prefetcher.queue(columns, rows, dtype, [&](const Sym& column, const Sym& row) { touch(row, column); });
}

bool stores_along_rows(const Emitter& out, const Slab& anchor) {
  if (out.group.cells() != nullptr) return false;
  const Index index = any_index(anchor.node->sizes());
  const Sym& row = index[index.size() - (anchor.transposed ? 1 : 2)];
  const Sym& column = index[index.size() - (anchor.transposed ? 2 : 1)];
  const Sym offset = out.result_offset(index);
  return anchor.columns() == 1 ||
         (anchor.rows() != 1 && slope(offset, row) == Sym(1) && slope(offset, column) != Sym(1));
}

void store_block(Emitter& out, const Slab& anchor, const Range& rows, const Range& columns, const Matrix& block,
                 const Sym& most_rows) {
  const int lanes = out.target.lanes(block.buffer.dtype);
  if (!stores_along_rows(out, anchor)) {
    // Two vectors at a time halve the loop's own work, and overlap the latencies of an activation function.
    const bool is_even = proves_multiple(columns.begin, 2 * lanes) && proves_multiple(columns.end, 2 * lanes);
    const auto along = [&](const Sym& row, FunctionRef<void(const Sym&, Value)> finish) {
      out.vector_loop(columns, is_even ? 2 * lanes : lanes, [&](const Sym& column) {
        finish(column,
               out.read(block.buffer, block.offset + (row - rows.begin) * block.stride + column - columns.begin));
      });
    };
    if (out.group.cells() != nullptr)
      return store_cells(out, rows, columns, block.stride, [&](const Sym& row, const Buffer& to, const Sym& offset) {
        along(row, [&](const Sym& column, Value sum) {
          out.write_padded(to, offset + column - columns.begin, out.before_cells(anchor.index(row, column), sum));
        });
      });
    return out.loop(rows, [&](const Sym& row) {
      along(row, [&](const Sym& column, Value sum) { out.store_anchor(anchor.index(row, column), sum); });
    });
  }
  const Sym stride = round_up(most_rows, lanes);
  const Buffer turned = out.scratch(block.buffer.dtype, stride * round_up(block.stride, lanes));
  transpose(out, block, {turned, 0, stride}, rows.size(), columns.size());
  out.loop(columns, [&](const Sym& column) {
    out.vector_loop(rows, lanes, [&](const Sym& row) {
      out.store_anchor(anchor.index(row, column),
                       out.read(turned, (column - columns.begin) * stride + row - rows.begin));
    });
  });
}

}  // namespace fusee::kernel
