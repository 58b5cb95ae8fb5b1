#include "warp.h"

#include "core/error.h"
#include "graph/target.h"

namespace fusee::simulator {
namespace {

using kernel::Intrinsic;

/// Thread 8 m + r names row r of matrix m. Thread t gets elements 2 (t % 4) and the next of each matrix's row t / 4, or
/// of that column.
void load_matrices(bool is_turned, int first, const Word* rows, const Lanes& results, Memory& memory) {
  require(results.size() == 4, "ldmatrix.x4 gives 4 registers");
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t elements[8][8];
    for (int row = 0; row < 8; ++row) {
      const int thread = first + 8 * matrix + row;
      require(Memory::is_shared(rows[thread]), "ldmatrix reads only shared memory");
      memory.read(thread, rows[thread], elements[row], sizeof elements[row]);
    }
    for (int t = 0; t < warp_size; ++t) {
      const auto element = [&](int along) -> Word {
        return is_turned ? elements[along][t / 4] : elements[t / 4][along];
      };
      results[matrix][first + t] = word_of_bits(DType::i32, element(t % 4 * 2) | element(t % 4 * 2 + 1) << 16);
    }
  }
}

void multiply(DType dtype, int first, const Lanes& operands, const Lanes& results) {
  require(operands.size() == 10 && results.size() == 4, "mma.m16n8k16 takes 4 + 2 + 4 registers, and gives 4");
  double a[16][16];
  double b[16][8];
  for (int t = 0; t < warp_size; ++t) {
    const auto element = [&](int i) { return real_of(dtype, operands[i / 2][first + t] >> (i % 2 * 16) & 0xffff); };
    for (int i = 0; i < 8; ++i) a[t / 4 + i / 2 % 2 * 8][t % 4 * 2 + i % 2 + i / 4 * 8] = element(i);
    for (int i = 0; i < 4; ++i) b[t % 4 * 2 + i % 2 + i / 2 * 8][t / 4] = element(8 + i);
  }
  for (int t = 0; t < warp_size; ++t) {
    for (int i = 0; i < 4; ++i) {
      double sum = real_of(DType::f32, operands[6 + i][first + t]);
      for (int k = 0; k < 16; ++k) sum += a[t / 4 + i / 2 * 8][k] * b[k][t % 4 * 2 + i % 2];
      results[i][first + t] = word_of_real(DType::f32, sum);
    }
  }
}

}  // namespace

void run_on_warp(Intrinsic which, int first, const Lanes& operands, const Lanes& results, Memory& memory) {
  if (which == Intrinsic::exchange) {
    require(operands.size() == 2, "only scalars can be exchanged");
    for (int thread = first; thread < first + warp_size; ++thread)
      results[0][thread] = operands[0][first + operands[1][thread] % warp_size];
  } else if (which == Intrinsic::multiply_f16 || which == Intrinsic::multiply_bf16) {
    multiply(which == Intrinsic::multiply_f16 ? DType::f16 : DType::bf16, first, operands, results);
  } else {
    load_matrices(which == Intrinsic::load_turned_fragments, first, operands[0], results, memory);
  }
}

}  // namespace fusee::simulator
