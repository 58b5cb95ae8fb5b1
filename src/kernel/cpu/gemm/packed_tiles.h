// The register tiles for packed weights. Their lanes run along the weights' columns, and the activations are broadcast.
#pragma once

#include "graph/weight_format.h"
#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

/// How a thread lays out the activations: for each tile of rows, for each group along the depth, a cell for each row.
struct PackedTiles {
  PackedTiles(const WeightFormat& format, const Target& target, const Sym& rows, const Knobs& knobs);
  static PackedTiles for_matrix_unit(const Target& target, const Sym& rows);

  /// Fills a cell from a vector of a group's activations.
  void write_cell(Value cell, Value activations) const;

  const WeightFormat& format;
  const Target& target;
  /// The columns of a panel.
  int width;
  /// What a cell holds: f32, bf16, or i8 and then two f32, which are their scale and what the weights' zero takes away.
  DType cell_dtype;
  int64_t cell_bytes;
  /// The numbers of rows that tiles are generated for, in ascending order.
  std::vector<int> heights;
  /// Whether a panel is sure to serve more than one, which then share its fetching.
  bool are_several = false;
  bool uses_matrix_unit = false;
};

/// Pointers. A format without scales leaves those unread.
struct PackedPanel {
  Value words;
  Value scales;
};

/// One panel of weights times one tile of activations. Every member but `groups` is a pointer or in bytes.
struct PackedProduct {
  Value cells;
  PackedPanel panel;
  Value groups;
  Value result;
  Value result_stride;
  /// All words, and the scales to fetch.
  PackedPanel ahead;
  /// Where in those words to begin fetching, and by how much that place moves for each 64 bytes used.
  Value cursor;
  Value pace;

  static PackedProduct parameters_of(Builder& out);
  std::vector<Value> arguments() const;
};

/// The `quad`-th four codes of the group at `words`, as the bytes of each lane.
Value load_codes(const WeightFormat& format, Value words, int lanes, int quad);

void multiply_packed(Emitter& out, const PackedTiles& tiles, int height, const PackedProduct& product);

}  // namespace fusee::kernel
