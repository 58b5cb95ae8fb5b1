"""A plan together with the state of the model that it holds for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import TensorGuards
from fusee._direct.plan import LoadedPlan
from fusee._native import Snapshot, first_difference


@dataclasses.dataclass(frozen=True)
class Binding:
    loaded: LoadedPlan
    # The description of the arguments that it was made for, and of the model.
    arguments: dict[str, str]
    description: dict[str, str]
    # The weights that no path leads to.
    unfound: dict[str, torch.Tensor]
    # The rest is the model as it was when last looked at. `problem` says why the plan does not hold for that.
    problem: str | None = None
    watched: tuple[Any, ...] = ([], [], [], [], None)
    weights: tuple[torch.Tensor, ...] = ()
    # All that the code can reach, since it may ask for the sizes or the dtype of one that it does not compute with.
    tensors: tuple[torch.Tensor, ...] = ()
    # As a snapshot has them. The objects are kept so that no other takes one's `id`.
    paths: dict[int, str] = dataclasses.field(default_factory=dict)
    objects: list[Any] = dataclasses.field(default_factory=list)
    # Notices a change of dtype, sizes or strides in place.
    has_layouts: Callable[..., bool] = lambda *_: False
    # As `_native.try_binding` takes it, unless there is a problem. Python's collector can see into a tuple.
    for_calls: tuple[Any, ...] | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        checks = self.loaded.matcher, self.weights, self.paths, self.watched, self.has_layouts, self.tensors
        object.__setattr__(self, "for_calls", None if self.problem else (*checks, self.loaded.runner))

    def is_current(self) -> bool:
        return _native.is_unchanged(*self.watched) and self.has_layouts(*self.tensors)

    def renewed(self, snapshot: Snapshot | None = None) -> "Binding":
        snapshot = snapshot or self.loaded.followed.snapshot()
        found = snapshot.tensors | self.unfound
        tensors = tuple(x for x in found.values() if x.layout == torch.strided and not x.is_nested)
        self.loaded.find_returned(snapshot)
        is_same = self.description == snapshot.description
        return dataclasses.replace(
            self,
            problem=snapshot.refusal or (None if is_same else first_difference(self.description, snapshot.description)),
            watched=snapshot.watch.as_arguments(),
            weights=tuple(found[path] for path in self.loaded.plan.weights if path in found),
            tensors=tensors,
            paths=snapshot.paths,
            objects=snapshot.objects,
            has_layouts=TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        )

    def without_weights(self) -> "Binding":
        return Binding(self.loaded, self.arguments, self.description, self.unfound)
