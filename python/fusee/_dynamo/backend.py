"""The entry point that `torch.compile` finds."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from fusee import _native
from fusee._core.internals.dynamo import compile_lock
from fusee._core.locks import make_fork_safe
from fusee._core.options import Options, parse_options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction, as_call
from fusee._direct.compiled_module import Kept
from fusee._dynamo.changed_weights import checking_layouts
from fusee._dynamo.shards import compile_unwrapped, needs_unwrapping
from fusee._execute.calibrating import calibrate
from fusee._record.compiled_graph import CompiledGraph
from fusee._record.dynamo_weights import calling_model, label_weights

# Dynamo holds this around every compile, and leaves it held in a child that is forked during one.
make_fork_safe(compile_lock)


class _Calls(list[Any]):
    """The list of `calibration`, equal only to itself. Dynamo compares options, which fails on lists of tensors."""

    def __eq__(self, other: object) -> bool:
        return self is other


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
    if options and parsed.awaits_calibration:
        if not isinstance(options["calibration"], _Calls):
            options["calibration"] = _Calls(options["calibration"])
        parsed = _calibrated(parsed, options["calibration"])
    if parsed.quantize or parsed.is_observed:
        label_weights(module, example_inputs, parsed.keep_exact)
    compile_plain = partial(_compile_plain, parsed=parsed)
    if needs_unwrapping(module, example_inputs):
        return compile_unwrapped(module, example_inputs, compile_plain)
    return compile_plain(module, example_inputs)


def _calibrated(options: Options, given: _Calls) -> Options:
    """Dynamo is busy with one graph of one call, so Fusee's own tracer runs the examples, once for all graphs."""
    model, is_compiled_whole = calling_model()
    if model is None or not is_compiled_whole:
        raise ValueError(
            "fusee: under torch.compile, the option 'calibration' needs `torch.compile(module)`. Use fusee.compile."
        )

    def compile_exactly(exact: Options) -> Callable[..., Any]:
        traced = CompiledFunction(model, DynamicDims(model.forward, None), exact)

        def run(*args: Any, **kwargs: Any) -> Any:
            call = as_call(args, kwargs)
            try:
                loaded, flat = traced.prepare(call)
            except _native.Unsupported as reason:
                raise ValueError(
                    f"fusee: under torch.compile, 'calibration' needs a model that is one trace, but {reason}. "
                    "Use fusee.compile."
                ) from None
            return loaded.run(flat, call)

        return run

    # Holding the list keeps its id from being reused.
    _, calibration = Kept.by(model).setdefault((id(given), repr(options)), (given, options.calibration))
    options = replace(options, calibration=calibration)
    calibrate(model, options.naming_weights_of(model), compile_exactly)
    return options


def _compile_plain(module: fx.GraphModule, example_inputs: Sequence[Any], parsed: Options) -> Callable[..., Any]:
    # Outside Dynamo's compile, a graph has only variants that check all of their arguments.
    run = CompiledGraph(module, example_inputs, parsed).run
    return checking_layouts(run, module, lambda arguments: CompiledGraph(module, arguments, parsed).run)
