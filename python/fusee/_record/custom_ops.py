"""Finds the calls of users' operators that a program cannot make, and which run between two programs instead."""

from collections.abc import Sequence
from typing import Any

import torch

from fusee._core.internals import OpOverload, tree_leaves
from fusee._custom.kernels import written_by
from fusee._record.values import Values, is_expanded


def needs_real_tensors(
    values: Values, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> bool:
    """A call-out gets each operand in memory of its own, and gives only tensors whose elements do not overlap."""
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    for target in written_by(op, args, kwargs):
        if any(other is not target and values.root(other) is values.root(target) for other in operands):
            return True
    results = (leaf for leaf in tree_leaves(result) if leaf is not None)
    return any(not isinstance(leaf, torch.Tensor) or is_expanded(leaf) for leaf in results)
