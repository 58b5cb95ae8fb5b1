#include "kernel/cpu/gemm/panel_operand.h"

#include "core/error.h"
#include "graph/groups.h"
#include "graph/windows.h"
#include "kernel/cpu/gemm/integer_tiles.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

constexpr int64_t word_bytes = 4;

Value packed_element(Emitter& out, const Slab& slab, DType packed_as, const Sym& row, const Sym& column) {
  const auto element = [&](const Sym& k) { return out.evaluate(slab.node, slab.index(k, column)); };
  if (packed_as != DType::i32) return cast(element(row), packed_as);
  const auto bits = [&](const Sym& k) { return cast(bitcast(element(k), DType::u16), DType::i32); };
  return bits(row * 2) | (bits(row * 2 + 1) << 16);
}

/// The depth of windows with their pixels along the lanes is channels times taps. Whether a tap falls on padding is the
/// same for all channels.
Sym taps_per_channel(const Slab& slab) {
  if (slab.transposed || !has_windows(slab.node)) return 1;
  const Shape parts = parts_of_dim(*slab.node, slab.node->rank() - 2);
  return product(std::span(parts).subspan(1));
}

/// A slab's columns, each in one piece of memory. With several `taps`, that piece has the order of a convolution's
/// weights, [channels, taps], while the depth runs over [taps, channels].
struct ContiguousColumns {
  /// It has a row for each column.
  Matrix matrix;
  Sym taps;
};

std::optional<ContiguousColumns> contiguous_columns(Emitter& out, const Slab& slab) {
  if (const auto source = in_memory(out, slab)) {
    if (source->matrix.stride != 1 || source->column_stride == 1) return std::nullopt;
    return ContiguousColumns{{source->matrix.buffer, source->matrix.offset, source->column_stride}, 1};
  }
  if (slab.transposed || viewed(slab.node)->op != Prim::input) return std::nullopt;
  const Sym channels = parts_of_dim(*slab.node, slab.node->rank() - 2).back();
  const Sym taps = slab.rows() / channels;
  const Index index = any_index({taps, channels, slab.columns()});
  const Sym offset = recombine(locate(slab.node, slab.index(index[0] * channels + index[1], index[2])).offset);
  const std::optional<Sym> stride = slope(offset, index[2]);
  if (slope(offset, index[0]) != Sym(1) || slope(offset, index[1]) != taps || !stride) return std::nullopt;
  const Location first = locate(slab.node, slab.index(0, 0));
  return ContiguousColumns{{out.buffer_of(first.base), first.offset, *stride}, taps};
}

}  // namespace

void prefetch_columns(Emitter& out, Prefetcher& prefetcher, const Slab& slab, const Range& columns, const Sym& share,
                      const Sym& shares) {
  const auto part = [&](const Range& all) {
    const Sym size = ceil_div(all.size(), shares);
    return Range{all.begin + share * size, min(all.begin + (share + 1) * size, all.end), all.extent};
  };
  if (const std::optional<ContiguousColumns> source = contiguous_columns(out, slab)) {
    const Matrix& from = source->matrix;
    return prefetcher.queue(part(columns), whole(slab.rows()), slab.dtype(), [&](const Sym& column, const Sym& k) {
      out.read(from.buffer, from.offset + column * from.stride + k);
    });
  }
  // The other taps of a channel read much the same lines as the middle one.
  const Sym taps = taps_per_channel(slab);
  prefetcher.queue(part(whole(slab.rows() / taps)), columns, slab.dtype(), [&](const Sym& channel, const Sym& column) {
    out.evaluate(slab.node, slab.index(channel * taps + taps / 2, column));
  });
}

PackedPanels::PackedPanels(Emitter& out, const Tiling& tiling, const Sym& most_columns, const Sym& depth)
    : out_(out),
      tiling_(tiling),
      lanes_(out.target.lanes(tiling.largest.sums)),
      depth_per_row_(tiling.largest.format != nullptr ? 2 : 1),
      rows_(depth / depth_per_row_),
      size_(round_up(rows_, lanes_) * tiling.width),
      buffer_(out.scratch(tiling.largest.format != nullptr ? DType::i32 : tiling.largest.sums,
                          ceil_div(most_columns, tiling.width) * size_)) {}

void PackedPanels::pack(const Slab& slab, const Range& columns) {
  const int width = tiling_.width;
  // A lone panel that will be folded is packed without gaps, so that folding touches no other lines.
  const Sym vectors = ceil_div(columns.size(), lanes_);
  const Sym stride =
      tiling_.folds ? min(vectors * lanes_ + max(vectors - most_folded_vectors, 0) * width, width) : width;
  if (const std::optional<ContiguousColumns> source = contiguous_columns(out_, slab)) {
    out_.loop(whole(ceil_div(columns.size(), width)), [&](const Sym& panel) {
      ContiguousColumns own = *source;
      own.matrix.offset = own.matrix.offset + (columns.begin + panel * width) * own.matrix.stride;
      const Sym count = min(columns.size() - panel * width, width);
      const Matrix to{buffer_, panel * size_, stride};
      own.taps == 1 ? transpose(out_, own.matrix, to, count, rows_) : transpose_taps(own.matrix, own.taps, count, to);
    });
  } else {
    copy(slab, columns, stride);
  }
  if (tiling_.folds) fold_last(columns.size(), stride);
}

Panel PackedPanels::from(const Sym& k, const Sym& column, const Sym& count) const {
  const Sym start = column / tiling_.width * size_;
  return {{buffer_, start + k / depth_per_row_ * tiling_.width, tiling_.width},
          std::nullopt,
          start + k / fold * last_vectors(count) * tiling_.width};
}

void PackedPanels::copy(const Slab& slab, const Range& columns, const Sym& stride) {
  const int width = tiling_.width;
  const Sym taps = taps_per_channel(slab);
  const auto copy_vector = [&](const Sym& row, const Sym& column) {
    const Sym offset = (column / width - columns.begin / width) * size_ + row * stride + column % width;
    // Stores that miss level 1 complete one at a time, and those of windows are too far apart to be foreseen.
    constexpr int channels_ahead = 8;
    if (taps != 1) out_.fetch(buffer_, offset + channels_ahead * taps * stride);
    out_.write_padded(buffer_, offset, packed_element(out_, slab, buffer_.dtype, row, column));
  };
  if (in_memory(out_, slab))
    return out_.loop(whole(rows_), [&](const Sym& row) {
      out_.vector_loop(columns, lanes_, [&](const Sym& column) { copy_vector(row, column); });
    });
  // With the channels innermost, a vector's offsets and its mask are worked out once for all of them.
  out_.vector_loop(columns, lanes_, [&](const Sym& column) {
    out_.loop(whole(taps), [&](const Sym& tap) {
      out_.loop(whole(rows_ / taps), [&](const Sym& channel) { copy_vector(channel * taps + tap, column); });
    });
  });
}

/// Transposes a few channels with all their taps, and then sorts those rows by tap.
void PackedPanels::transpose_taps(const Matrix& from, const Sym& taps, const Sym& columns, const Matrix& panel) {
  const int width = tiling_.width;
  const Sym channels = rows_ / taps;
  const Buffer turned = out_.scratch(buffer_.dtype, taps * lanes_ * width);
  out_.loop(whole(ceil_div(channels, lanes_)), [&](const Sym& number) {
    const Range some = piece(number, lanes_, channels);
    transpose(out_, {from.buffer, from.offset + some.begin * taps, from.stride}, {turned, 0, width}, columns,
              some.size() * taps);
    out_.loop(whole(taps), [&](const Sym& tap) {
      out_.loop(some, [&](const Sym& channel) {
        const Buffer to{out_.address(panel.buffer, panel.offset + (tap * channels + channel) * panel.stride),
                        buffer_.dtype};
        out_.vector_loop({0, round_up(columns, lanes_), width}, lanes_, [&](const Sym& column) {
          out_.write(to, column, out_.read(turned, ((channel - some.begin) * taps + tap) * width + column));
        });
      });
    });
  });
}

/// Row r * vectors + v of the last panel then holds vector v of its rows 4r to 4r + 3.
void PackedPanels::fold_last(const Sym& columns, const Sym& stride) {
  const Sym vectors = last_vectors(columns);
  const auto place = [&](const Sym& offset) { return out_.address(buffer_, columns / tiling_.width * size_ + offset); };
  out_.branch(out_.is_less(0, vectors) & out_.is_less(vectors, most_folded_vectors + 1), [&] {
    out_.loop(whole(rows_ / fold), [&](const Sym& step) {
      // All vectors are read first, since they may be written over.
      std::vector<Value> blocks[most_folded_vectors];
      for (int column = 0; column < most_folded_vectors; ++column)
        for (int k = 0; k < fold; ++k)
          blocks[column].push_back(
              load(place((step * fold + k) * stride + min(column, vectors - 1) * lanes_), {buffer_.dtype, lanes_}));
      for (int column = 0; column < most_folded_vectors; ++column)
        out_.branch(out_.is_less(column, vectors), [&] {
          transpose_registers(blocks[column]);
          for (int part = 0; part < fold; ++part)
            store(place(((step * vectors + column) * fold + part) * lanes_), blocks[column][part]);
        });
    });
  });
}

StoredPanels::StoredPanels(Emitter& out, const Node& words, const Node* scales, const WeightFormat& format)
    : out_(out), format_(format), words_(out.buffer_of(&words)), scales_(scales), sizes_(words.sizes()) {
  require(sizes_[2] == WeightFormat::panel_width, "the weights were packed for a GPU");
}

StoredPanels::StoredPanels(Emitter& out, const Node& packed_matmul)
    : StoredPanels(out, *packed_matmul.operands[1], scales_of(packed_matmul), weight_format(packed_matmul.format())) {}

Sym StoredPanels::byte_offset(const Sym& k, const Sym& column) const {
  return (column / sizes_[2] * sizes_[1] + k * format_.bits / WeightFormat::group) * sizes_[2] * word_bytes;
}

Sym StoredPanels::bytes(const Sym& depth, const Sym& columns) const {
  return ceil_div(depth, WeightFormat::group) * format_.bits * columns * word_bytes;
}

void StoredPanels::fetch_first_scales(const Sym& column) const {
  if (!format_.has_cell_scales()) return;
  // Each cell has a line of them.
  const Sym cells = scales_->sizes()[1];
  out_.loop(whole(cells + scale_lines_ahead), [&](const Sym& line) {
    prefetch(out_.address(out_.buffer_of(scales_), (column / sizes_[2] * cells + line) * sizes_[2]), 2);
  });
}

Panel StoredPanels::from(const Tiling& tiling, const Sym& k, const Sym& column) const {
  const Sym& width = sizes_[2];
  const Sym within = tiling.width < WeightFormat::panel_width ? column % width : 0;
  Panel panel{{words_, byte_offset(k, column) / word_bytes + within, width}};
  if (scales_ != nullptr)
    panel.scales = out_.address(out_.buffer_of(scales_), column / width * scales_->sizes()[1] * width);
  if (!tiling.largest.is_widened) return panel;
  const int64_t groups = sizes_[1].constant() / format_.bits;
  const Buffer bytes = out_.scratch(DType::i32, groups * WeightFormat::group / word_bytes * width);
  widen_panel(out_, format_, out_.address(words_, panel.matrix.offset), groups, bytes.base);
  return {{bytes, 0, width}, panel.scales};
}

}  // namespace fusee::kernel
