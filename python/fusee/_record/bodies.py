"""Records the operators that have bodies. A body is any function that calls operators under the recorder."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusee import _native
from fusee._core.internals import tree_leaves, without_current_dispatch_mode
from fusee._record.recorder import Recorder

Body = Callable[..., Any]


class _Call:
    """Turns the fakes and numbers that pass through one operator's bodies into native values, and back."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self._recorder, self._origin = recorder, f"{name} at {recorder.line}"
        # What each body gave, in the order in which they were recorded.
        self.given: list[list[Any]] = []

    def native(self, values: Sequence[Any]) -> list[Any]:
        recorder = self._recorder
        recorder.set_origin(self._origin)
        return [
            recorder.values[x] if isinstance(x, torch.Tensor) else recorder.symbols.number(0 if x is None else x)
            for x in values
        ]

    def body(self, body: Body, like: Sequence[Any], others: Sequence[Any]) -> Callable[[list[Any]], list[Any]]:
        def record(operands: list[Any]) -> list[Any]:
            with self._recorder.in_body():
                self.given.append(tree_leaves(body(*self.fakes(operands, like), *others)))
                return self.native(self.given[-1])

        return record

    def fakes(self, values: list[Any], like: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._fake(value, example) for value, example in zip(values, like, strict=True))

    def _fake(self, value: Any, like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return None if like is None else self._recorder.numbers.new_number(like, value)
        with without_current_dispatch_mode():
            fake = torch.empty_like(like)
        self._recorder.values.bind_result(fake, value)
        return fake

    def merged(self, first: Any, second: Any) -> Any:
        """A size that differs between two branches depends on data."""
        if not isinstance(first, torch.Tensor):
            return first
        agree = [statically_known_true(a == b) for a, b in zip(first.shape, second.shape, strict=True)]
        sizes = [
            size if is_same else self._recorder.numbers.new_size()
            for size, is_same in zip(first.shape, agree, strict=True)
        ]
        with without_current_dispatch_mode():
            return first if all(agree) else first.new_empty(sizes)


def _cond(recorder: Recorder, condition: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    if isinstance(condition, bool) or (isinstance(condition, torch.SymBool) and condition.node.hint is not None):
        return (if_true if condition else if_false)(*operands)
    call = _Call(recorder, "cond")
    sides = [call.body(side, (), operands) for side in (if_true, if_false)]
    results = recorder.recording.cond(*call.native([condition]), *sides)
    return call.fakes(results, [*map(call.merged, call.given[0], call.given[-1])])


def _while_loop(
    recorder: Recorder, goes_on: Body, step: Body, carried: Sequence[Any], others: Sequence[Any], **_: Any
) -> Any:
    call = _Call(recorder, "while_loop")
    bodies = [call.body(body, carried, others) for body in (goes_on, step)]
    return call.fakes(recorder.recording.while_loop(call.native(carried), *bodies), carried)


def _scan(
    recorder: Recorder, step: Body, carried: Sequence[Any], sequences: Sequence[Any], others: Sequence[Any], **_: Any
) -> Any:
    call = _Call(recorder, "scan")
    with without_current_dispatch_mode():
        rows = [x.new_empty(x.shape[1:]) for x in sequences]
    body = call.body(step, [*carried, *rows], others)
    results = recorder.recording.scan(call.native(carried), call.native(sequences), body)
    with without_current_dispatch_mode():
        stacks = [y.new_empty((sequences[0].shape[0], *y.shape)) for y in call.given[0][len(carried) :]]
    return call.fakes(results, [*carried, *stacks])


def _map(recorder: Recorder, step: Body, sequences: Sequence[Any], others: Sequence[Any], **_: Any) -> Any:
    return _scan(recorder, step, (), sequences, others)


def _call(recorder: Recorder, body: Body, *operands: Any, **_: Any) -> Any:
    """The keywords are about gradients."""
    return body(*operands)


def _named_call(recorder: Recorder, body: Body, name: str, *operands: Any) -> Any:
    return body(*operands)


def _with_grad_mode(recorder: Recorder, enabled: bool, body: Body, *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*operands)


def _with_autocast(
    recorder: Recorder, device: str, dtype: Any, enabled: bool, caches: Any, body: Body, *operands: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, caches):
        return body(*operands)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "wrap": _call,
    "tag_activation_checkpoint": _call,
    "wrap_activation_checkpoint": _call,
    "invoke_subgraph": _named_call,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
}


def record_with_bodies(recorder: Recorder, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`name` is that of one of PyTorch's higher-order operators."""
    if name not in _BY_NAME:
        raise _native.Unsupported(f"{name} has a body of its own")
    try:
        return _BY_NAME[name](recorder, *args, **kwargs)
    except _native.Unsupported:
        recorder.revise_guesses()
        raise
