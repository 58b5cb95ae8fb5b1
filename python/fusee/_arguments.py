"""A call's arguments as a trace sees them: what is fixed, and which numbers may vary."""

import enum
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusee import _native
from fusee._trees import Kind, Path, Tree, tree_of

# For each dynamic dimension, a name that it shares with those of the same size, or None.
Dims = dict[int, Hashable]
# The tree of a call is (args, kwargs, context).
Call = tuple[tuple[Any, ...], dict[str, Any], Any]

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Ones(enum.Enum):
    """What a trace does about dynamic sizes of 1, which PyTorch's code and models' often treat apart."""

    # Each is traced as 2. Any dynamic size may be 1 at a call.
    STAND_IN = enum.auto()
    # Each is fixed. The other dynamic sizes may be 1 at a call.
    FIXED = enum.auto()
    # Each is fixed, and the others are at least 2, which makes for a quicker trace.
    APART = enum.auto()


class DynamicDims:
    """The option of that name, and the names of the function's parameters, which it goes by."""

    def __init__(self, function: Callable[..., Any], given: Any, skipped: int = 0) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())[skipped:]
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        if not isinstance(given, Mapping | None):
            raise TypeError(f"fusee: 'dynamic_dims' must map the names of arguments to dimensions, but is {given!r}.")
        names = [p.name for p in parameters]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name in given or {}:
            if not (name in names or type(name) is int or (takes_any and isinstance(name, str))):
                raise ValueError(f"fusee: 'dynamic_dims' names {name!r}, but the arguments are {', '.join(names)}.")
        self.given: dict[Any, Dims] = {name: _parsed(name, dims) for name, dims in (given or {}).items()}

    def of(self, path: Path) -> Dims | None:
        """None for an argument that the option does not mention."""
        return self.given.get(path[1], self.given.get(self.name_of(path[:2]).partition("[")[0]))

    def name_of(self, path: Path) -> str:
        if len(path) < 2 or path[0] == 2:
            return ("the number of arguments", "the keywords", "grad mode, autocast or the default dtype")[path[0]]
        name = path[1]
        if path[0] == 0:
            known = len(self._positional)
            name = self._positional[name] if name < known else f"{self._rest}[{name - known}]"
        return name + "".join(f"[{key!r}]" for key in path[2:])


def _parsed(name: Any, dims: Any) -> Dims:
    if isinstance(dims, int):
        dims = [dims]
    if dims is None or isinstance(dims, list | tuple | set):
        dims = dict.fromkeys(dims or ())
    if not isinstance(dims, dict) or not all(type(dim) is int for dim in dims):
        raise TypeError(f"fusee: 'dynamic_dims' gives {dims!r} for {name!r}, which is not a dimension or several.")
    return dict(dims)


@dataclass
class Leaf:
    """A tensor, or an integer that may vary, which counts as having one dimension."""

    path: Path
    name: str
    value: Any
    dynamic: Dims
    # For each dimension: a constant, the dimension whose size times stride it is, as `(dim,)`, or None for any.
    strides: list[Any] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [self.value] if isinstance(self.value, int) else list(self.value.shape)


class Arguments:
    def __init__(self, call: Call, dynamic_dims: DynamicDims) -> None:
        self._dims = dynamic_dims
        self.leaves: list[Leaf] = []
        self.tree = tree_of(call, self._as_leaf)
        by_path = {leaf.path: leaf for leaf in self.leaves}
        # All that one trace takes to be fixed.
        self.description = {
            dynamic_dims.name_of(path): _describe(node, by_path.get(path)) for path, node in self.tree.walk() if path
        }

    def _as_leaf(self, path: Path, value: Any) -> Tree | None:
        if len(path) < 2 or path[0] == 2:
            return None
        dims, name = self._dims.of(path), self._dims.name_of(path)
        if type(value) is int and dims and len(path) == 2:
            self.leaves.append(Leaf(path, name, value, {0: next(iter(dims.values()))}))
            return Tree(Kind.NUMBER, int)
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) not in _PLAIN_TENSORS or value.is_nested or value.is_neg() or value.layout != torch.strided:
            raise _native.Unsupported(f"{name} is not a plain tensor")
        rank = value.dim()
        if len(path) == 2 and not all(-rank <= dim < rank for dim in dims or ()):
            raise ValueError(f"fusee: 'dynamic_dims' gives {list(dims or ())} for {name}, which has {rank} dimensions.")
        chosen = {0: None} if dims is None else dims
        dynamic = {dim % rank: label for dim, label in chosen.items() if -rank <= dim < rank}
        self.leaves.append(Leaf(path, name, value, dynamic, _explain_strides(value, bool(dynamic))))
        device = None if value.is_cpu else value.device
        return Tree(Kind.TENSOR, type(value), (value.dtype, device, value.requires_grad, rank, value.layout))


def _explain_strides(tensor: torch.Tensor, is_dynamic: bool) -> list[Any]:
    rank = tensor.dim()
    if tensor.is_contiguous():
        return [1 if dim == rank - 1 else (dim + 1,) for dim in range(rank)]
    strides: list[Any] = list(tensor.stride())
    inner = None
    for dim in sorted(range(rank), key=lambda dim: (tensor.stride(dim), tensor.size(dim) != 1, -dim)):
        stride = tensor.stride(dim)
        if stride > 0 and inner is not None and stride == tensor.size(inner) * tensor.stride(inner):
            strides[dim] = (inner,)
        elif stride > 1 and is_dynamic:
            strides[dim] = None
        inner = dim if stride > 0 else inner
    return strides


def _describe(node: Tree, leaf: Leaf | None) -> str:
    if leaf is None:
        details = len(node.children) if node.kind is Kind.SEQUENCE else node.facts
        return repr(details) if node.kind is Kind.CONSTANT else f"{node.type.__qualname__}({details})"
    if node.kind is Kind.NUMBER:
        return "any integer"
    tensor = leaf.value
    sizes = ", ".join("*" if dim in leaf.dynamic else str(size) for dim, size in enumerate(leaf.sizes))
    strides = "" if tensor.is_contiguous() else f" with the strides {leaf.strides}"
    gradients = ", requiring gradients" if tensor.requires_grad else ""
    return f"{node.type.__name__} {tensor.dtype}[{sizes}] on {tensor.device}{strides}{gradients}"
