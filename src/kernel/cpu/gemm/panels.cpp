#include "kernel/cpu/gemm/panels.h"

#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

/// The rows of a convolution's slab are channels times taps. Whether a tap falls on padding is the same for all
/// channels.
Sym taps_per_channel(const Slab& slab) {
  const Node& node = *slab.node;
  if (node.op != Prim::reshape) return 1;
  const Shape& parts = node.operands[0]->sizes();
  for (const ReshapeGroup& group : reshape_groups(parts, node.sizes()))
    if (group.to == Dims{node.rank() - (slab.transposed ? 1 : 2)} &&
        !(matrix_strides(&node) && viewed(&node)->op == Prim::input))
      return product(std::span<const Sym>(pick(parts, group.from)).subspan(1));
  return 1;
}

Sym packed_rows(const Slab& slab, DType packed_as) { return packed_as == DType::i32 ? slab.rows() / 2 : slab.rows(); }

Value packed_element(Emitter& out, const Slab& slab, DType packed_as, const Sym& row, const Sym& column) {
  const auto element = [&](const Sym& k) { return out.evaluate(slab.node, slab.index(k, column)); };
  if (packed_as != DType::i32) return cast(element(row), packed_as);
  const auto bits = [&](const Sym& k) { return cast(bitcast(element(k), DType::u16), DType::i32); };
  return bits(row * 2) | (bits(row * 2 + 1) << 16);
}

}  // namespace

Index Slab::index(const Sym& row, const Sym& column) const {
  Index index = batch;
  index.push_back(transposed ? column : row);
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

Sym panel_size(const Emitter& out, const Slab& slab, DType packed_as) {
  return round_up(packed_rows(slab, packed_as), out.target.lanes(packed_as)) * panel_width(out.target, packed_as);
}

void pack_panels(Emitter& out, const Slab& slab, const Range& columns, const Buffer& panels, const Sym& row_stride) {
  const int lanes = out.target.lanes(panels.dtype);
  const int width = panel_width(out.target, panels.dtype);
  const Sym size = panel_size(out, slab, panels.dtype);
  const Sym rows = packed_rows(slab, panels.dtype);
  if (const auto source = in_memory(out, slab, 0, columns.begin);
      source && source->matrix.stride == 1 && source->column_stride != 1) {
    out.loop(whole(ceil_div(columns.size(), width)), [&](const Sym& panel) {
      const Matrix from{source->matrix.buffer, source->matrix.offset + panel * width * source->column_stride,
                        source->column_stride};
      transpose(out, from, {panels, panel * size, row_stride}, min(columns.size() - panel * width, width), rows);
    });
    return;
  }
  const Sym taps = panels.dtype == DType::i32 ? 1 : taps_per_channel(slab);
  const auto copy = [&](const Sym& row, const Sym& column) {
    const Sym offset = (column / width - columns.begin / width) * size + row * row_stride + column % width;
    // Stores that miss level 1 complete one at a time, and a convolution's are too far apart to be foreseen.
    constexpr int channels_ahead = 8;
    if (taps != 1) out.fetch(panels, offset + channels_ahead * taps * row_stride);
    out.write_padded(panels, offset, packed_element(out, slab, panels.dtype, row, column));
  };
  if (taps == 1 && in_memory(out, slab, 0, 0)) {
    out.loop(whole(rows),
             [&](const Sym& row) { out.vector_loop(columns, lanes, [&](const Sym& column) { copy(row, column); }); });
    return;
  }
  // With the channels innermost, a vector's offsets and its mask are worked out once for all of them.
  out.vector_loop(columns, lanes, [&](const Sym& column) {
    out.loop(whole(taps), [&](const Sym& tap) {
      out.loop(whole(rows / taps), [&](const Sym& channel) { copy(channel * taps + tap, column); });
    });
  });
}

void fetch_columns(Emitter& out, Lookahead& lookahead, const Slab& slab, const Range& columns, const Sym& share,
                   const Sym& shares) {
  const auto part = [&](const Range& all) {
    const Sym size = ceil_div(all.size(), shares);
    return Range{all.begin + share * size, min(all.begin + (share + 1) * size, all.end), all.extent};
  };
  const auto touch = [&](const Sym& row, const Sym& column) { out.evaluate(slab.node, slab.index(row, column)); };
  const DType dtype = slab.node->type.dtype;
  if (const auto source = in_memory(out, slab, 0, 0); source && source->matrix.stride == 1)
    return lookahead.add(part(columns), whole(slab.rows()), dtype,
                         [&](const Sym& column, const Sym& row) { touch(row, column); });
  // The other taps of a channel read much the same lines as the middle one.
  const Sym taps = taps_per_channel(slab);
  lookahead.add(part(whole(slab.rows() / taps)), columns, dtype,
                [&](const Sym& channel, const Sym& column) { touch(channel * taps + taps / 2, column); });
}

void fetch_for_store(Emitter& out, Lookahead& lookahead, const Slab& anchor, const Range& rows, const Range& columns) {
  const DType dtype = anchor.node->type.dtype;
  const auto touch = [&](const Sym& row, const Sym& column) {
    out.store_anchor(anchor.index(row, column), out.number(0, dtype));
  };
  if (!stores_along_rows(out, anchor)) return lookahead.add(rows, columns, dtype, touch);
  lookahead.add(columns, rows, dtype, [&](const Sym& column, const Sym& row) { touch(row, column); });
}

bool stores_along_rows(const Emitter& out, const Slab& anchor) {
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
  const auto finish = [&](const Sym& row, const Sym& column, const Buffer& buffer, const Sym& offset) {
    out.store_anchor(anchor.index(row, column), out.read(buffer, offset));
  };
  if (!stores_along_rows(out, anchor)) {
    out.loop(rows, [&](const Sym& row) {
      out.vector_loop(columns, lanes, [&](const Sym& column) {
        finish(row, column, block.buffer, block.offset + (row - rows.begin) * block.stride + column - columns.begin);
      });
    });
    return;
  }
  const Sym stride = round_up(most_rows, lanes);
  const Buffer turned = out.scratch(block.buffer.dtype, stride * round_up(block.stride, lanes));
  transpose(out, block, {turned, 0, stride}, rows.size(), columns.size());
  out.loop(columns, [&](const Sym& column) {
    out.vector_loop(rows, lanes, [&](const Sym& row) {
      finish(row, column, turned, (column - columns.begin) * stride + row - rows.begin);
    });
  });
}

}  // namespace fusee::kernel
