"""Notices the weights whose dtype, device, sizes or strides changed in place, where Dynamo does not.

Dynamo may not look at a module's tensors while its dictionaries are untouched, and `model.half()` and
`weight.data = ...` touch none. PyTorch 2.11 skips them; 2.16 does only with `use_recursive_dict_tags_for_guards`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusee._core.internals import TensorGuards, has_symbolic_sizes
from fusee._core.internals.dynamo import dynamo_config

Run = Callable[..., Any]


def checking_layouts(run: Run, module: fx.GraphModule, compile_for: Callable[[tuple[Any, ...]], Run]) -> Run:
    """Calls `run` only with tensors like those of its first call. `compile_for` must serve all others."""
    if torch.__version__ >= "2.16" and not getattr(dynamo_config, "use_recursive_dict_tags_for_guards", False):
        return run
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    is_fixed = [isinstance(x, torch.Tensor) and not has_symbolic_sizes(x) for x in examples]
    guards: Any = None
    other: Run | None = None

    def checked(*arguments: Any) -> Any:
        nonlocal guards, other
        tensors = tuple(itertools.compress(arguments, is_fixed))
        if guards is None:
            # They also hold the thread's dispatch state, which is not a call's while Dynamo compiles.
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        elif not guards.check(*tensors):
            other = other or compile_for(arguments)
            return other(*arguments)
        return run(*arguments)

    return checked
