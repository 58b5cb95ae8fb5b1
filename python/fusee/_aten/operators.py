"""What the recorder needs to know about one of PyTorch's operators, worked out once from its schema."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import OpOverload, can_decompose, schema_of, schemas_named, tree_leaves

aten = torch.ops.aten

_BUILT_IN_NAMESPACES = ("aten", "prim", "prims", "quantized_decomposed")
# These differ from their stand-ins only in what autograd may assume.
_STAND_INS = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
# They act on nothing that exists when the program runs.
_WITHOUT_EFFECT = ("profiler::", "aten::_assert_tensor_metadata", "aten::sym_constrain_range")


@dataclass(frozen=True)
class Description:
    name: str
    # Ours for the same job. For `foo_` and `foo.out` it may be `foo`, whose results must then be written.
    native: _native.Operator | None
    native_writes: bool
    # The name and position of each argument that it writes.
    written: tuple[tuple[str, int], ...]
    # It changes the sizes or strides of its first argument, not the elements.
    changes_view: bool
    gives_view: bool
    is_pointwise: bool
    # It asks about sizes and the like, or has no effect, and leaves no trace in the graph.
    is_query: bool
    decomposes: bool
    is_custom: bool
    # Random numbers, users' operators and checks belong in PyTorch, so running them there is no fallback.
    belongs_in_pytorch: bool
    # A user's kernel, which a call-out runs in its place.
    stand_in: Any = None

    def written_tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        given = [args[place] if place < len(args) else kwargs.get(name) for name, place in self.written]
        return [target for target in tree_leaves(given) if target is not None]


@functools.cache
def describe(op: OpOverload) -> Description:
    schema = schema_of(op)
    written = tuple(
        (argument.name, position)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    own = _native.find_operator(_STAND_INS.get(op, op).name())
    is_custom = op.namespace not in _BUILT_IN_NAMESPACES
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    return Description(
        name=schema.name,
        native=own or (_functional_form(op) if written and not is_custom else None),
        native_writes=own is not None,
        written=written,
        changes_view=torch.Tag.inplace_view in op.tags or schema.name == "aten::shallow_copy_data_",
        gives_view=any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns),
        is_pointwise=torch.Tag.pointwise in op.tags or op is aten.copy_.default,
        is_query=schema.name.startswith(_WITHOUT_EFFECT)
        or (not is_custom and bool(schema.returns) and not gives_tensors),
        decomposes=can_decompose(op) if op.namespace != "prim" else False,
        is_custom=is_custom,
        belongs_in_pytorch=is_custom or torch.Tag.nondeterministic_seeded in op.tags or not (schema.returns or written),
    )


def _functional_form(op: OpOverload) -> _native.Operator | None:
    name = functional_name(op)
    return _native.find_operator(name) if name else None


def functional_name(op: OpOverload) -> str | None:
    """Of the overload that takes the same arguments as `op`, but returns what `op` writes."""
    namespace, _, name = schema_of(op).name.partition("::")
    name = "__" + name.removeprefix("__i") if name.startswith("__i") else name.removesuffix("_")
    wanted = _input_types(schema_of(op))
    for schema in schemas_named(f"{namespace}::{name}"):
        if not schema.is_mutable and _input_types(schema) == wanted:
            return f"{schema.name}.{schema.overload_name}".removesuffix(".")
    return None


def _input_types(schema: Any) -> list[str]:
    return [str(argument.type) for argument in schema.arguments if not argument.is_out]
