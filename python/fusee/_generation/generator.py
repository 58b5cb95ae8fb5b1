"""What is kept for a model from one call to the next: its compiled steps, and engines that are idle."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationMixin

from fusee import _native
from fusee._core.calibration import Calibration
from fusee._core.internals import tree_leaves, uncompiled
from fusee._core.options import OPTION_NAMES, Options, parse_options
from fusee._direct.arguments import DynamicDims
from fusee._direct.compiled_function import CompiledFunction
from fusee._direct.compiled_module import CompiledModule, Kept, traced_in
from fusee._execute.calibrating import calibrate
from fusee._generation.architecture import Architecture, base_model
from fusee._generation.decoding_step import WithoutCache
from fusee._generation.layout import Layout
from fusee._generation.sampled_calibration import can_sample, sampled_calibration
from fusee._generation.session import Session
from fusee._generation.steps import Steps

# Enough for a few chats in turn. More would only hold memory.
_MOST_KEPT = 8


def unwrapped(model: Any, keywords: dict[str, Any]) -> tuple[Any, Options]:
    """The model without what has compiled it, and the options of that and of the keywords."""
    traced = traced_in(model)
    given = traced.options.for_dynamo() if traced else {}
    options = parse_options(None, given | {name: value for name, value in keywords.items() if name in OPTION_NAMES})
    model = uncompiled(model.module if isinstance(model, CompiledModule) else model)
    if options.needs_pieces:
        raise ValueError("fusee.generate runs each step as one program, and takes no options for pieces or sizes.")
    if not isinstance(base_model(model), GenerationMixin):
        raise TypeError(f"fusee.generate takes one of transformers' causal models, not a {type(model).__name__}.")
    return model, options


class Generator:
    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self._steps: Steps | None = None
        self._idle: list[Session] = []

    @staticmethod
    def of(model: Any, options: Options) -> "Generator":
        kept, key = Kept.by(model), _key_of(options)
        if key not in kept:
            own = options.for_another_model()
            if own.calibration is None and can_sample(model, own):
                own = replace(own, calibration=Calibration([]))
            kept.setdefault(key, Generator(model, own.naming_weights_of(model)))
        return kept[key]

    @torch.no_grad()
    def steps(self, architecture: Architecture, sizes: tuple[int, int]) -> Steps:
        """If they are new, the step with these rows and length is compiled."""
        architecture.prepare_rope()
        steps = self._steps
        if steps is None or steps.architecture.facts != architecture.facts:
            layout = Layout.guess(self._model, architecture, self._options.quantize is not None)
            if self._options.awaits_calibration:
                self._calibrate(architecture, layout)
            steps = self._steps = Steps.settled(self._model, architecture, layout, self._options, sizes)
        return steps

    @contextlib.contextmanager
    def session(self, steps: Steps) -> Iterator[Session]:
        """For one call. Calls that overlap each get their own, and one that fails does not give it back."""
        limits = _native.EngineLimits()
        limits.most_kept = _MOST_KEPT
        try:
            session = self._idle.pop()
        except IndexError:
            session = Session(steps, limits)
        if session.steps is not steps:
            session = Session(steps, limits)
        yield session
        session.forget_weights()
        if session.pool_bytes <= limits.cache_bytes:
            self._idle[:] = [session]

    def _calibrate(self, architecture: Architecture, layout: Layout) -> None:
        model, options = self._model, self._options
        if options.calibration.examples:
            whole = WithoutCache(model)
            return calibrate(
                whole, options, lambda exact: CompiledFunction(whole, DynamicDims(model.forward, None), exact)
            )
        options.calibration.settle(lambda: sampled_calibration(model, architecture, layout, options))


def _key_of(options: Options) -> tuple[Any, ...]:
    """Calibrations are told apart by their tensors, which the generator keeps alive."""
    leaves = tree_leaves(options.calibration.examples) if options.calibration else []
    return repr(replace(options, calibration=None)), *(
        id(x) if isinstance(x, torch.Tensor) else repr(x) for x in leaves
    )
