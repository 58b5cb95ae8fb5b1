// The register tiles for packed weights. Their lanes run along the weights' columns, and the activations are broadcast.
#pragma once

#include "graph/weight_format.h"
#include "kernel/emitter.h"

namespace fusee::kernel {

/// How a thread lays out the activations: for each tile of rows, for each group along the depth, a cell for each row.
struct PackedTiles {
  PackedTiles(const WeightFormat& format, const Target& target, const Sym& rows, const Knobs& knobs);

  /// Fills a cell from a vector of a group's activations in f32.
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
};

/// One panel of weights times one tile of activations. Every member but `groups` and `pace` is a pointer or in bytes.
struct PackedProduct {
  Value cells;
  Value words;
  Value scales;
  Value groups;
  Value result;
  Value result_stride;
  /// How far beyond `words` the weights to fetch begin, and by how many bytes that place moves for each 64 bytes used.
  Value fetch_distance;
  Value pace;
};

void multiply_packed(Emitter& out, const PackedTiles& tiles, int height, const PackedProduct& product);

}  // namespace fusee::kernel
