"""Rewrites that are given as two Python functions, applied while a graph is recorded.

The search function is traced once, on its examples. Where a recorded value resembles that trace, the function is traced
again on the tensors at hand, and only if that gives the very same computation is the value replaced. So the examples'
sizes and dtypes restrict nothing, and a near miss never matches.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import fake_tensor_log, tree_leaves
from fusee._record.recorder import Recorder

# Each input may stand for any view or cast along a chain, so the guesses multiply.
_MOST_GUESSES = 32

_is_guessing = ContextVar("is_guessing", default=False)
# A wrong guess may have sizes that do not fit, which fake mode would log as an error.
fake_tensor_log.addFilter(lambda _: not _is_guessing.get())


@dataclass(frozen=True)
class Pattern:
    name: str
    search: Callable[..., torch.Tensor]
    replace: Callable[..., torch.Tensor]
    example: _native.Recording
    example_result: _native.Tensor


# Those in force, by name.
PATTERNS: dict[str, Pattern] = {}


class PatternRewriter:
    def __init__(self, recorder: Recorder, switches: dict[str, bool]) -> None:
        self._recorder = recorder
        self._patterns = [pattern for name, pattern in PATTERNS.copy().items() if switches.get(name, True)]
        # By the node that each held when it was last seen.
        self._fakes: dict[int, torch.Tensor] = {}
        self._is_rewriting = False

    def visit(self, args: Sequence[Any], result: Any) -> None:
        """After each call."""
        if not self._patterns or self._is_rewriting:
            return
        values = self._recorder.values
        results = tree_leaves(result)
        for fake in tree_leaves(args):
            if values.peek(fake) is not None and not any(fake is written for written in results):
                self._fakes[self._node_of(fake)] = fake
        for fake in results:
            value = values.peek(fake)
            if value is None or self._node_of(fake) in self._fakes:
                continue
            self._is_rewriting = True
            try:
                if value.covers_storage:
                    any(self._rewrite(pattern, fake, value) for pattern in self._patterns)
            finally:
                self._is_rewriting = False
            self._fakes[self._node_of(fake)] = fake

    def _node_of(self, fake: torch.Tensor) -> int:
        return _native.node_id(self._recorder.recording, self._recorder.values.peek(fake))

    def _rewrite(self, pattern: Pattern, fake: torch.Tensor, value: _native.Tensor) -> bool:
        recorder = self._recorder
        for way in _native.resemblances(pattern.example, pattern.example_result, recorder.recording, value):
            candidates = [[self._fakes[node] for node in nodes if self._is_current(node)] for nodes in way]
            for inputs in itertools.islice(itertools.product(*candidates), _MOST_GUESSES):
                if not self._gives(pattern, inputs, value):
                    continue
                with recorder:
                    replacement = pattern.replace(*inputs)
                check_replacement(pattern.name, fake, replacement)
                # A write keeps the strides of the tensor, and its ties to any view of it.
                recorder.recording.write(value, recorder.values[replacement])
                _native.count(f"rewrites.{pattern.name}", 1)
                return True
        return False

    def _is_current(self, node: int) -> bool:
        return node in self._fakes and self._node_of(self._fakes[node]) == node

    def _gives(self, pattern: Pattern, inputs: Sequence[torch.Tensor], value: _native.Tensor) -> bool:
        recorder = self._recorder
        outer = _is_guessing.set(True)
        try:
            with recorder.without_call_outs():
                again = pattern.search(*inputs)
        except Exception:  # It is the user's function, on tensors that it may not take.
            return False
        finally:
            _is_guessing.reset(outer)
        return _native.same_computation(recorder.recording, recorder.values[again], value)


def check_replacement(name: str, found: torch.Tensor, replacement: Any) -> None:
    def spelled(x: Any) -> str:
        return f"a {x.dtype} tensor of shape {_native.example_sizes(x)}" if isinstance(x, torch.Tensor) else repr(x)

    if spelled(found) != spelled(replacement):
        raise ValueError(f"fusee: the pattern {name!r} replaces {spelled(found)} by {spelled(replacement)}.")
