#include "kernel/gpu/shared_tile.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernel/fusion/placement.h"
#include "kernel/fusion/probe.h"

namespace fusee::kernel::simt {
namespace {

constexpr int piece_bytes = 16;
/// Shared memory's 32 banks hold this many pieces side by side.
constexpr int pieces_per_bank_row = 8;

/// An element in global memory. It is zero instead unless each of `margins` is at least 0.
struct Source {
  const Node* input = nullptr;
  Sym offset;
  std::vector<Sym> margins;
};

bool pads_with_zeros(const Node& node) {
  if (node.op != Prim::slice_scatter || node.step() != 1) return false;
  const std::optional<double> filler = node.operands[0]->number();
  return filler == 0.0 && !std::signbit(*filler);
}

/// Empty if the element has to be computed.
std::optional<Source> source_of(const Node* node, Index index) {
  Source source;
  while (node->op != Prim::input) {
    if (node->is(Family::view)) {
      index = source_index(*node, index);
      node = node->operands[0];
    } else if (pads_with_zeros(*node)) {
      Sym& position = index[node->dim()];
      position = position - node->start();
      source.margins.insert(source.margins.end(), {position, node->operands[1]->sizes()[node->dim()] - 1 - position});
      node = node->operands[1];
    } else {
      return std::nullopt;
    }
  }
  source.input = node;
  source.offset = offset_of(index, strides_of(*node));
  return source;
}

/// Whether each piece of a row is 16 aligned bytes of memory, or all zeros.
bool has_whole_pieces(const MatrixOperand& matrix, int piece) {
  if (is_fp8(matrix.node->type.dtype) || !proves_multiple(matrix.columns(), piece)) return false;
  const Index at = any_index({matrix.rows(), matrix.columns() / piece, piece});
  const Sym& lane = at[2];
  const std::optional<Source> source = source_of(matrix.node, matrix.index(at[0], at[1] * piece + lane));
  return source && !mentions(source->offset - lane, lane) && proves_multiple(source->offset - lane, piece) &&
         std::ranges::none_of(source->margins, [&](const Sym& margin) { return mentions(margin / piece, lane); });
}

MatrixOperand turned(MatrixOperand matrix) {
  matrix.is_turned = !matrix.is_turned;
  return matrix;
}

Value as_i32(Block& out, const Sym& position) { return cast(out.position_of(position), DType::i32); }

}  // namespace

Index MatrixOperand::index(const Sym& row, const Sym& column) const {
  Index all = batch;
  all.insert(all.end(), {is_turned ? column : row, is_turned ? row : column});
  return all;
}

DType tile_dtype(const Node* node) { return is_fp8(node->type.dtype) ? DType::f16 : node->type.dtype; }

bool is_copied_whole(const Node* node) {
  const int piece = piece_bytes / static_cast<int>(byte_size(node->type.dtype));
  Index batch;
  // Their ids differ from those that `has_whole_pieces` takes.
  for (int dim = 0; dim < node->rank() - 2; ++dim) batch.push_back(Sym::index(dim, node->sizes()[dim]));
  return has_whole_pieces({node, batch}, piece) || has_whole_pieces({node, batch, true}, piece);
}

SharedTile::SharedTile(Block& out, MatrixOperand operand, int rows, int columns, Value memory)
    : out_(out),
      operand_(std::move(operand)),
      memory_(memory),
      dtype_(tile_dtype(operand_.node)),
      piece_(piece_bytes / static_cast<int>(byte_size(dtype_))) {
  lines_are_rows_ = has_whole_pieces(operand_, piece_);
  is_direct_ = lines_are_rows_ || has_whole_pieces(turned(operand_), piece_);
  if (!is_direct_) {
    const Node* node = operand_.node;
    const Probe probe(out, node->sizes(), [&](Evaluator& trial, const Index& index) { trial.evaluate(node, index); });
    const int row_dim = node->rank() - (operand_.is_turned ? 1 : 2);
    const int column_dim = 2 * node->rank() - 3 - row_dim;
    lines_are_rows_ = operand_.rows() == 1 || !probe.is_contiguous_along(row_dim) ||
                      (operand_.columns() != 1 && probe.is_contiguous_along(column_dim));
  }
  // From here on, the operand's rows are the lines.
  if (!lines_are_rows_) operand_ = turned(operand_);
  lines_ = lines_are_rows_ ? rows : columns;
  pieces_per_line_ = (lines_are_rows_ ? columns : rows) / piece_;
}

Value SharedTile::place(Value stage, Value line, Value piece) const {
  const int mixed = std::min(pieces_per_line_ & -pieces_per_line_, pieces_per_bank_row);
  const Value pattern = (line >> std::countr_zero<unsigned>(pieces_per_bank_row / mixed)) & line.like(mixed - 1);
  const int pitch = pieces_per_line_ * piece_bytes;
  const auto bytes = [](Value count, int size) { return cast(cast(count, DType::i32) * size, DType::i64); };
  return advance(advance(advance(memory_, bytes(piece ^ pattern, piece_bytes)), bytes(line, pitch)),
                 bytes(stage, lines_ * pitch));
}

void SharedTile::fill(Value stage, const Sym& first_row, const Sym& first_column) const {
  const Sym& first_line = lines_are_rows_ ? first_row : first_column;
  const Sym first_piece = (lines_are_rows_ ? first_column : first_row) / piece_;
  const Sym thread = out_.thread_in({out_.threads})[0];
  const int pieces = lines_ * pieces_per_line_;
  struct Computed {
    Value place;
    Value elements;
    Value is_in_tile;
  };
  std::vector<Computed> computed;

  for (int taken = 0; taken < pieces; taken += out_.threads) {
    const Sym own_line = (thread + taken) / pieces_per_line_;
    const Sym own_piece = (thread + taken) % pieces_per_line_;
    // Eight lines down the swizzle repeats, and the distance becomes part of the instruction.
    const int skipped = taken - taken % (pieces_per_bank_row * pieces_per_line_);
    const Value to = advance(place(stage, as_i32(out_, own_line - skipped / pieces_per_line_), as_i32(out_, own_piece)),
                             int64_t{skipped} * piece_bytes);
    const Value is_in_tile = out_.is_less(thread + taken, pieces);
    const Sym line = first_line + own_line;
    const Sym piece = first_piece + own_piece;
    Value exists = out_.is_less(line, operand_.rows()) & out_.is_less(piece * piece_, operand_.columns());
    if (is_direct_) {
      const Source source = *source_of(operand_.node, operand_.index(line, piece * piece_));
      for (const Sym& margin : source.margins) exists = exists & out_.is_less(-1, margin);
      const Value from = out_.address(out_.buffer_of(source.input), source.offset);
      out_.when(is_in_tile, [&] { out_.intrinsic(Intrinsic::copy_async, {to, from, exists}); });
      continue;
    }
    out_.one_vector(piece, whole(operand_.columns()), piece_, [&](const Sym& column) {
      out_.with_lanes(exists & is_in_tile, [&] {
        const Value zero = out_.number(0, dtype_);
        Value elements = out_.if_active(cast(out_.evaluate(operand_.node, operand_.index(line, column)), dtype_), zero);
        if (out_.lanes() == 1) {
          std::vector<Value> padded(piece_, zero);
          padded[0] = elements;
          elements = vector_of(padded);
        }
        computed.push_back({to, splat(elements, piece_), is_in_tile});
      });
    });
  }
  // With the stores last, all the loads are under way together.
  for (const Computed& piece : computed) store(piece.place, piece.elements, piece.is_in_tile, piece_bytes);
}

void SharedTile::prepare(const Sym& first_row, const Sym& first_column) const {
  if (!is_direct_ || !out_.gpu.has_clusters) return;
  const Sym thread = out_.thread_in({out_.threads})[0];
  const Sym line = (lines_are_rows_ ? first_row : first_column) + thread / pieces_per_line_;
  const Sym column = ((lines_are_rows_ ? first_column : first_row) / piece_ + thread % pieces_per_line_) * piece_;
  const Source source = *source_of(operand_.node, operand_.index(line, column));
  Value condition = out_.is_less(line, operand_.rows()) & out_.is_less(column, operand_.columns());
  for (const Sym& margin : source.margins) condition = condition & out_.is_less(-1, margin);
  out_.when(condition, [&] { prefetch(out_.address(out_.buffer_of(source.input), source.offset), 2); });
}

Value SharedTile::read(Value stage, Value row, Value column, int count) const {
  const auto size = static_cast<int>(byte_size(dtype_));
  const auto elements = [&](Value line, Value position, int lanes) {
    const Value piece = place(stage, line, position >> std::countr_zero<unsigned>(piece_));
    const Value bytes = cast((position & position.like(piece_ - 1)) * size, DType::i64);
    return load(advance(piece, bytes), {dtype_, lanes}, {}, false, lanes * size);
  };
  if (lines_are_rows_) return elements(row, column, count);
  std::vector<Value> scalars;
  for (int i = 0; i < count; ++i) scalars.push_back(elements(column + i, row, 1));
  return vector_of(scalars);
}

// Each run of 8 lanes gives the lines of one 8 x 8 quarter. The lane's bits 3 and 4 say which.
Value SharedTile::fragments(Value stage, Value row, Value column, int row_bit, int column_bit) const {
  if (!lines_are_rows_) {
    std::swap(row, column);
    std::swap(row_bit, column_bit);
  }
  const Value lane = out_.intrinsic(Intrinsic::thread, {}, {DType::i32});
  const auto bit = [&](int number) { return (lane >> number) & lane.like(1); };
  const Value first = place(stage, (bit(row_bit) << 3) | (lane & lane.like(7)), (column >> 3) + bit(column_bit));
  // Whole fragments further down have the same swizzle.
  return out_.intrinsic(lines_are_rows_ ? Intrinsic::load_fragments : Intrinsic::load_turned_fragments,
                        {advance(first, cast(row * (pieces_per_line_ * piece_bytes), DType::i64))}, {DType::i32, 4});
}

Value SharedTile::left_fragment(Value stage, Value row, Value column) const {
  return fragments(stage, row, column, 3, 4);
}
Value SharedTile::right_fragments(Value stage, Value row, Value column) const {
  return fragments(stage, row, column, 4, 3);
}

Value multiply_fragments(DType dtype, Value left, Value right, int which, Value sums) {
  return left.builder->intrinsic(dtype == DType::f16 ? Intrinsic::multiply_f16 : Intrinsic::multiply_bf16,
                                 {left, half_of(right, which), splat(sums, 4)}, {DType::f32, 4});
}

}  // namespace fusee::kernel::simt
