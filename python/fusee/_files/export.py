"""`fusee.export`: PyTorch writes a `.pt2`, and the rest is `fusee build`."""

import contextlib
import os
import pathlib
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fusee import _native
from fusee._aten.int4_packing import int4_product
from fusee._aten.oblivious_fakes import OBLIVIOUS_FAKES
from fusee._aten.padded_encoder import with_eager_padding
from fusee._aten.torchao import is_torchao_tensor
from fusee._core.calibration import Example, name_of_example, refusal_of
from fusee._core.dtypes import TORCH_DTYPES
from fusee._core.gpu_switches import gpu_switches
from fusee._core.internals import OpOverload, schema_of
from fusee._core.internals.exporting import saving_arithmetic, traced_by
from fusee._core.options import Options, parse_options
from fusee._direct.compiled_module import CompiledModule
from fusee._execute.tuning import tuning_settings
from fusee._files.examples import as_call, with_varying_sizes, without_ones


def _nodes_of(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _operators_of(program: torch.export.ExportedProgram) -> set[Any]:
    return {node.target for node in _nodes_of(program)}


def _respell(node: torch.fx.Node) -> None:
    """An archive cannot hold a constant inside a branch or a loop, which is what `x[i] = 0` makes there."""
    if node.target is round and node.args[1:] == (None,):
        node.args = node.args[:1]
    elif node.target is torch.ops.aten.lift_fresh_copy.default and (source := node.all_input_nodes[0]).op == "get_attr":
        constant = getattr(node.graph.owning_module, str(source.target))
        if constant.numel() == 1:
            node.target, node.args = torch.ops.aten.full.default, (list(constant.shape), constant.item())
            node.kwargs = {"dtype": constant.dtype, "device": constant.device}
            if not source.users:
                node.graph.erase_node(source)


def _portable(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Without torchao's tensors, which PyTorch would pickle, and without layouts that depend on this processor."""
    # An archive has a tensor's bytes, but not the bit that conjugates or negates them.
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and (tensor.is_conj() or tensor.is_neg()):
                resolved = tensor.detach().resolve_conj().resolve_neg()
                tensors[name] = torch.nn.Parameter(resolved) if isinstance(tensor, torch.nn.Parameter) else resolved
    for node in _nodes_of(program):
        _respell(node)
    packed = torch.ops.aten._weight_int4pack_mm_for_cpu.default
    weights = [*program.state_dict.values(), *program.constants.values()]
    if any(map(is_torchao_tensor, weights)) or packed in _operators_of(program):
        return program.run_decompositions({packed: int4_product})
    return program


def _custom_schemas(program: torch.export.ExportedProgram) -> list[str]:
    return sorted(
        str(schema_of(op))
        for op in _operators_of(program)
        if isinstance(op, OpOverload) and op.namespace not in ("aten", "prim", "prims", "profiler")
    )


def _targets(target: Any, device: str | None) -> list[str]:
    names = target.split(",") if isinstance(target, str) else target
    if not (names is None or (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names))):
        raise TypeError(f"fusee: the option 'target' must be a name or a list of names, not {target!r}.")
    return [*(names or ()), *([device.partition(":")[0]] if device else ())]


def _inputs_of(
    example: Example, number: int, by_name: Callable[..., dict[str, Any]]
) -> list[tuple[str, int, list[int], bytes]]:
    """As `_native.build_model` takes them."""
    inputs = []
    try:
        for name, value in by_name(*example).items():
            tensor = torch.as_tensor(value).detach().cpu()
            elements = tensor.resolve_conj().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            inputs.append((name, TORCH_DTYPES.index(tensor.dtype), list(tensor.shape), elements))
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal_of(name_of_example(number), error) from error
    return inputs


@dataclass
class Extras:
    """What an export for a task adds."""

    attachments: dict[str, str] = field(default_factory=dict)
    # Hears of each step before it begins.
    show: Callable[[str], None] = lambda _: None
    generation: Any = None
    calibrated: _native.Calibration | None = None


def checked_destination(path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError("fusee: call it as fusee.export(model, (x, y), {'mask': mask}, 'model.fusee').")
    if not (folder := pathlib.Path(path).parent).is_dir():
        raise FileNotFoundError(f"fusee: cannot write {path}: there is no folder {folder}.")
    if os.path.isdir(path):
        raise IsADirectoryError(f"fusee: cannot write {path}, which is a folder.")
    return pathlib.Path(path)


def _build_options(options: Options, targets: list[str], program: Any, extras: Extras) -> _native.BuildOptions:
    built = _native.BuildOptions()
    built.targets, built.schemas = targets, _custom_schemas(program)
    built.freeze, built.weight_format, built.keep_exact = options.freeze, options.quantize or "", options.keep_exact
    built.passes, built.skip_padding = options.passes, options.skip_padding
    built.is_deterministic, built.allows_tf32 = gpu_switches()
    built.tuning = tuning_settings(options, None) if options.tunes else None
    built.attachments, built.generation, built.calibrated = extras.attachments, extras.generation, extras.calibrated
    return built


def export(
    model: Any,
    args: Any,
    kwargs: Any,
    path: Any,
    dynamic_shapes: Any,
    given: dict[str, Any],
    extras: Extras | None = None,
) -> None:
    folder, call, extras = checked_destination(path).parent, as_call(args, kwargs), extras or Extras()
    if (others := given.pop("examples", None)) is not None:
        if dynamic_shapes is not None or not isinstance(others, list | tuple) or not others:
            raise TypeError("fusee: 'examples' must be a list of calls, and takes the place of dynamic_shapes.")
        call, dynamic_shapes = with_varying_sizes([call] * any(call) + [as_call(other, None) for other in others])
    if "tokenizer" in given:
        raise TypeError('fusee: a tokenizer goes with task="generate".')
    target = given.pop("target", None)
    options = parse_options(None, given)
    targets = _targets(target, options.device)
    if options.needs_pieces:
        raise ValueError("fusee: a .fusee file is one program, so fusee.export takes no option about pieces or sizes.")
    examples = options.calibration.examples if options.calibration else []
    if not isinstance(model, torch.export.ExportedProgram):
        model = model.module if isinstance(model, CompiledModule) else model
        with torch.no_grad(), with_eager_padding(), contextlib.ExitStack() as stack:
            # PyTorch's own way goes through the time steps, and so fixes their number.
            for layer in (torch.ops.aten.lstm, torch.ops.aten.gru, torch.ops.aten.rnn_tanh, torch.ops.aten.rnn_relu):
                stack.enter_context(traced_by(layer.input, OBLIVIOUS_FAKES[layer.input]))
            # PyTorch's own way asks whether the batch is empty, which it cannot know of one that depends on data.
            stack.enter_context(traced_by(torch.ops.aten.batch_norm.default, lambda x, *_: torch.empty_like(x)))
            extras.show("tracing")
            model = torch.export.export(
                model, *without_ones(model, call, dynamic_shapes), dynamic_shapes=dynamic_shapes
            )
    model = _portable(model)
    # The folder that takes the result has room for the weights, which that for temporary files may not.
    with tempfile.TemporaryDirectory(prefix=".fusee-", dir=folder) as scratch:
        archive = pathlib.Path(scratch, "model.pt2")
        with archive.open("wb") as file, saving_arithmetic():
            torch.export.save(model, file)
        notes = _native.build_model(
            os.fsencode(archive),
            os.fsencode(path),
            _build_options(options, targets, model, extras),
            {name_of_example(number): partial(_inputs_of, call, number) for number, call in enumerate(examples)},
            extras.show,
        )
    for note in notes:
        warnings.warn(f"fusee: {note}.", UserWarning, stacklevel=3)
