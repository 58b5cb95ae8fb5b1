// Stands in for libcublasLt, for f32 and fp8 factors in the host's memory. It computes what cublasLt.h describes,
// column-major, and refuses what it forbids.

#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace {

#define EXPECT(condition) \
  if (!(condition)) return std::fprintf(stderr, "%s: not %s\n", __func__, #condition), CUBLAS_STATUS_INVALID_VALUE

struct Layout {
  cudaDataType type;
  int64_t rows, columns, leading, batch_stride = 0;
  int32_t batches = 1;

  int64_t at(int64_t batch, int64_t row, int64_t column, int32_t turn = CUBLAS_OP_N) const {
    return batch * batch_stride + (turn == CUBLAS_OP_N ? column * leading + row : row * leading + column);
  }

  /// Without the infinities and NaNs of fp8.
  float read(const void* elements, int64_t position) const {
    if (type == CUDA_R_32F) return static_cast<const float*>(elements)[position];
    const int bits = static_cast<const uint8_t*>(elements)[position];
    const int digits = type == CUDA_R_8F_E4M3 ? 3 : 2, bias = type == CUDA_R_8F_E4M3 ? 7 : 15;
    const int exponent = (bits & 0x7f) >> digits, mantissa = bits % (1 << digits) + (exponent > 0 ? 1 << digits : 0);
    return std::ldexp(static_cast<float>(bits < 0x80 ? mantissa : -mantissa), std::max(exponent, 1) - bias - digits);
  }
};

struct Operation {
  int32_t turn_a = CUBLAS_OP_N, turn_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const float* bias = nullptr;
  const float* scale_a = nullptr;
  const float* scale_b = nullptr;
  bool uses_tf32 = false;
};

/// It is also what an algorithm holds.
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

int choices = 0;
int tf32_products = 0;

template <class Value>
cublasStatus_t assign(Value& field, const void* value, size_t size) {
  EXPECT(size == sizeof(Value));
  std::memcpy(static_cast<void*>(&field), value, size);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Ours, class Theirs>
Ours& as(Theirs* object) {
  return *reinterpret_cast<Ours*>(object);
}

template <class Ours, class Theirs>
cublasStatus_t create(Theirs** object, const Ours& value) {
  *object = reinterpret_cast<Theirs*>(new Ours(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Ours, class Theirs>
cublasStatus_t destroy(Theirs* object) {
  delete &as<Ours>(object);
  return CUBLAS_STATUS_SUCCESS;
}

bool is_aligned(const void* address, size_t bytes) { return reinterpret_cast<size_t>(address) % bytes == 0; }

}  // namespace

extern "C" int mock_choices() { return choices; }
extern "C" int mock_tf32_products() { return tf32_products; }

const char* cublasLtGetStatusString(cublasStatus_t) { return "the mock refused"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, 0); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) { return create(made, Preference()); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t made) { return destroy<Preference>(made); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t made) { return destroy<Operation>(made); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t made) { return destroy<Layout>(made); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute, cudaDataType_t scale) {
  EXPECT((compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32) && scale == CUDA_R_32F);
  return create(made, Operation{.uses_tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type, uint64_t rows, uint64_t cols,
                                          int64_t ld) {
  EXPECT(type == CUDA_R_32F || type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2);
  EXPECT(ld >= static_cast<int64_t>(rows));
  return create(made, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attr,
                                                const void* value, size_t size) {
  if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return assign(as<Layout>(layout).batches, value, size);
  EXPECT(attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
  return assign(as<Layout>(layout).batch_stride, value, size);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t described, cublasLtMatmulDescAttributes_t attr,
                                              const void* value, size_t size) {
  auto& operation = as<Operation>(described);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSA) return assign(operation.turn_a, value, size);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSB) return assign(operation.turn_b, value, size);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) return assign(operation.epilogue, value, size);
  if (attr == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) return assign(operation.scale_a, value, size);
  if (attr == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) return assign(operation.scale_b, value, size);
  EXPECT(attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  return assign(operation.bias, value, size);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preferred,
                                                    cublasLtMatmulPreferenceAttributes_t attr, const void* value,
                                                    size_t size) {
  auto& preference = as<Preference>(preferred);
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return assign(preference.workspace_bytes, value, size);
  if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return assign(preference.reductions, value, size);
  EXPECT(attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES && attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
  return assign(preference.alignments[attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES], value, size);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preferred, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  EXPECT(wanted >= 1 && as<Preference>(preferred).reductions == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  std::memcpy(&results[0].algo, preferred, sizeof(Preference));
  *found = 1;
  ++choices;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t described, const void* alpha, const void* A,
                              cublasLtMatrixLayout_t Adesc, const void* B, cublasLtMatrixLayout_t Bdesc,
                              const void* beta, const void* C, cublasLtMatrixLayout_t, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t workspace_bytes, cudaStream_t) {
  const auto& [turn_a, turn_b, epilogue, bias, scale_a, scale_b, uses_tf32] = as<Operation>(described);
  const Layout &a = as<Layout>(Adesc), &b = as<Layout>(Bdesc), &d = as<Layout>(Ddesc);
  const auto& promised = as<const Preference>(algo);
  const int64_t depth = turn_a == CUBLAS_OP_N ? a.columns : a.rows;
  EXPECT(d.rows * depth == a.rows * a.columns && (turn_b == CUBLAS_OP_N ? b.rows : b.columns) == depth);
  EXPECT(d.columns * depth == b.rows * b.columns && a.batches == d.batches && b.batches == d.batches);
  EXPECT(is_aligned(A, promised.alignments[0]) && is_aligned(B, promised.alignments[1]));
  EXPECT(is_aligned(C, promised.alignments[2]) && is_aligned(D, promised.alignments[3]));
  EXPECT(workspace != nullptr && workspace_bytes >= promised.workspace_bytes);
  EXPECT(as<const float>(alpha) == 1 && as<const float>(beta) == 0 && d.type == CUDA_R_32F);
  if (a.type == CUDA_R_32F) {
    EXPECT(b.type == CUDA_R_32F && scale_a == nullptr && scale_b == nullptr);
  } else {
    EXPECT(b.type != CUDA_R_32F && (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3));
    EXPECT(turn_a == CUBLAS_OP_T && turn_b == CUBLAS_OP_N && bias == nullptr);
    EXPECT((depth | a.leading | b.leading) % 16 == 0 && (d.rows | d.leading) % 4 == 0);
    EXPECT(std::ranges::min(promised.alignments) >= 16 && is_aligned(scale_a, 16) && is_aligned(scale_b, 16));
  }
  if (uses_tf32) ++tf32_products;
  const float scale = (scale_a != nullptr ? *scale_a : 1) * (scale_b != nullptr ? *scale_b : 1);
  for (int64_t batch = 0; batch < d.batches; ++batch) {
    for (int64_t element = 0; element < d.rows * d.columns; ++element) {
      const int64_t row = element % d.rows, column = element / d.rows;
      float sum = (epilogue & CUBLASLT_EPILOGUE_BIAS) != 0 ? bias[row] : 0;
      for (int64_t k = 0; k < depth; ++k)
        sum += scale * a.read(A, a.at(batch, row, k, turn_a)) * b.read(B, b.at(batch, k, column, turn_b));
      static_cast<float*>(D)[d.at(batch, row, column)] =
          (epilogue & CUBLASLT_EPILOGUE_RELU) != 0 ? std::max(sum, 0.0f) : sum;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
