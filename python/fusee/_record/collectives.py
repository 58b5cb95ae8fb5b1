"""Records the operators of `torch.distributed`. Those that graphs lack are call-outs, which wait at once."""

from collections.abc import Sequence
from typing import Any

from fusee import _native
from fusee._core.internals import OpOverload, schema_of
from fusee._core.internals.distributed import group_named

WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::wait_tensors")
# Ranks that each waited for a send before they received would never go on.
_POINT_TO_POINT = ("_c10d_functional::isend", "_c10d_functional::irecv", "_c10d_functional::batch_p2p_ops")
_KINDS = {
    f"_c10d_functional::{name}{form}": kind
    for name, kind in (
        ("all_reduce", "all_reduce"),
        ("all_gather_into_tensor", "all_gather"),
        ("reduce_scatter_tensor", "reduce_scatter"),
        ("all_to_all_single", "all_to_all"),
    )
    for form in ("", "_", "_out", "_coalesced", "_coalesced_")
}


def refuse_unless_functional(op: OpOverload) -> None:
    if op.namespace == "c10d" or schema_of(op).name in _POINT_TO_POINT:
        raise _native.Unsupported(f"{op.name()} would have to be waited for at once")


def record_collective(
    recording: _native.Recording,
    values: _native.Values,
    op: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: Any,
) -> bool:
    """Returns whether graphs have this operator."""
    kind = _KINDS.get(schema_of(op).name)
    if kind is None:
        return False
    given = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
    operands, results = (args[0], result) if isinstance(result, list) else ([args[0]], [result])
    how = given.get("reduce_op", "")
    has_rows = kind == "all_reduce" or all(operand.dim() for operand in operands)
    if given.get("config") or not isinstance(how, str) or not has_rows:
        return False
    name = getattr(given["group_name"], "group_name", given["group_name"])
    group = group_named(name)
    if given.get("group_size", group.size()) != group.size():
        raise ValueError(f"the group has {group.size()} ranks, not {given['group_size']}")
    counts = values.symbols.integers([*given.get("input_split_sizes", ()), *given.get("output_split_sizes", ())])
    for operand, fake in zip(operands, results, strict=True):
        value = recording.collective(values[operand], kind, how, (name, group.rank(), group.size()), counts)
        if schema_of(op).is_mutable:
            recording.write(
                values[fake], recording.call(_native.find_operator("aten::view"), [value, values.sizes(fake)], {})[0]
            )
        else:
            values.bind(fake, value)
    return True
