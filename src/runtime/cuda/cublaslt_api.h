#pragma once

// The part of cublasLt.h that Fusee uses, so that building needs no toolkit. A test holds it against the real header.

#include <cstddef>
#include <cstdint>

namespace fusee::cublaslt {

using Handle = struct OpaqueHandle*;
using Operation = struct OpaqueOperation*;
using Layout = struct OpaqueLayout*;
using Preference = struct OpaquePreference*;

struct Algorithm {
  uint64_t data[8];
};

struct Choice {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

// Our name, the header's, and the value.
// clang-format off
#define FUSEE_CUBLASLT_CONSTANTS(X) \
  X(type_e4m3, CUDA_R_8F_E4M3, 28) \
  X(type_e5m2, CUDA_R_8F_E5M2, 29) \
  X(type_f16, CUDA_R_16F, 2) \
  X(type_bf16, CUDA_R_16BF, 14) \
  X(type_f32, CUDA_R_32F, 0) \
  X(type_f64, CUDA_R_64F, 1) \
  X(compute_f32, CUBLAS_COMPUTE_32F, 68) \
  X(compute_tf32, CUBLAS_COMPUTE_32F_FAST_TF32, 77) \
  X(compute_f64, CUBLAS_COMPUTE_64F, 70) \
  X(as_is, CUBLAS_OP_N, 0) \
  X(transposed, CUBLAS_OP_T, 1) \
  X(layout_batches, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5) \
  X(layout_batch_stride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6) \
  X(operation_turn_a, CUBLASLT_MATMUL_DESC_TRANSA, 3) \
  X(operation_turn_b, CUBLASLT_MATMUL_DESC_TRANSB, 4) \
  X(operation_epilogue, CUBLASLT_MATMUL_DESC_EPILOGUE, 7) \
  X(operation_bias, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8) \
  X(operation_scale_a, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 17) \
  X(operation_scale_b, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 18) \
  X(epilogue_none, CUBLASLT_EPILOGUE_DEFAULT, 1) \
  X(epilogue_bias, CUBLASLT_EPILOGUE_BIAS, 4) \
  X(epilogue_relu, CUBLASLT_EPILOGUE_RELU, 2) \
  X(epilogue_relu_bias, CUBLASLT_EPILOGUE_RELU_BIAS, 6) \
  X(epilogue_gelu, CUBLASLT_EPILOGUE_GELU, 32) \
  X(epilogue_gelu_bias, CUBLASLT_EPILOGUE_GELU_BIAS, 36) \
  X(prefer_workspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
  X(prefer_reductions, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3) \
  X(prefer_alignment_a, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) \
  X(prefer_alignment_b, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
  X(prefer_alignment_c, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) \
  X(prefer_alignment_d, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8) \
  X(reduce_in_compute_type, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)

// Our name, the library's symbol, the result, and the parameters.
#define FUSEE_CUBLASLT_FUNCTIONS(X) \
  X(status_text, cublasLtGetStatusString, const char*, int) \
  X(create, cublasLtCreate, int, Handle*) \
  X(create_operation, cublasLtMatmulDescCreate, int, Operation*, int, int) \
  X(set_operation, cublasLtMatmulDescSetAttribute, int, Operation, int, const void*, size_t) \
  X(destroy_operation, cublasLtMatmulDescDestroy, int, Operation) \
  X(create_layout, cublasLtMatrixLayoutCreate, int, Layout*, int, uint64_t, uint64_t, int64_t) \
  X(set_layout, cublasLtMatrixLayoutSetAttribute, int, Layout, int, const void*, size_t) \
  X(destroy_layout, cublasLtMatrixLayoutDestroy, int, Layout) \
  X(create_preference, cublasLtMatmulPreferenceCreate, int, Preference*) \
  X(set_preference, cublasLtMatmulPreferenceSetAttribute, int, Preference, int, const void*, size_t) \
  X(destroy_preference, cublasLtMatmulPreferenceDestroy, int, Preference) \
  X(choose, cublasLtMatmulAlgoGetHeuristic, int, Handle, Operation, Layout, Layout, Layout, Layout, Preference, int, \
    Choice*, int*) \
  X(multiply, cublasLtMatmul, int, Handle, Operation, const void*, const void*, Layout, const void*, Layout, \
    const void*, const void*, Layout, void*, Layout, const Algorithm*, void*, size_t, void*)
// clang-format on

#define FUSEE_CONSTANT(name, official, value) inline constexpr int name = value;
FUSEE_CUBLASLT_CONSTANTS(FUSEE_CONSTANT)
#undef FUSEE_CONSTANT

struct Functions {
#define FUSEE_MEMBER(name, symbol, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
  FUSEE_CUBLASLT_FUNCTIONS(FUSEE_MEMBER)
#undef FUSEE_MEMBER
};

}  // namespace fusee::cublaslt
