"""Private names that `fusee.compile` only compares with what a model runs. One that PyTorch lacks matches nothing."""

# Modules whose results depend only on their arguments, or on state that a call's context covers.
TRUSTED_MODULES = (
    *("torch._VF", "torch._compile", "torch._dynamo", "torch._jit_internal", "torch._library", "torch._logging"),
    *("torch._ops", "torch._subclasses", "torch._tensor", "torch._utils", "torch.utils._contextlib"),
    *("torch.utils._cxx_pytree", "torch.utils._device", "torch.utils._python_dispatch", "torch.utils._pytree"),
    *("torch.utils._sympy", "torch._functorch.apis", "torch._functorch.vmap"),
    *(f"torch._higher_order_ops.{name}" for name in ("cond", "while_loop", "scan", "map", "utils")),
)
UNTRUSTED_MODULES = ("torch.distributed._composable",)
TRUSTED_FUNCTIONS = frozenset({("torch", "_check"), ("torch", "_check_with")})
# Modules that trace a function of their own.
GRADIENT_TRANSFORMS = "torch._functorch.eager_transforms"
TRANSFORMING_MODULES = ("torch._higher_order_ops", GRADIENT_TRANSFORMS)
# Where the functions that `vmap` returns are defined, and where `while_loop` calls its condition.
VMAP_MODULE, LOOP_MODULE = "torch._functorch.apis", "torch._higher_order_ops.while_loop"
# The functions that take a condition on numbers from data without asking for its value.
CHECKS = ("_check", "_check_with")
# Operators that are bound in C.
OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special", "torch._C._sparse")
OPERATOR_CLASS = "_VariableFunctions"
# Where the operators of `torch.ops` say that they are defined.
OPS_MODULE = "torch._ops"
COLLECTIVE_MODULES = ("torch._ops._c10d_functional", "torch._ops.c10d")
# Their frames lie between a caller and a function mode.
FORWARDING_MODULES = frozenset(
    {"torch._tensor", "torch._ops", "torch.utils._device", "torch._library.custom_ops", "torch._jit_internal"}
)
# C functions that are no operators, and read nothing that could differ between a trace and its calls.
PURE_FUNCTIONS = frozenset(
    {"_get_tracing_state", "_is_tracing", "_log_api_usage_once", "_infer_size", "_parse_to", "_get_cudnn_enabled"}
    | {"_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic", "_is_torch_function_enabled"}
    | {"_get_default_device", "_is_any_autocast_enabled", "_are_functorch_transforms_active", "_is_functional_tensor"}
    | {"_len_torch_dispatch_stack", "_disabled_torch_dispatch_impl", "_disabled_torch_function_impl"}
)
# A tensor's attributes: those that only describe it, and those that a fake answers unlike the real tensor.
TENSOR_QUERIES = frozenset({"_has_symbolic_sizes_strides"})
UNTRACEABLE_ATTRIBUTES = frozenset({"_grad", "_base"})
# Prefixes of the operators that give no result.
OPERATORS_WITHOUT_RESULTS = ("_assert", "_foreach_", "_functional_assert")
# The attributes that tell one `torch.autocast` from another.
AUTOCAST_STATE = ("device", "fast_dtype", "_enabled")
