"""`fusee.export(task="generate")`: the step as a file's model, with what the engine has to know of it."""

from typing import Any

import torch

from fusee import _native
from fusee._core.options import OPTION_NAMES
from fusee._files.export import Extras, export
from fusee._generation.architecture import Architecture
from fusee._generation.decoding_step import Step
from fusee._generation.generator import Generator, unwrapped
from fusee._generation.layout import POOLS, slot_dim
from fusee._generation.named_settings import named
from fusee._generation.refusing import refusing
from fusee._generation.settings import Settings
from fusee._generation.steps import BATCH, PREFILL, SINGLE, Steps

_EXAMPLE_KEYS = 128


def settings_for_file(model: Any, given: dict[str, Any]) -> Settings:
    keywords = {name: value for name, value in given.items() if name not in (*OPTION_NAMES, "target")}
    settings = Settings.of(model.generation_config, keywords.pop("generation_config", None), keywords)
    if needs_python := [name for name in ("stop_strings", "renormalize_logits") if settings.is_set(name)]:
        raise ValueError(f"fusee: a file cannot honour {needs_python[0]}. Unset it in the generation config.")
    return settings


def export_for_generation(model: Any, path: Any, given: dict[str, Any], extras: Extras) -> None:
    model, options = unwrapped(model, given)
    settings = settings_for_file(model, given)
    if options.device not in (None, "cpu") or model.device.type != "cpu":
        raise ValueError('fusee: task="generate" is for CPUs. Move the model there, and leave out `device`.')
    with refusing():
        architecture = Architecture(model)
        if architecture.has_encoder:
            raise ValueError('fusee: task="generate" takes causal models. For this one, use fusee.Engine(model).')
        architecture.check_length((architecture.context or 2**62) + 1, settings.values)
        extras.show("calibrating" if options.quantize == "int4" else "finding the cache's layout")
        steps = Generator.of(model, options).steps(architecture, SINGLE)
    traits = steps.traits()
    # One trace serves all steps, and recurrent layers have other code for one token than for several.
    traits.chunk = 1 if architecture.has_states else traits.chunk
    pools = steps.new_pools(_EXAMPLE_KEYS)
    keys = min(_EXAMPLE_KEYS, architecture.most_keys or _EXAMPLE_KEYS)
    arguments = steps.arguments(BATCH[0], min(PREFILL[1], traits.chunk, keys - 1), keys, 0, pools)
    counts = [len(pools[name]) for name in steps.pool_names]
    extras.generation = _native.Generation(traits, counts, named(settings.for_engine()))
    own = {name: getattr(options, name) for name in ("freeze", "quantize", "passes", "mode", "tuning_seconds")}
    own["keep_exact"] = [f"model.{pattern}" for pattern in options.keep_exact]
    own["target"] = given.get("target")
    extras.calibrated = steps.options.calibration and steps.options.calibration.result
    step = Step(model, architecture, steps.layout)
    export(step, arguments, None, path, _dynamic_shapes(steps, pools, traits.chunk), own, extras)


def _dynamic_shapes(steps: Steps, pools: dict[str, Any], chunk: int) -> tuple[Any, ...]:
    rows, keys = torch.export.Dim("rows", min=1), torch.export.Dim("keys", min=2, max=steps.architecture.most_keys)
    length = (
        {2: torch.export.Dim("length", min=1, max=min(chunk, steps.architecture.most_keys or chunk))}
        if chunk > 1
        else {}
    )
    slots = {name: {slot_dim(name): torch.export.Dim(f"{name}_slots", min=2)} for name in POOLS}
    return None, {1: rows} | length, {1: rows, 2: keys}, None, *([slots[name]] * len(pools[name]) for name in POOLS)
