"""A graph with collectives has a program for each strategy, and the ranks choose among them together, by size."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import is_profiling
from fusee._core.internals.distributed import group_named
from fusee._distributed.peers import Peers
from fusee._distributed.transport import Disagreement, Finish, start
from fusee._execute.variant import Buffer, Variant

_PASSES = ("sequence_parallel", "collective_fusion")
_MOST_REMEMBERED_SIZES = 4096


class Strategies(dict[str, _native.Strategy]):
    """By the passes that made them, the simplest first."""

    def __init__(self, graph: _native.FinishedGraph, passes: dict[str, bool]) -> None:
        self._made_from = graph, passes
        for strategy in _native.strategies_for(graph, passes):
            self["+".join(name for name in _PASSES if name in strategy.rewrites) or "plain"] = strategy
        self.main_group = _native.main_group(graph)

    def __reduce__(self) -> Any:
        return Strategies, self._made_from

    def graph_to_compile(self, name: str | None = None) -> _native.FinishedGraph:
        strategy = self[name or next(iter(self))]
        for each in _PASSES:
            _native.count(f"rewrites.{each}", strategy.rewrites.get(each, 0))
        return strategy.graph


class Transfers:
    """Serves the steps of one program that start collectives and wait for them."""

    def __init__(self, strategy: _native.Strategy) -> None:
        self._collectives = strategy.transfers()
        self._in_flight: dict[tuple[int, int], Finish] = {}

    def start(self, number: int, sent: Buffer, received: Buffer, counts: list[int]) -> None:
        kind, how, (name, _, _) = self._collectives[number]
        group = group_named(name)
        operands = group, kind, how, _native.tensor_in(sent), _native.tensor_in(received), counts
        self._in_flight[threading.get_ident(), number] = self._do("fusee::start", number, start, *operands)

    def wait(self, number: int) -> None:
        self._do("fusee::wait", number, self._in_flight.pop((threading.get_ident(), number)))

    def _do(self, span: str, number: int, action: Callable[..., Any], *operands: Any) -> Any:
        try:
            if not is_profiling():
                return action(*operands)
            with torch.profiler.record_function(span):
                return action(*operands)
        except RuntimeError as error:
            kind, _, (name, _, _) = self._collectives[number]
            raise RuntimeError(
                f"fusee: the ranks of the process group {name!r} did not finish their {kind}. One has died, or runs "
                f"something else. ({error})"
            ) from error


class SharedVariant:
    """Stands in for a variant. Its first strategy is loaded at once, and each other when it is first chosen."""

    runs_alone, runner = False, None

    def __init__(
        self, strategies: Strategies, load: Callable[[str], Variant], size_positions: list[int], device: torch.device
    ) -> None:
        self.strategies, self._size_positions, self._device = strategies, size_positions, device
        self._rivals: dict[str, _native.Strategy] = strategies
        self._load = functools.cache(load)
        self._first = self._load(next(iter(strategies)))
        self.written, self.fits = self._first.written, self._first.fits
        self._groups = list(dict.fromkeys(group for *_, group in next(iter(strategies.values())).transfers()))
        self._chosen: dict[tuple[Any, ...], Variant] = {}

    def run(self, arguments: Any, capture: int = _native.CAPTURE_BY_SIZES) -> Sequence[Any] | None:
        variant = self._variant_for(arguments)
        try:
            return variant.run(arguments, capture) if variant else None
        except Disagreement:
            others = {name: each for name, each in self._rivals.items() if "sequence_parallel" not in each.rewrites}
            if not others or self.written or self._first.call_outs:
                raise
            self._rivals, self._chosen = others, {}
            return self.run(arguments, capture)

    def bind(self, arguments: tuple[Any, ...]) -> tuple[_native.BoundCall, list[torch.Tensor]] | None:
        variant = self._variant_for(arguments)
        return variant.bind(arguments) if variant else None

    def warm_up(self, arguments: tuple[Any, ...]) -> None:
        for name in self.strategies:
            self._load(name).warm_up(arguments)

    def first_ranks(self, number: int) -> int:
        """What the first of the ranks that run this together has given."""
        for group in self._groups:
            number = Peers.of(*group).exchange(number, self._device)[0]
        return number

    def _variant_for(self, arguments: tuple[Any, ...]) -> Variant | None:
        sizes, peers = [arguments[position] for position in self._size_positions], [Peers.of(*x) for x in self._groups]
        variant = self._chosen.get(key := (*sizes, *peers))
        if variant is None and self.fits(arguments):
            names = [self._choose(sizes, group, each) for group, each in zip(self._groups, peers, strict=True)]
            if len(self._chosen) >= _MOST_REMEMBERED_SIZES:
                self._chosen.clear()
            variant = self._chosen[key] = self._load(names[self._groups.index(self.strategies.main_group)])
        return variant

    def _choose(self, sizes: list[int], group: tuple[str, int, int], peers: Peers) -> str:
        # Strategies differ only in what they send in the main group.
        rivals = self._rivals if group == self.strategies.main_group else {"plain": next(iter(self._rivals.values()))}
        offers = [(name, strategy.lines_for(sizes, group)) for name, strategy in rivals.items()]
        return peers.choose(offers, self._device, lambda name, link: rivals[name].predict_seconds(sizes, link))
