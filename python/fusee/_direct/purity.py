"""The code that a trace may call without following it. All other Python is followed, and all other C is refused."""

import functools
import sys
import types
from typing import Any

from fusee._core.internals import names

# Their results depend only on their arguments, or on state that a call's context covers or that cannot change.
_TRUSTED = (
    *("fusee", "numpy", "sympy", "mpmath", "packaging", "typing_extensions"),
    *("abc", "enum", "importlib", "_frozen_importlib", "logging", "re", "typing", "warnings"),
    *("torch.amp", "torch.autograd", "torch.compiler", "torch.cpu.amp", "torch.cuda.amp", "torch.distributed"),
    *("torch.fx", "torch.jit", "torch.library", "torch.nn.attention", "torch.overrides", "torch.profiler"),
    *("torch.torch_version", "torch.utils.checkpoint", *names.TRUSTED_MODULES),
)
_EXCEPTED = (
    *("numpy.random", "numpy.lib._npyio_impl", "numpy.lib.npyio", "importlib.resources"),
    *(
        "torch.nn.attention.flex_attention",
        "fusee._generation.decoding_step",
        "fusee._generation.rope",
        "fusee._aten.padded_encoder",
    ),
    *(f"torch.distributed.{name}" for name in ("algorithms", "checkpoint", "fsdp", "pipelining", "rpc")),
    *names.UNTRUSTED_MODULES,
)
# Functions of the same standing in modules that are otherwise followed, as their module and their name.
TRUSTED_FUNCTIONS = frozenset(
    {("inspect", "signature"), ("inspect", "bind"), ("inspect", "bind_partial"), ("copyreg", "_slotnames")}
    | {("torch.backends.cuda", "sdp_kernel"), *names.TRUSTED_FUNCTIONS}
    | {("torch", "get_default_device"), ("torch.nn.modules.module", "__getattr__")}
    | {("torch.cuda", name) for name in ("is_available", "device_count", "get_device_capability", "is_bf16_supported")}
    | {("torch.cuda", "get_device_properties"), ("torch.cuda.graphs", "is_current_stream_capturing")}
)
# They trace a function of their own, which does not work inside another trace.
_TRANSFORMING = ("torch.nn.attention.flex_attention", *names.TRANSFORMING_MODULES)

_PURE_C_MODULES = (
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "types", "array"),
    *("collections", "_collections", "_bisect", "_heapq", "_struct", "_json", "_abc", "abc", "_warnings", "_typing"),
    *("typing", "re", "_sre", "_string", "unicodedata", "_contextvars", "weakref", "_weakref", "numpy"),
    *names.OPERATOR_MODULES,
)
_IMPURE_C_NAMES = frozenset(
    {"open", "print", "input", "breakpoint", "eval", "exec", "globals", "__import__", "fromfile", "tofile"}
    | {"from_file", "memmap", "datetime64"}
)
# PyTorch's functions that are no operators, and yet read nothing that could differ between a trace and its calls.
_PURE_IN_TORCH = names.PURE_FUNCTIONS | {
    *("is_grad_enabled", "get_default_dtype", "get_autocast_dtype", "is_autocast_enabled", "is_autocast_cpu_enabled"),
    *("get_autocast_cpu_dtype", "get_autocast_gpu_dtype"),
}


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


@functools.cache
def is_trusted(module: str | None) -> bool:
    name = str(module)
    return (_is_within(name, _TRUSTED) and not _is_within(name, _EXCEPTED)) or name.startswith("namedtuple_")


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether its source goes with Python's version or PyTorch's."""
    package = str(module).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names or is_trusted(module)


@functools.cache
def transforms_functions(module: str | None) -> bool:
    return _is_within(str(module), _TRANSFORMING)


def is_installed(code: types.CodeType, module: str | None) -> bool:
    return is_library(module) or "-packages/" in code.co_filename


def is_written_in_c(kind: type) -> bool:
    """Whether this class itself, apart from its bases, may give its instances state that Python cannot see."""
    members = vars(kind)
    return getattr(members.get("__new__"), "__self__", None) is kind or any(
        type(member) in (types.WrapperDescriptorType, types.MethodDescriptorType) and member.__objclass__ is kind
        for member in members.values()
    )


def is_pure_class(kind: type) -> bool:
    """For one that is written in C: whether making an instance, and calling its methods, reads nothing else."""
    module = str(kind.__module__)
    return module.partition(".")[0] == "torch" or _is_pure_c(module, kind.__name__)


def is_pure_builtin(function: Any) -> bool:
    """For a function that is written in C, and bound to no instance."""
    if owner := getattr(function, "__objclass__", None):
        return is_pure_class(owner)
    module, name = str(function.__module__), function.__name__
    if function.__qualname__.startswith(names.OPERATOR_CLASS):
        return name not in _IMPURE_C_NAMES
    if module.partition(".")[0] == "torch":
        return name in _PURE_IN_TORCH or module in _PURE_C_MODULES
    return _is_pure_c(module, name)


def is_setting(function: Any) -> bool:
    """Whether it is one of PyTorch's functions that give a global setting, and so can be asked before each call."""
    name = function.__name__
    is_getter = name.startswith(("_get_", "get_", "is_")) and not name.endswith(("stream", "state"))
    return is_getter and str(function.__module__).partition(".")[0] == "torch"


def _is_pure_c(module: str, name: str) -> bool:
    if module == "sys":
        return name in ("exc_info", "exception", "intern")
    return _is_within(module, _PURE_C_MODULES) and not _is_within(module, _EXCEPTED) and name not in _IMPURE_C_NAMES
