"""Chooses a call's build and its capture by the size of its batch."""

import bisect
from collections.abc import Sequence
from typing import Any

from fusee import _native


class ByBatchSize:
    """Stands in for the `general` variant. The batch's size is the argument at `position`, or 1 if that is None."""

    runs_alone, runner = False, None

    def __init__(
        self, general: Any, by_size: dict[int, Any], position: int | None, capture_sizes: Sequence[int]
    ) -> None:
        self._general, self._by_size, self._position, self._capture_sizes = general, by_size, position, capture_sizes
        self.written, self.fits = general.written, general.fits

    def warm_up(self, arguments: tuple[Any, ...]) -> None:
        for variant in (self._general, *self._by_size.values()):
            variant.warm_up(arguments)

    def run(self, arguments: Any) -> Sequence[Any] | None:
        batch, sizes = 1 if self._position is None else arguments[self._position], self._capture_sizes
        capture = bisect.bisect_left(sizes, batch)
        if capture == len(sizes):
            capture = _native.NO_CAPTURE if sizes else _native.CAPTURE_BY_SIZES
        variant = self._by_size.get(batch, self._general)
        outputs = variant.run(arguments, capture)
        if outputs is None and variant is not self._general:
            return self._general.run(arguments, _native.NO_CAPTURE)
        return outputs
