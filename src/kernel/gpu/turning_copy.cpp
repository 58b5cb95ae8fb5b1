#include "kernel/gpu/turning_copy.h"

#include <algorithm>
#include <bit>

#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"

namespace fusee::kernel::simt {
namespace {

constexpr int64_t elements_per_thread = 16;
constexpr int64_t usual_side = 64;
/// Less than this stays in the level 1 cache, and is not worth a barrier.
constexpr int64_t fewest_elements = 4096;

struct Tile {
  int64_t read = 0;
  int64_t written = 0;
};

/// A short loop, such as a convolution's taps or an image's colours, lies in the tile whole. Its lines then follow each
/// other in memory, and vectors run on from one to the next.
Tile tile_for(const Sym& read, const Sym& written, int64_t area) {
  const auto side = [](const Sym& extent, int64_t most) {
    const auto power = static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(most, 1)));
    return extent.is_constant() ? std::min(extent.constant(), power) : power;
  };
  const int64_t along_reads = side(read, std::min(usual_side, area));
  const int64_t along_writes = side(written, area / along_reads);
  return {std::max(along_reads, side(read, area / along_writes)), along_writes};
}

}  // namespace

bool emit_turning_copy(Block& out, const Nest& nest) {
  const Node& root = out.group.root();
  const std::optional<size_t> level =
      proves_at_most(product(nest.extents), fewest_elements - 1) ? std::nullopt : loop_to_turn(out, nest, 2);
  if (!level) return false;
  const Sym& read = nest.extents[*level];
  const Sym& written = nest.extents.back();
  // Most of the block would be idle.
  if (proves_at_most(read * written, out.threads - 1)) return false;

  const DType dtype = root.type.dtype;
  const int64_t size = byte_size(dtype);
  const Tile tile = tile_for(read, written, out.threads * elements_per_thread / (size == 8 ? 2 : 1));
  int lanes = std::min(out.target.lanes(dtype), 8);
  while (tile.read * tile.written % lanes != 0) lanes /= 2;
  const int64_t vectors = tile.read * tile.written / lanes;
  // A line of an odd number of words spreads a column over the banks.
  const int64_t pitch = tile.read % 8 == 0 ? tile.read + std::max<int64_t>(4 / size, 1) : tile.read;
  const Buffer memory = out.shared(dtype, pitch * tile.written);

  Shape grid = nest.extents;
  grid[*level] = ceil_div(read, tile.read);
  grid.back() = ceil_div(written, tile.written);
  const Index block = out.block_in(grid);
  const Sym thread = out.thread_in({out.threads})[0];

  // Gives `body` the index and the offset in the tile of a vector, with the lanes past the edges inactive.
  const auto at_vector = [&](const Sym& number, bool reads, FunctionRef<void(const Index&, const Sym&)> body) {
    out.one_vector(number, whole(vectors * lanes), lanes, [&](const Sym& position) {
      const Sym column = reads ? position % tile.read : position / tile.written;
      const Sym line = reads ? position / tile.read : position % tile.written;
      Index counters = block;
      counters[*level] = block[*level] * tile.read + column;
      counters.back() = block.back() * tile.written + line;
      Index index(root.rank());
      nest.place(counters, root.sizes(), index);
      Mask inside;
      for (const auto& [loop, side] : {std::pair(*level, tile.read), std::pair(grid.size() - 1, tile.written)}) {
        if (nest.extents[loop] % side == 0) continue;
        const Value fits = out.is_less(counters[loop], nest.extents[loop]);
        inside = inside ? *inside & fits : fits;
      }
      const auto visit = [&] { body(index, line * pitch + column); };
      inside ? out.with_lanes(*inside, visit) : visit();
    });
  };

  std::vector<Value> values;
  for (int64_t first = 0; first < vectors; first += out.threads)
    at_vector(out.clamped(first + thread, vectors), true,
              [&](const Index& index, const Sym&) { values.push_back(out.evaluate(root.operands[0], index)); });
  for (int64_t first = 0; first < vectors; first += out.threads)
    out.within(first + thread, vectors, [&](const Sym& number) {
      at_vector(number, true, [&](const Index&, const Sym& at) { out.write(memory, at, values[first / out.threads]); });
    });
  out.barrier();
  if (out.is_settled(root.operands[0])) out.await_predecessor();
  for (int64_t first = 0; first < vectors; first += out.threads)
    out.within(first + thread, vectors, [&](const Sym& number) {
      at_vector(number, false, [&](const Index& index, const Sym& at) {
        out.write(out.buffer_of(&root), offset_of(index, strides_of(root)), out.read(memory, at));
      });
    });
  return true;
}

}  // namespace fusee::kernel::simt
