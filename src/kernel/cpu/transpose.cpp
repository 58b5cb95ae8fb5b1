#include "kernel/cpu/transpose.h"

#include <fmt/core.h>

namespace fusee::kernel {
namespace {

void emit_transposer(Builder& out, ValueType vector, DType stored) {
  const Value from = out.parameter(pointer_type);
  const Value from_stride = out.parameter();
  const Value to = out.parameter(pointer_type);
  const Value to_stride = out.parameter();
  const Value rows = out.parameter();
  const Value columns = out.parameter();
  const Value size = out.integer(byte_size(vector.dtype));
  const auto for_blocks = [&](Value extent, FunctionRef<void(Value)> body) {
    out.repeat(out.integer(0), quotient(extent + (vector.lanes - 1), out.integer(vector.lanes)),
               [&](Value block) { body(block * vector.lanes); });
  };
  for_blocks(rows, [&](Value row) {
    for_blocks(columns, [&](Value column) {
      const Value mask = out.lane_numbers(vector.lanes, DType::i32) <
                         cast(smaller(columns - column, out.integer(vector.lanes)), DType::i32);
      const auto turn = [&](const Mask& active) {
        const Value first = advance(from, column * out.integer(byte_size(stored)));
        std::vector<Value> block;
        for (int i = 0; i < vector.lanes; ++i)
          block.push_back(
              cast(load(advance(first, smaller(row + i, rows + -1) * from_stride), {stored, vector.lanes}, active),
                   vector.dtype));
        transpose_registers(block);
        Value place = advance(to, column * to_stride + row * size);
        for (Value line : block) store(std::exchange(place, advance(place, to_stride)), line);
      };
      // Without AVX-512, a masked load of narrow elements is one load for each.
      if (stored == vector.dtype || vector.lanes == 16) return turn(mask);
      out.branch(columns - column < out.integer(vector.lanes), [&] { turn(mask); }, [&] { turn({}); });
    });
  });
}

}  // namespace

void transpose_registers(std::vector<Value>& rows) {
  const int lanes = rows[0].lanes();
  for (int half = static_cast<int>(rows.size()) / 2; half > 0; half /= 2) {
    std::vector<int> lower;
    std::vector<int> upper;
    for (int lane = 0; lane < lanes; ++lane) {
      lower.push_back((lane & half) == 0 ? lane : lanes + lane - half);
      upper.push_back(lower.back() + half);
    }
    for (size_t row = 0; row < rows.size(); ++row)
      if ((row & half) == 0)
        std::tie(rows[row], rows[row + half]) =
            std::pair(shuffle(rows[row], rows[row + half], lower), shuffle(rows[row], rows[row + half], upper));
  }
}

Value combine_lanes(std::vector<Value> vectors, FunctionRef<Value(Value, Value)> combine) {
  const int lanes = vectors[0].lanes();
  for (int half = lanes / 2; half > 0; half /= 2) {
    std::vector<int> lower;
    std::vector<int> upper;
    for (int lane = 0; lane < lanes; ++lane) {
      lower.push_back((lane & half) == 0 ? lane : lanes + lane - half);
      upper.push_back(lower.back() + half);
    }
    for (int i = 0; i < half; ++i)
      vectors[i] =
          combine(shuffle(vectors[i], vectors[i + half], lower), shuffle(vectors[i], vectors[i + half], upper));
  }
  return vectors[0];
}

void transpose(Emitter& out, const Matrix& from, const Matrix& to, const Sym& rows, const Sym& columns) {
  const ValueType vector{to.buffer.dtype, out.target.lanes(to.buffer.dtype)};
  const DType stored = vector.dtype == DType::f32 ? from.buffer.dtype : vector.dtype;
  out.call_subroutine(fmt::format("fusee_transpose_{}", name_of(stored)),
                      [&](Builder& own) { emit_transposer(own, vector, stored); },
                      {out.address(from.buffer, from.offset), out.value_of(from.stride * byte_size(from.buffer.dtype)),
                       out.address(to.buffer, to.offset), out.value_of(to.stride * byte_size(vector.dtype)),
                       out.value_of(rows), out.value_of(columns)});
}

}  // namespace fusee::kernel
