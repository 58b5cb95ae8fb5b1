"""Lets the witness and the trace call the bodies of `cond` and of loops as plain Python functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusee._core.internals import tree_flatten, tree_unflatten
from fusee._core.patching import patched

Body = Callable[..., list[Any]]
WITH_BODIES = ("cond", "while_loop", "scan", "map_impl")


def with_flat_results(
    run: Callable[[list[Any]], Sequence[Any]], args: Sequence[Any], mode: Any, convert: Callable[[Any], Any]
) -> Any:
    """Calls `run` with `args`, among which each body now runs under the function `mode`, and gives a flat list.

    The mode lists only a body's first run, however often the data or the recorder have it run. The results get the
    nesting of what the last body gave.
    """
    last: Any = None

    def flattening(body: Callable[..., Any], is_condition: bool) -> Body:
        is_listed = mode.is_listing

        def call(*operands: Any) -> list[Any]:
            nonlocal last, is_listed
            with mode, patched(mode, "is_listing", is_listed):
                is_listed = False
                given = tree_flatten(body(*operands))
            last = last if is_condition else given
            return [convert(leaf) for leaf in given[0] if leaf is not None]

        return call

    results = iter(run([flattening(x, i == 0 and callable(args[1])) if callable(x) else x for i, x in enumerate(args)]))
    return tree_unflatten([x if x is None else next(results) for x in last[0]], last[1]) if last else tuple(results)


def _scan(step: Body, carried: Sequence[Any], sequences: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    rows = []
    for operands in zip(*sequences, strict=True):
        results = step(*carried, *operands, *others)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *map(torch.stack, zip(*rows, strict=True))]


def witness_bodies(name: str, args: list[Any], survey: Callable[..., list[Any]], is_dry: bool) -> Sequence[Any]:
    """Has `survey` run each body once, as the trace will, and then gives the operator's results."""
    if name == "cond":
        condition, *branches, operands = args
        for branch in branches:
            survey(branch, *operands)
        return branches[0 if condition else 1](*operands)
    if name == "while_loop":
        goes_on, step, carried, others = args
        for body in (goes_on, step):
            survey(body, *map(_renamed, carried), *others)
        # A dry run's values may never end the loop.
        while not is_dry and goes_on(*carried, *others)[0]:
            carried = step(*carried, *others)
        return carried
    if name == "map_impl":
        args = [args[0], (), *args[1:]]
    step, carried, sequences, others = args
    first = survey(step, *map(_renamed, carried), *(x.new_zeros(x.shape[1:]) for x in sequences), *others)
    if len(sequences[0]) == 0:
        return [*carried, *(y.new_empty((0, *y.shape)) for y in first[len(carried) :])]
    return _scan(step, carried, sequences, others)


def _renamed(value: Any) -> Any:
    """In the trace, what a loop carries is another tensor than the one that it starts from."""
    return value.detach() if isinstance(value, torch.Tensor) else value
