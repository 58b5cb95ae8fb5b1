#include "library_matmul.h"

#include <cmath>
#include <numbers>

#include "arithmetic.h"
#include "core/error.h"

namespace fusee::simulator {
namespace {

struct Placed {
  Placed(const MatmulStep::Matrices& matrices, Pointer buffer, std::span<const int64_t> sizes)
      : dtype(matrices.dtype),
        first(buffer + matrices.offset.evaluate(sizes) * byte_size(dtype)),
        is_column_major(matrices.is_column_major),
        leading(matrices.leading.evaluate(sizes)),
        batch_stride(matrices.batch_stride.evaluate(sizes)) {}

  Pointer at(int64_t batch, int64_t row, int64_t column) const {
    const int64_t within = is_column_major ? column * leading + row : row * leading + column;
    return first + (batch * batch_stride + within) * byte_size(dtype);
  }

  bool holds(int64_t rows, int64_t columns) const { return leading >= (is_column_major ? rows : columns); }

  DType dtype;
  Pointer first;
  bool is_column_major;
  int64_t leading, batch_stride;
};

double activated(double x, MatmulStep::Activation activation) {
  if (activation == MatmulStep::Activation::tanh_gelu)
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  return activation == MatmulStep::Activation::relu && x < 0 ? 0 : x;
}

}  // namespace

void run_library_matmul(const MatmulStep& step, std::span<const int64_t> sizes, std::span<const Pointer> buffers,
                        Memory& memory) {
  const Placed left(step.left, buffers[MatmulStep::left_buffer], sizes);
  const Placed right(step.right, buffers[MatmulStep::right_buffer], sizes);
  const Placed result(step.result, buffers[MatmulStep::result_buffer], sizes);
  const Placed bias({.dtype = result.dtype, .offset = step.bias_offset}, buffers[step.first_scale() - 1], sizes);
  const int64_t rows = step.rows.evaluate(sizes), columns = step.columns.evaluate(sizes);
  const int64_t depth = step.depth.evaluate(sizes);
  require(left.holds(rows, depth) && right.holds(depth, columns) && result.holds(rows, columns) &&
              !result.is_column_major &&
              (!step.has_bias() || step.bias_offset.evaluate(sizes) * byte_size(bias.dtype) % 16 == 0),
          "a library would refuse these matrices");

  memory.begin_launch(1, 1, 0, false);
  memory.begin_cluster();
  const auto read = [&](const Placed& matrices, int64_t batch, int64_t row, int64_t column) {
    uint64_t bits = 0;
    memory.read(0, matrices.at(batch, row, column), &bits, static_cast<int>(byte_size(matrices.dtype)));
    return real_of(matrices.dtype, word_of_bits(matrices.dtype, bits));
  };
  double scale = 1;
  for (const Pointer& each : buffers.subspan(step.first_scale())) scale *= read({{}, each, sizes}, 0, 0, 0);
  for (int64_t batch = 0; batch < step.batches.evaluate(sizes); ++batch) {
    for (int64_t element = 0; element < rows * columns; ++element) {
      const int64_t row = element / columns, column = element % columns;
      double sum = step.has_bias() ? read(bias, 0, 0, column) : 0;
      for (int64_t k = 0; k < depth; ++k) sum += scale * read(left, batch, row, k) * read(right, batch, k, column);
      const Word word = word_of_real(result.dtype, activated(sum, step.activation));
      memory.write(0, result.at(batch, row, column), &word, static_cast<int>(byte_size(result.dtype)));
    }
  }
  memory.end_cluster();
}

}  // namespace fusee::simulator
