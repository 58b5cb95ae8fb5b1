"""The only package that uses PyTorch's private names. Each of its modules checks its names when it is imported.

This module has what `import torch` has loaded already, so that a warm start pays nothing for it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusee._core.internals.support import attribute, required
from fusee._core.patching import patched

with required():
    from torch._C._dynamo.guards import TensorGuards as TensorGuards
    from torch._decomp.decompositions import cudnn_batch_norm as cudnn_batch_norm
    from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
    from torch._guards import TracingContext as TracingContext
    from torch._higher_order_ops import utils as _higher_order
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch._prims_common import suggest_memory_format as suggest_memory_format
    from torch._subclasses import fake_tensor as _fake_tensor
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
    from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch.fx.experimental import _config
    from torch.nn.modules import module as _module
    from torch.utils import _python_dispatch
    from torch.utils._device import DeviceContext as DeviceContext
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils._pytree import tree_unflatten as tree_unflatten

    _C: Any = torch._C

    # Operators.
    schema_of = attribute(torch.ops.aten.add.Tensor, "_schema")
    operator_name = attribute(torch.ops.aten.add.Tensor, "_opname")
    overload_name = attribute(torch.ops.aten.add.Tensor, "_overloadname")
    packet_name = attribute(torch.ops.aten.add, "_qualified_op_name")
    can_decompose = OpOverload._can_decompose
    parse_schema = _C.parse_schema
    schemas_named = _C._jit_get_schemas_for_operator
    DispatchKey = _C.DispatchKey
    nn_functions = _C._nn
    canonical_mask = torch.nn.functional._canonical_mask
    assume = torch._check
    attribute(_higher_order, "setup_compilation_env")
    READ_ITEM, ASSERT_SCALAR = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._assert_scalar.default

    # Tensors.
    has_symbolic_sizes = attribute(torch.Tensor, "_has_symbolic_sizes_strides")
    storage_address = attribute(torch.UntypedStorage, "_cdata")
    is_batched = _C._functorch.is_batchedtensor
    has_storage = _C._has_storage
    storage_id = _C._storage_id
    make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
    no_torch_function = _C._disabled_torch_function_impl
    DelayedError = _C._functions.DelayedError
    symbolic_config: Any = _config
    attribute(symbolic_config, "backed_size_oblivious")
    fake_tensor_log = _fake_tensor.log

    # Contexts that turn off a layer of dispatch.
    below_autograd = _C._AutoDispatchBelowAutograd
    without_autocast = _C._DisableAutocast
    without_dispatch_modes = _C._DisableTorchDispatch
    without_python_dispatcher = _C._DisablePythonDispatcher
    without_torch_function = _C.DisableTorchFunction

    # The thread's state. The public names, where there are any, take five times as long to read.
    is_autocasting = _C._is_any_autocast_enabled
    is_profiling = _C._autograd._profiler_enabled
    is_jit_tracing = _C._is_tracing
    has_transforms = _C._are_functorch_transforms_active
    has_function_modes = _C._is_torch_function_mode_enabled
    has_dispatch_modes = _C._len_torch_dispatch_stack
    function_modes = torch.overrides._get_current_function_mode_stack
    current_function_mode = torch.overrides._get_current_function_mode
    current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
    without_current_dispatch_mode = _python_dispatch._pop_mode_temporarily
    set_grad_enabled = _C._set_grad_enabled
    is_deterministic = _C._get_deterministic_algorithms
    set_deterministic = _C._set_deterministic_algorithms
    fp32_precision = _C._get_fp32_precision_getter

    # Modules.
    GLOBAL_FORWARD_HOOKS = _module._global_forward_hooks
    GLOBAL_FORWARD_PRE_HOOKS = _module._global_forward_pre_hooks
    _BACKWARD_HOOKS, _BACKWARD_PRE_HOOKS = _module._global_backward_hooks, _module._global_backward_pre_hooks
    # Keys in a module's `__dict__`.
    PARAMETERS, BUFFERS, SUBMODULES = MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
    FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
    STATE_DICT_TABLES = ("_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks")
    for _table in (*MEMBER_TABLES, *STATE_DICT_TABLES, *FORWARD_HOOK_TABLES, "_backward_hooks", "_backward_pre_hooks"):
        attribute(torch.nn.Module(), _table)
    # The attribute that makes a tensor of any subclass a `Parameter`.
    IS_PARAMETER = "_is_param"
    # A DTensor's attribute for this rank's shard.
    LOCAL_TENSOR = "_local_tensor"

    # What the bindings call in place of libtorch: the entry points of Inductor's generated code.
    data_ptr_address = _C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr
    empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu
    borrowed_storage = _C._construct_storage_from_data_pointer
    VERSION = "_version"
    attribute(torch.Tensor, VERSION)


def cuda_entry_points() -> tuple[Callable[..., Any], ...]:
    """For the bindings: `empty_strided`, the current stream, and entering and leaving a device."""
    with required():
        empty_strided = _C._dynamo.guards._empty_strided_cuda
        return empty_strided, _C._cuda_getCurrentRawStream, _C._cuda_exchangeDevice, _C._cuda_maybeExchangeDevice


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, as PyTorch's own does at its first operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_hooks(members: dict[str, Any]) -> Any:
    """Whether a call of the module with this `__dict__` would run any hook."""
    forward = members["_forward_hooks"] or members["_forward_pre_hooks"] or GLOBAL_FORWARD_HOOKS
    backward = members["_backward_hooks"] or members["_backward_pre_hooks"] or _BACKWARD_HOOKS
    return forward or backward or GLOBAL_FORWARD_PRE_HOOKS or _BACKWARD_PRE_HOOKS


def has_static_address(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo has marked this input as a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def overload_of(op: Any) -> Any:
    """The overload that the result of `torch.library.custom_op` holds. Anything else is returned as it is."""
    return getattr(op, "_opoverload", op)


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` has wrapped. Anything else is returned as it is."""
    return getattr(model, "_orig_mod", model)


@contextlib.contextmanager
def compiling_flag_set() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling` true. Newer versions keep that flag per thread."""
    compiler: Any = torch.compiler
    if not hasattr(compiler, "_is_compiling_flag"):
        with required():
            session = compiler._compile_session_context()
        with session:
            yield
        return
    old, compiler._is_compiling_flag = compiler._is_compiling_flag, True
    try:
        yield
    finally:
        compiler._is_compiling_flag = old


def bodies_left_uncompiled() -> contextlib.AbstractContextManager[None]:
    """In this thread `cond`, `while_loop` and `scan` then call their operators directly, and not under Dynamo."""
    thread, original = threading.get_ident(), _higher_order.setup_compilation_env

    @contextlib.contextmanager
    def environment() -> Iterator[Any]:
        def compile(*args: Any, **options: Any) -> Any:
            return args[0] if options.get("backend") is environment else outer(*args, **options)

        outer = torch.compile
        with patched(torch, "compile", compile):
            yield environment

    def choose(*args: Any, **kwargs: Any) -> Any:
        return environment() if threading.get_ident() == thread else original(*args, **kwargs)

    return patched(_higher_order, "setup_compilation_env", choose)
