"""The entry point that `torch.compile` finds."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusee._compiled_graph import CompiledGraph
from fusee._options import parse_options


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `name` is a label that `torch.compile` may pass, and changes nothing."""
    return CompiledGraph(module, example_inputs, parse_options(mode, options or {})).run
