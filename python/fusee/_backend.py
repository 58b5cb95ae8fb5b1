"""The entry point that `torch.compile` finds."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusee._compiled_graph import CompiledGraph
from fusee._data_dependent import NeedsStages
from fusee._options import parse_options
from fusee._staged_graph import compile_in_stages


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `name` is a label that `torch.compile` may pass, and changes nothing."""
    parsed = parse_options(mode, options or {})
    try:
        return CompiledGraph(module, example_inputs, parsed).run
    except NeedsStages:
        return compile_in_stages(module, parsed)
