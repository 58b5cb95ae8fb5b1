// A task is a block of rows times a few panels of packed weights. Each thread lays out the block's activations once,
// and quantises them if the weights are integers.
#include <algorithm>

#include "kernel/packed_rows.h"
#include "kernel/templates.h"

namespace fusee::kernel {
namespace {

/// Reading this much from memory takes a microsecond or two.
constexpr int64_t weights_per_task = 16 << 10;
/// An epilogue should write whole lines.
constexpr int64_t fewest_columns = 32;

void lay_out(Emitter& out, PackedRows& cells, const Range& rows) {
  const Node* activations = out.group.anchor->operands[0];
  cells.for_each_row(rows, [&](const Sym& number, const Sym& row) {
    out.loop(whole(cells.groups), [&](const Sym& part) {
      const Value cell = cells.cell(number, part);
      out.one_vector(part, whole(activations->sizes()[1]), WeightFormat::group, [&](const Sym& k) {
        const Value x = cast(out.evaluate(activations, {row, k}), DType::f32);
        cells.tiles.write_cell(cell, splat(out.if_active(x, x.like(0)), WeightFormat::group));
      });
    });
  });
}

}  // namespace

void emit_packed_matmul(Emitter& out) {
  const Node& anchor = *out.group.anchor;
  PackedRows cells(out, weight_format(anchor.text(0)), anchor.sizes()[0], anchor.operands[0]->sizes()[1]);
  const int width = cells.tiles.width;
  require(anchor.operands[1]->sizes()[2] == width, "the weights were packed for another processor");
  const Sym& columns = anchor.sizes()[1];
  const int64_t usual = std::max({weights_per_task / cells.panel_bytes, fewest_columns / width, int64_t{1}});
  const int64_t panels_per_task = out.group.knobs.pick("panels", usual, {2 * usual, 4 * usual, 8 * usual});
  const int64_t column_block = panels_per_task * width;
  const Index task = out.task_in({cells.block_count(), ceil_div(columns, column_block)});
  const Range rows = cells.block(task[0]);
  const Range own = piece(task[1], column_block, columns);

  const Buffer block = out.scratch(DType::f32, cells.most_rows() * column_block);
  out.once_per(task[0], [&] { lay_out(out, cells, rows); });
  out.loop({0, ceil_div(own.size(), width), panels_per_task}, [&](const Sym& panel) {
    const auto start_of = [&](const Node* packed) {
      return out.address(out.buffer_of(packed), (task[1] * panels_per_task + panel) * packed->sizes()[1] * width);
    };
    cells.multiply(rows, start_of(anchor.operands[1]), start_of(anchor.operands.back()),
                   {block, panel * width, column_block});
  });
  out.loop(rows, [&](const Sym& row) {
    out.vector_loop(own, out.target.lanes(), [&](const Sym& column) {
      out.store_anchor({row, column}, out.read(block, (row - rows.begin) * column_block + column - own.begin));
    });
  });
}

}  // namespace fusee::kernel
