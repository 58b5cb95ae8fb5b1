#include "kernel/cpu/gemm/row_operand.h"

#include "graph/windows.h"
#include "kernel/cpu/quantizer.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

constexpr int group = WeightFormat::group;
constexpr int most_vectors_at_once = 4;

struct Bound {
  Sym position;
  Sym size;
};

/// Where an element of views of a padded image would lie, and the positions that must be within the image for that.
struct PaddedLocation {
  Location location;
  std::vector<Bound> bounds;
};

PaddedLocation locate_in_padding(const Node* node, Index index) {
  std::vector<Bound> bounds;
  for (; node->is(Family::view) || pads_image(*node); node = node->operands.back()) {
    if (node->is(Family::view)) {
      index = source_index(*node, index);
    } else {
      index[node->dim()] = index[node->dim()] - node->start();
      bounds.push_back({index[node->dim()], node->operands[1]->sizes()[node->dim()]});
    }
  }
  return {locate(node, index), bounds};
}

/// The longest parts of the depth that lie together in memory, if there is no padding in the way.
std::optional<Sym> contiguous_run(const Slab& slab) {
  const Shape parts = parts_of_dim(*slab.node, slab.node->rank() - 1);
  for (size_t first = 0; first < parts.size(); ++first) {
    const Sym run = product(std::span(parts).subspan(first));
    const Index index = any_index({slab.rows(), slab.columns() / run, run});
    const Location place = locate_in_padding(slab.node, slab.index(index[0], index[1] * run + index[2])).location;
    if (place.base->op == Prim::input && slope(recombine(place.offset), index[2]) == Sym(1)) return run;
  }
  return std::nullopt;
}

/// That run, if the rows are a convolution's windows over a padded image, and it fills a vector.
std::optional<Sym> run_without_padding(const Slab& slab, int lanes) {
  const bool has_image = !slab.transposed && !views_of_image(*slab.node).empty() && pads_image(*viewed(slab.node));
  const std::optional<Sym> run = has_image ? contiguous_run(slab) : std::nullopt;
  return run && run->is_constant() && run->constant() >= lanes ? run : std::nullopt;
}

}  // namespace

Sym run_length(const Slab& slab) {
  if (slab.transposed || (viewed(slab.node)->op == Prim::input && matrix_strides(slab.node))) return slab.columns();
  const std::optional<Sym> run = viewed(slab.node)->op == Prim::input ? contiguous_run(slab) : std::nullopt;
  return run.value_or(parts_of_dim(*slab.node, slab.node->rank() - 1).back());
}

void copy_row(Emitter& out, const Slab& slab, const Sym& row, const Range& depth, const Buffer& to, const Sym& offset) {
  const Sym run = run_length(slab);
  const bool has_runs = run != depth.extent;
  const bool is_whole = has_runs || (depth.begin == 0 && depth.end == depth.extent);
  // A window's padding is tested once for each vector.
  int lanes = out.target.lanes(compute_type(to.dtype));
  // But dequantised weights would gather their scales, if a vector spanned two groups.
  const int most_vectors = slab.transposed && viewed(slab.node)->is(Family::elementwise) ? 1 : most_vectors_at_once;
  for (int vectors = 1; is_whole && vectors < most_vectors && proves_multiple(run, 2 * lanes); vectors *= 2) lanes *= 2;
  out.loop(has_runs ? Range{depth.begin / run, depth.end / run, depth.extent / run} : whole(1), [&](const Sym& number) {
    out.vector_loop(is_whole ? whole(run) : depth, lanes, [&](const Sym& within) {
      const Sym k = number * run + within;
      out.write_padded(to, offset - depth.begin + k, cast(out.evaluate(slab.node, slab.index(row, k)), to.dtype));
    });
  });
}

Sym padded_row(const Sym& length, DType dtype) {
  const int64_t per_line = line_bytes / byte_size(dtype);
  return (ceil_div(length, per_line) / 2 * 2 + 1) * per_line;
}

RowPacking row_packing_for(Emitter& out, const Slab& slab, const Tiling& tiling) {
  const Microkernel& tile = tiling.largest;
  if (tile.interleaved_rows > 0) return RowPacking::interleaved;
  if (slab.node->op == Prim::to_cells) return RowPacking::quantized;
  const std::optional<StridedMatrix> memory = in_memory(out, slab);
  // AMX reads whole registers, and so rows that may not exist.
  if (!memory || tile.kind == Microkernel::Kind::matrix_unit) return RowPacking::by_rows;
  if (tile.cell > 0) return memory->column_stride == 1 ? RowPacking::in_place : RowPacking::by_rows;
  const bool is_tall = tile.rows > most_row_pointers;
  const bool are_contiguous = memory->column_stride == 1;
  if (tile.row_dtype == DType::bf16 && !is_tall && memory->matrix.stride == 1 && !are_contiguous)
    return RowPacking::pairs_side_by_side;
  const bool takes_any_strides = !is_tall && tile.depth_per_step() == 1;
  if (slab.dtype() != tile.row_dtype)
    return takes_any_strides && memory->matrix.stride == 1 && !are_contiguous ? RowPacking::side_by_side
                                                                              : RowPacking::by_rows;
  // Rows a whole number of pages apart fall into one set of level 1, which has too few ways for a tall tile.
  const bool collide = is_tall && memory->matrix.stride.hint() * byte_size(tile.row_dtype) % 4096 == 0;
  const bool fit = takes_any_strides || (are_contiguous && proves_multiple(slab.columns(), tile.depth_per_step()));
  return fit && !collide ? RowPacking::in_place : RowPacking::by_rows;
}

RowOperand::RowOperand(Emitter& out, Slab slab, const Tiling& tiling, const Sym& most_rows, const Sym& most_depth)
    : out_(out), slab_(std::move(slab)), packing_(row_packing_for(out, slab_, tiling)), tiling_(tiling) {
  const Microkernel& tile = tiling.largest;
  if (packing_ == RowPacking::in_place) return;
  const Sym rows = tile.kind == Microkernel::Kind::matrix_unit ? round_up(most_rows, tile.rows) : most_rows;
  if (packing_ == RowPacking::interleaved) {
    const Sym stride = round_up(most_depth, group);
    packed_ = {out.scratch(tile.row_dtype, rows * stride), 0, stride};
    return;
  }
  if (packing_ == RowPacking::pairs_side_by_side) {
    const Sym stride = padded_row(rows, DType::i32);
    packed_ = {out.scratch(DType::i32, ceil_div(most_depth, 2) * stride), 0, stride};
    return;
  }
  const bool by_rows = packing_ != RowPacking::side_by_side;
  const Sym stride = padded_row(!by_rows ? rows : tile.cell > 0 ? slab_.columns() : most_depth, tile.row_dtype);
  // The last vector of a row may reach into the next.
  const int64_t overhang = int64_t{most_vectors_at_once} * out.target.lanes();
  packed_ = {out.scratch(tile.row_dtype, (by_rows ? rows : most_depth) * stride + overhang), 0, stride};
}

void RowOperand::pack(const Range& rows, const Range& depth) {
  if (packing_ == RowPacking::by_rows) pack_by_rows(rows, tiling_.largest.cell > 0 ? whole(slab_.columns()) : depth);
  if (packing_ == RowPacking::side_by_side) pack_side_by_side(rows, depth);
  if (packing_ == RowPacking::pairs_side_by_side) pack_pairs_side_by_side(rows, depth);
  if (packing_ == RowPacking::interleaved) pack_interleaved(rows, depth);
  if (packing_ != RowPacking::quantized) return;
  const Slab values{slab_.node->operands[0]};
  const Range all = whole(values.columns());
  quantize_rows(
      out_, *slab_.node, rows, all.extent, all.extent, packed_,
      [&](const Sym& row, const Buffer& to, const Sym& offset) { copy_row(out_, values, row, all, to, offset); });
}

StridedMatrix RowOperand::from(const Sym& row, const Sym& k, const Sym& first_row, const Sym& first_k) const {
  if (packing_ == RowPacking::in_place) return *in_memory(out_, slab_, row, k);
  if (packing_ == RowPacking::pairs_side_by_side)
    return {{packed_.buffer, row - first_row + (k - first_k) / 2 * packed_.stride, 1}, packed_.stride};
  const bool lie_side_by_side = packing_ == RowPacking::side_by_side;
  const Sym row_stride = lie_side_by_side ? 1 : packed_.stride;
  const Sym depth_stride = lie_side_by_side ? packed_.stride : 1;
  return {{packed_.buffer, (row - first_row) * row_stride + (k - first_k) * depth_stride, row_stride}, depth_stride};
}

void RowOperand::pack_by_rows(const Range& rows, const Range& depth) {
  const int per_step = tiling_.largest.cell > 0 ? 1 : tiling_.largest.depth_per_step();
  const std::optional<Sym> run =
      depth.size() == depth.extent ? run_without_padding(slab_, out_.target.lanes()) : std::nullopt;
  out_.loop(rows, [&](const Sym& row) {
    const Sym start = (row - rows.begin) * packed_.stride;
    // The tiles read whole steps.
    if (!proves_multiple(depth.end, per_step))
      store(out_.address(packed_.buffer, start - depth.begin + depth.end / per_step * per_step),
            splat(cast(out_.number(0, DType::f32), packed_.buffer.dtype), per_step));
    const auto copy = [&] { copy_row(out_, slab_, row, depth, packed_.buffer, start); };
    if (!run) return copy();
    // If two opposite corners of a window lie in the image, so does all of it.
    Value is_inside = out_.integer(1, DType::boolean);
    for (const Sym& k : {Sym(0), depth.extent - 1})
      for (const Bound& bound : locate_in_padding(slab_.node, slab_.index(row, k)).bounds)
        is_inside = is_inside & (k == 0 ? out_.is_less(-1, bound.position) : out_.is_less(bound.position, bound.size));
    out_.branch(is_inside, [&] { copy_inner_window(row, run->constant(), start); }, copy);
  });
}

/// A run's last vector overlaps the one before it, which is quicker than a mask.
void RowOperand::copy_inner_window(const Sym& row, int64_t run, const Sym& start) {
  const int lanes = out_.target.lanes();
  out_.loop(whole(slab_.columns() / run), [&](const Sym& number) {
    const Location first = locate_in_padding(slab_.node, slab_.index(row, number * run)).location;
    const Buffer& image = out_.buffer_of(first.base);
    const Buffer from{out_.address(image, first.offset), image.dtype};
    const Buffer to{out_.address(packed_.buffer, start + number * run), packed_.buffer.dtype};
    const auto copy = [&](const Sym& k) {
      store(out_.address(to, k), cast(load(out_.address(from, k), {from.dtype, lanes}), to.dtype));
    };
    const int64_t unrolled = std::min<int64_t>(run / lanes, most_vectors_at_once);
    out_.loop(whole(run / lanes / unrolled), [&](const Sym& step) {
      for (int64_t vector = 0; vector < unrolled; ++vector) copy((step * unrolled + vector) * lanes);
    });
    for (int64_t k = run / lanes / unrolled * unrolled * lanes; k < run; k += lanes) copy(std::min(k, run - lanes));
  });
}

void RowOperand::pack_side_by_side(const Range& rows, const Range& depth) {
  const int lanes = out_.target.lanes(packed_.buffer.dtype);
  out_.loop(depth, [&](const Sym& k) {
    // The block need not begin at a whole vector, so the loop counts from there.
    const Matrix source = in_memory(out_, slab_, rows.begin, k)->matrix;
    out_.vector_loop({0, rows.size(), rows.extent + lanes}, lanes, [&](const Sym& row) {
      out_.write_padded(packed_.buffer, (k - depth.begin) * packed_.stride + row,
                        cast(out_.read(source.buffer, source.offset + row), packed_.buffer.dtype));
    });
  });
}

/// After an odd depth, the last pair has a zero.
void RowOperand::pack_pairs_side_by_side(const Range& rows, const Range& depth) {
  const int lanes = out_.target.lanes();
  out_.loop({0, ceil_div(depth.size(), 2), ceil_div(depth.extent, 2)}, [&](const Sym& pair) {
    const Sym k = depth.begin + 2 * pair;
    const Matrix even = in_memory(out_, slab_, rows.begin, k)->matrix;
    const Matrix odd =
        in_memory(out_, slab_, rows.begin, out_.bind(out_.value_of(min(k + 1, depth.end - 1)), depth.extent))->matrix;
    const Value odd_bits =
        select(out_.is_less(k + 1, depth.end), out_.integer(-1, DType::i32), out_.integer(0, DType::i32));
    out_.vector_loop({0, rows.size(), rows.extent + lanes}, lanes, [&](const Sym& row) {
      const auto bits = [&](const Matrix& source) {
        return cast(bitcast(cast(out_.read(source.buffer, source.offset + row), DType::bf16), DType::u16), DType::i32);
      };
      out_.write_padded(packed_.buffer, pair * packed_.stride + row, bits(even) | ((bits(odd) << 16) & odd_bits));
    });
  });
}

/// The rows that only fill up the last tile repeat the last one, since stale bytes might be slow to multiply.
void RowOperand::pack_interleaved(const Range& rows, const Range& depth) {
  const Microkernel& tile = tiling_.largest;
  const Sym before = (rows.size() - 1) / tile.interleaved_rows * tile.interleaved_rows;
  const Variable count(out_.integer(0));
  with_height(out_, tiling_, rows.size() - before, [&](int height) { count.set(out_.value_of(before + height)); });
  const Sym extent = round_up(rows.extent, tile.interleaved_rows);
  out_.loop({0, out_.bind(count.get(), extent + 1), extent}, [&](const Sym& number) {
    const Sym row = out_.bind(out_.value_of(min(rows.begin + number, rows.end - 1)), rows.extent);
    const Sym within = number % tile.interleaved_rows;
    const Sym first = depth.begin / group;
    out_.loop({first, ceil_div(depth.end, group), ceil_div(depth.extent, group)}, [&](const Sym& part) {
      const Value place = out_.address(packed_.buffer, (number - within) * packed_.stride +
                                                           ((part - first) * tile.interleaved_rows + within) * group);
      out_.one_vector(part, depth, group, [&](const Sym& k) {
        const Value x = out_.evaluate(slab_.node, slab_.index(row, k));
        store(place, cast(splat(out_.if_active(x, x.like(0)), group), tile.row_dtype));
      });
    });
  });
}

}  // namespace fusee::kernel
