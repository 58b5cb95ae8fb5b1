"""What a graph's weights are called, and which of them `keep_exact` names."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass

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


def warn_of_unmatched(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not _any_match([pattern], names):
            problem = _native.describe_unmatched(pattern, next(iter(names), ""))
            warnings.warn(f"fusee: {problem}.", UserWarning, stacklevel=1)
