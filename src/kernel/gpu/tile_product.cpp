#include "kernel/gpu/tile_product.h"

namespace fusee::kernel::simt {

TileProduct::TileProduct(Block& out, const MatmulSchedule& schedule, DType dtype)
    : out_(out), schedule_(schedule), dtype_(dtype) {
  const bool by_warps = schedule.uses_tensor_cores;
  worker_ =
      out.thread_in({schedule.depth_workers, schedule.row_workers, schedule.column_workers, by_warps ? warp_size : 1});
  rows_ = schedule.rows / schedule.row_workers / (by_warps ? 16 : 1);
  columns_ = schedule.columns / schedule.column_workers / (by_warps ? 8 : 1);
  for (int i = 0; i < rows_ * columns_; ++i)
    sums_.emplace_back(splat(out.number(0, compute_type(dtype)), by_warps ? 4 : 1));
}

void TileProduct::add(const SharedTile& left, const SharedTile& right, Value stage) const {
  schedule_.uses_tensor_cores ? add_fragments(left, right, stage) : add_elements(left, right, stage);
}

void TileProduct::add_fragments(const SharedTile& left, const SharedTile& right, Value stage) const {
  std::vector<Value> sums;
  for (const Variable& sum : sums_) sums.push_back(sum.get());
  const Value first_row = as_i32(worker_[1] * rows_ * 16);
  const Value first_column = as_i32(worker_[2] * columns_ * 8);
  for (int slice = 0; slice < schedule_.depth / 16; slice += schedule_.depth_workers) {
    const Value k = as_i32((worker_[0] + slice) * 16);
    std::vector<Value> rights;
    for (int column = 0; column < columns_; column += 2)
      rights.push_back(right.right_fragments(stage, first_column + column * 8, k));
    for (int row = 0; row < rows_; ++row) {
      const Value fragment = left.left_fragment(stage, first_row + row * 16, k);
      for (int column = 0; column < columns_; ++column) {
        Value& sum = sums[row * columns_ + column];
        sum = multiply_fragments(dtype_, fragment, rights[column / 2], column % 2, sum);
      }
    }
  }
  for (size_t i = 0; i < sums.size(); ++i) sums_[i].set(sums[i]);
}

void TileProduct::add_elements(const SharedTile& left, const SharedTile& right, Value stage) const {
  const int count = out_.target.lanes(dtype_);
  out_.loop(whole(schedule_.depth / count / schedule_.depth_workers), [&](const Sym& slice) {
    const Value k = as_i32((slice * schedule_.depth_workers + worker_[0]) * count);
    const auto line_of = [&](const SharedTile& tile, const Sym& line) {
      return cast(tile.read(stage, as_i32(line), k, count), compute_type(dtype_));
    };
    std::vector<Value> rights;
    for (int column = 0; column < columns_; ++column)
      rights.push_back(line_of(right, worker_[2] + column * schedule_.column_workers));
    for (int row = 0; row < rows_; ++row) {
      const Value lefts = line_of(left, worker_[1] + row * schedule_.row_workers);
      for (int column = 0; column < columns_; ++column) {
        Value total = sum(row, column).get();
        for (int i = 0; i < count; ++i) total = fma(extract(lefts, i), extract(rights[column], i), total);
        sum(row, column).set(total);
      }
    }
  });
}

void TileProduct::write(const Buffer& sums) const {
  const auto put = [&](const Sym& row, const Sym& column, Value values) {
    store(out_.address(sums, (worker_[0] * schedule_.rows + row) * schedule_.sums_pitch() + column), values, {},
          values.lanes() * static_cast<int>(byte_size(sums.dtype)));
  };
  const Sym& lane = worker_[3];
  for (int row = 0; row < rows_; ++row)
    for (int column = 0; column < columns_; ++column) {
      const Value values = sum(row, column).get();
      if (!schedule_.uses_tensor_cores) {
        put(worker_[1] + row * schedule_.row_workers, worker_[2] + column * schedule_.column_workers, values);
        continue;
      }
      for (int half : {0, 1})
        put((worker_[1] * rows_ + row) * 16 + half * 8 + lane / 4, (worker_[2] * columns_ + column) * 8 + lane % 4 * 2,
            half_of(values, half));
    }
}

}  // namespace fusee::kernel::simt
