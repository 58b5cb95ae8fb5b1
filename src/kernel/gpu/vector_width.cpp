#include "kernel/gpu/vector_width.h"

#include <algorithm>

#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

int widest_lanes(const Group& group, const Target& target) {
  const Node& root = group.root();
  const int64_t stored = product(root.operands.back()->sizes()).hint();
  const int64_t visited = group.anchor ? std::max(product(group.anchor->operands[0]->sizes()).hint(), stored) : stored;
  // Each lane takes a register, so bytes come no more at a time than halves.
  int64_t widest = 2;
  int64_t largest = stored;
  for (const Node* input : group.graph.inputs())
    largest = std::max(largest, std::min(product(input->sizes()).hint(), visited));
  if (4 * stored > largest) widest = std::max(widest, byte_size(root.type.dtype));
  for (const Node* input : group.graph.inputs())
    if (4 * product(input->sizes()).hint() > largest) widest = std::max(widest, byte_size(input->type.dtype));
  return static_cast<int>(target.vector_bytes / widest);
}

int lanes_dividing(const Sym& extent, int lanes) {
  while (!proves_multiple(extent, lanes)) lanes /= 2;
  return lanes;
}

int lanes_to_spread(const Sym& elements, int lanes, const Target& target) {
  const int64_t threads = int64_t{target.gpu->processors} * usual_threads(target);
  while (lanes > 1 && proves_at_most(elements, threads * lanes / 2)) lanes /= 2;
  return lanes;
}

}  // namespace fusee::kernel::simt
