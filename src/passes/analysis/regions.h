#pragma once

#include "graph/graph.h"

namespace fusee {

/// The positions that a `slice` reads or a `slice_scatter` writes.
struct Region {
  int dim = 0;
  Sym start;
  Sym size;
  Sym step;

  bool covers(const Shape& sizes) const { return start == 0 && step == 1 && size == sizes[dim]; }
  bool operator==(const Region&) const = default;
};

inline Region region_of(const Node& node) {
  const int dim = node.dim();
  const bool reads = node.op == Prim::slice;
  const Sym& size = reads ? node.size() : node.operands[1]->sizes()[dim];
  // A single position has no step, and 1 makes equal regions compare equal.
  return {dim, node.start(), size, size == 1 ? Sym(1) : node.step()};
}

}  // namespace fusee
