#include "backend/gpu/cutlass.h"

#include <fmt/core.h>

#include <algorithm>

namespace fusee::gpu {
namespace {

using Matrices = MatmulStep::Matrices;

// Four warps with 64 x 64 sums each. Three stages take 96 KiB, which every card since Ampere can give to a block.
constexpr int tile = 128;
constexpr int tile_depth = 64;
constexpr int stages = 3;
constexpr int threads = 128;
constexpr int64_t shared_bytes = int64_t{stages} * 2 * tile * tile_depth * 2;

constexpr std::string_view includes = R"(#include <cutlass/cutlass.h>
#include <cute/config.hpp>
// With this, CuTe would declare std::tuple_size in a way that clashes with recent versions of CCCL.
#undef CUTE_STL_NAMESPACE_IS_CUDA_STD
#include <cutlass/numeric_types.h>
#include <cutlass/gemm/threadblock/default_mma.h>
#include <cutlass/epilogue/threadblock/default_epilogue_tensor_op.h>

using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
)";

// CUTLASS's whole kernels want their parameters made by its host code, so this one is put together from its parts.
constexpr std::string_view kernel = R"(
using Tile = cutlass::gemm::GemmShape<tile, tile, tile_depth>;
using Product = cutlass::gemm::threadblock::DefaultMma<
    Operand, LeftLayout, 8, Operand, RightLayout, 8, float, RowMajor, cutlass::arch::OpClassTensorOp,
    cutlass::arch::Sm80, Tile, cutlass::gemm::GemmShape<tile / 2, tile / 2, tile_depth>,
    cutlass::gemm::GemmShape<16, 8, 16>, stages, cutlass::arch::OpMultiplyAdd>::ThreadblockMma;

// The bias comes in as the epilogue's source, with no distance between its rows.
struct Finish {
  static constexpr int kCount = 16 / sizeof(Result);
  using ElementOutput = Result;
  using ElementAccumulator = float;
  using FragmentOutput = cutlass::Array<Result, kCount>;
  using Sums = cutlass::Array<float, kCount>;

  __device__ bool is_source_needed() const { return has_bias; }
  __device__ FragmentOutput operator()(Sums sums) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = has_relu && sums[i] < 0 ? 0 : sums[i];
    return cutlass::NumericArrayConverter<Result, float, kCount>()(sums);
  }
  __device__ FragmentOutput operator()(const Sums& sums, const FragmentOutput& bias) const {
    return (*this)(cutlass::plus<Sums>()(sums, cutlass::NumericArrayConverter<float, Result, kCount>()(bias)));
  }
};
using Epilogue = cutlass::epilogue::threadblock::DefaultEpilogueTensorOp<Tile, Product::Operator, 1, Finish,
                                                                         Finish::kCount>::Epilogue;

union Shared {
  Product::SharedStorage product;
  Epilogue::SharedStorage epilogue;
};
static_assert(sizeof(Shared) <= shared_bytes && Product::WarpCount::kCount * 32 == threads);

using i64 = long long;
extern "C" __global__ void __launch_bounds__(threads) INSTANCE(
    Operand* left, Operand* right, Result* result, Result* bias, i64 rows, i64 columns, i64 depth, i64 bias_offset,
    i64 left_offset, i64 left_leading, i64 left_batch_stride, i64 right_offset, i64 right_leading,
    i64 right_batch_stride, i64 result_offset, i64 result_leading, i64 result_batch_stride) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int m = rows, n = columns, k = depth, thread = threadIdx.x;
  const int warp = __shfl_sync(~0u, thread / 32, 0), lane = thread % 32;
  // Blocks that run together go through a band of 8 rows of tiles, and so find each other's operands in the cache.
  const int down = (rows + tile - 1) / tile, across = (columns + tile - 1) / tile;
  const int batch = blockIdx.x / (down * across), number = blockIdx.x % (down * across);
  const int band = number / (8 * across) * 8, in_band = number % (8 * across), height = min(8, down - band);
  const int row = (band + in_band % height) * tile, column = in_band / height * tile;
  left += left_offset + batch * left_batch_stride;
  right += right_offset + batch * right_batch_stride;
  result += result_offset + batch * result_batch_stride;

  Product::IteratorA a(LeftLayout(left_leading), left, {m, k}, thread, {row, 0});
  Product::IteratorB b(RightLayout(right_leading), right, {k, n}, thread, {0, column});
  Product::FragmentC sums;
  sums.clear();
  Product(shared.product, thread, warp, lane)((depth + tile_depth - 1) / tile_depth, sums, a, b, sums);

  using Rows = Epilogue::OutputTileIterator;
  const Rows to(Rows::Params(RowMajor(result_leading)), result, {m, n}, thread, {row, column});
  const Rows biases(Rows::Params(RowMajor(0)), bias + bias_offset, {m, n}, thread, {row, column});
  Epilogue(shared.epilogue, thread, warp, lane)(Finish(), to, sums, biases);
}
)";

std::string_view type_name(DType dtype) {
  return dtype == DType::f16 ? "cutlass::half_t" : dtype == DType::bf16 ? "cutlass::bfloat16_t" : "float";
}

std::string_view layout_name(const Matrices& matrices) { return matrices.is_column_major ? "ColumnMajor" : "RowMajor"; }

/// It holds all that sets one instance apart from another.
std::string name_of_instance(const MatmulStep& step) {
  const auto letter = [](const Matrices& matrices) { return matrices.is_column_major ? 'c' : 'r'; };
  return fmt::format("fusee_cutlass_{}_{}{}_{}{}{}", name_of(step.left.dtype), letter(step.left), letter(step.right),
                     name_of(step.result.dtype), step.has_bias() ? "_bias" : "",
                     step.activation == MatmulStep::Activation::relu ? "_relu" : "");
}

std::string source_of_instance(const MatmulStep& step) {
  return fmt::format(
      "{}#define INSTANCE {}\n"
      "using Operand = {};\nusing Result = {};\nusing LeftLayout = {};\nusing RightLayout = {};\n"
      "constexpr bool has_bias = {}, has_relu = {};\n"
      "constexpr int tile = {}, tile_depth = {}, stages = {}, threads = {}, shared_bytes = {};\n{}",
      includes, name_of_instance(step), type_name(step.left.dtype), type_name(step.result.dtype),
      layout_name(step.left), layout_name(step.right), step.has_bias(), step.activation == MatmulStep::Activation::relu,
      tile, tile_depth, stages, threads, shared_bytes, kernel);
}

}  // namespace

std::vector<Guard> cutlass_guards(const MatmulStep& step) {
  std::vector<Guard> guards;
  const auto align = [&](const Matrices& matrices, const Sym& rows, const Sym& columns) {
    const int64_t width = 16 / byte_size(matrices.dtype);
    for (const Sym& distance :
         {matrices.offset, matrices.leading, matrices.batch_stride, matrices.is_column_major ? rows : columns})
      if (!proves_multiple(distance, width)) guards.push_back({distance % width, true});
  };
  align(step.left, step.rows, step.depth);
  align(step.right, step.depth, step.columns);
  align(step.result, step.rows, step.columns);
  return guards;
}

bool cutlass_serves(const MatmulStep& step) {
  return is_half(step.left.dtype) && step.activation != MatmulStep::Activation::tanh_gelu &&
         std::ranges::all_of(cutlass_guards(step), [](const Guard& guard) { return guard.value.hint() == 0; });
}

LaunchStep cutlass_launch(const MatmulStep& step, std::vector<DeviceFunction>& functions) {
  const std::string name = name_of_instance(step);
  const auto function = static_cast<int>(std::ranges::find(functions, name, &DeviceFunction::name) - functions.begin());
  if (function == std::ssize(functions))
    functions.push_back(
        {.name = name, .source = source_of_instance(step), .threads = threads, .shared_bytes = shared_bytes});

  const std::vector<BufferId>& buffers = step.buffers;
  LaunchStep launch{.function = function,
                    .buffers = {buffers[MatmulStep::left_buffer], buffers[MatmulStep::right_buffer],
                                buffers[MatmulStep::result_buffer],
                                // Without a bias, that parameter is never read.
                                buffers[step.has_bias() ? MatmulStep::bias_buffer : MatmulStep::result_buffer]},
                    .integers = {{step.rows}, {step.columns}, {step.depth}, {step.bias_offset}},
                    .blocks = step.batches * ceil_div(step.rows, tile) * ceil_div(step.columns, tile)};
  for (const Matrices& matrices : {step.left, step.right, step.result})
    launch.integers.insert(launch.integers.end(), {{matrices.offset}, {matrices.leading}, {matrices.batch_stride}});
  return launch;
}

}  // namespace fusee::gpu
