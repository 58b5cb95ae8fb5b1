"""What a graph's weights are called, and which of them `keep_exact` names."""

import glob
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from fusee import _native


@dataclass(frozen=True)
class WeightLabel:
    is_parameter: bool
    # Several if it is tied, or if several layers share the graph's code.
    names: tuple[str, ...] = ()

    def matches(self, patterns: Iterable[str]) -> bool:
        return _any_match(patterns, self.names)

    def joined(self, other: "WeightLabel") -> "WeightLabel":
        """For an input that stands for both weights."""
        return WeightLabel(self.is_parameter and other.is_parameter, tuple(dict.fromkeys(self.names + other.names)))


def _any_match(patterns: Iterable[str], names: Collection[str]) -> bool:
    return any(_native.matches_name(pattern, name) for pattern in patterns for name in names)


def refuse_unmatched(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not _any_match([pattern], names):
            raise ValueError(f"fusee: {_native.describe_unmatched(pattern, next(iter(names), ''))}.")


def with_tied_names(patterns: tuple[str, ...], model: torch.nn.Module) -> tuple[str, ...]:
    """Adds the other names of the parameters that the patterns match, since a trace knows only one name of each."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    refuse_unmatched(patterns, parameters)
    matched = {name for name in parameters if _any_match(patterns, [name])}
    kept = {id(parameters[name]) for name in matched}
    return (*patterns, *(glob.escape(name) for name, x in parameters.items() if id(x) in kept and name not in matched))
