"""The dtypes as PyTorch, NumPy and ml_dtypes name them, in the order of `_native.DType`."""

DTYPE_NAMES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
