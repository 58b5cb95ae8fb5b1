"""Notices what a real run does to the world beyond its results, and in a dry run holds that back."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fusee._aten.operators import describe
from fusee._core import internals
from fusee._core.frozen import ReleasedWeight
from fusee._core.internals import OpOverload, schema_of
from fusee._native import map_operands, tensors_in

aten = torch.ops.aten

# Other subclasses, such as DTensor, first turn an operator into those on plain tensors.
_WITHOUT_DISPATCH = (torch.Tensor.__torch_dispatch__, ReleasedWeight.__torch_dispatch__)
# With the positions of their matrices. They take nearly all of a large model's time.
_PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.linear.default: 0}
_MOST_MULTIPLICATIONS = 1 << 22
_MOST_ELEMENTS = 1 << 22


class Abandon(BaseException):
    """Ends a run of the model's code early, past its `except Exception` clauses."""

    def __init__(self, reason: str, is_about_sizes: bool = False, has_effect: bool = False) -> None:
        self.reason, self.is_about_sizes, self.has_effect = reason, is_about_sizes, has_effect


class Effects(internals.DispatchMode):
    """A dry run gives real tensors, but writes to none that existed before, and calls no collective or user's operator.

    It has placeholders for what those would give, and for large computations that depend on the arguments.
    """

    def __init__(self, is_dry: bool, arguments: Iterable[Any], unfollowed: Callable[[], Any]) -> None:
        super().__init__()
        # Whether running the call again would do something twice, or in a dry run, whether anything was held back.
        self.has_any = False
        self.has_drawn = False
        self.refusal: str | None = None
        # The storages that belong to arrays. A trace holds a copy of such a one.
        self._borrowed: set[int] = set()
        self.is_dry = is_dry
        # In a body that the data may not lead to. Nothing is computed or written then, since an index may be invalid.
        self.is_surveying = False
        self._unfollowed = unfollowed
        self._new: set[int] = set()
        # The storages whose values a dry run may get wrong.
        self._unreliable = {_storage(x) for x in arguments if isinstance(x, torch.Tensor)} if is_dry else set()
        self._writes: list[Callable[[], Any]] = []
        self._has_unreliable_write = False

    def note_held_back(self, results: Iterable[torch.Tensor]) -> None:
        self.has_any = True
        self._unreliable.update(map(_storage, results))

    def is_placeholder(self, operands: Sequence[Any]) -> bool:
        return self.has_any and any(_storage(x) in self._unreliable for x in tensors_in(operands))

    def make_real(self, kept: Iterable[torch.Tensor]) -> bool:
        """After a dry run that set the model up. Returns whether it is now as a real run would have left it."""
        if self.has_any and (self._has_unreliable_write or any(_storage(x) in self._unreliable for x in kept)):
            return False
        for write in self._writes:
            write()
        return True

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            self.has_any = True
            return func(*args, **kwargs)
        about = describe(func)
        if about.is_query:
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ not in _WITHOUT_DISPATCH for kind in types):
            return NotImplemented
        if self.is_surveying and not about.gives_view and not about.changes_view:
            with self._unfollowed():
                return _surveyed(func, args, kwargs)
        self.has_drawn |= torch.Tag.nondeterministic_seeded in func.tags
        targets = [] if about.changes_view else _targets(func, args, kwargs)
        if func is aten.lift_fresh.default and not args[0].untyped_storage().resizable():
            self._borrowed.add(_storage(args[0]))
        if targets and any(_storage(x) in self._borrowed and not x.untyped_storage().resizable() for x in targets):
            self.refusal = "it writes to an array through a tensor"
        has_effect = about.is_custom or any(_storage(x) not in self._new for x in targets)
        if self.is_dry:
            return self._run_dry(func, args, kwargs, targets, has_effect)
        self.has_any |= has_effect
        if about.is_custom:  # Its Python runs again at each call.
            with self._unfollowed():
                return func(*args, **kwargs)
        return self._compute(func, args, kwargs, is_unreliable=False)

    def _run_dry(self, func: OpOverload, args: Any, kwargs: Any, targets: list[torch.Tensor], has_effect: bool) -> Any:
        about, operands = describe(func), tensors_in([*args, *kwargs.values()])
        counts = [x.numel() for x in operands if _storage(x) in self._unreliable]
        is_unreliable, is_large = bool(counts), max(counts, default=0) > _MOST_ELEMENTS
        lacks_values = any(type(x) is ReleasedWeight or (x.is_meta and "device" in kwargs) for x in operands)
        if has_effect or lacks_values:
            if targets and not about.is_custom:
                self._has_unreliable_write |= is_unreliable
                self._writes.append(lambda: func(*args, **kwargs))
            with self._unfollowed():
                result = _results_for(func, args, kwargs, operands)
        elif is_unreliable and (sizes := _sizes_of_large_product(func, args)):
            result = _placeholder(operands[0].new_empty(sizes))
        elif is_large and not about.gives_view and not about.changes_view:
            result = _results_for(func, args, kwargs, operands)
        else:
            try:
                return self._compute(func, args, kwargs, is_unreliable)
            except (IndexError, RuntimeError) as error:
                # The values may be at fault, as a bad index is. A fault in the sizes recurs without them.
                if not is_unreliable:
                    raise
                try:
                    result = _results_for(func, args, kwargs, operands)
                except Abandon:
                    raise error from None
        made = [x for x in tensors_in(result) if not any(x is operand for operand in operands)]
        self._new.update(map(_storage, made))
        self.note_held_back([*made, *targets])
        return result

    def _compute(self, func: OpOverload, args: Any, kwargs: Any, is_unreliable: bool) -> Any:
        about, result = describe(func), func(*args, **kwargs)
        storages = set(map(_storage, tensors_in(result)))
        if not about.gives_view and not about.written:
            self._new |= storages
            self._unreliable -= storages  # An address may be used again.
        if is_unreliable:
            self._unreliable |= storages
        return result


def _storage(tensor: torch.Tensor) -> int:
    return internals.storage_id(tensor) if internals.has_storage(tensor) else id(tensor)


def _targets(func: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if (about := describe(func)).written:
        return about.written_tensors(args, kwargs)
    if "batch_norm" not in internals.operator_name(func) and "instance_norm" not in internals.operator_name(func):
        return []
    # Their schemas do not say that they write the running statistics.
    given = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False))
    updates = given.get("training") or given.get("use_input_stats")
    return tensors_in([given.get("running_mean"), given.get("running_var")]) if updates else []


def _surveyed(func: OpOverload, args: Any, kwargs: Any) -> Any:
    operands = tensors_in([*args, *kwargs.values()])
    try:
        return _results_for(func, args, kwargs, operands)
    except Abandon:
        # Only a run gives the sizes of `nonzero` and its like.
        if torch.Tag.dynamic_output_shape not in func.tags or describe(func).is_custom or operands[0].is_cuda:
            raise
        return func(*args, **kwargs)


def _sizes_of_large_product(func: OpOverload, args: Sequence[Any]) -> tuple[int, ...] | None:
    if func not in _PRODUCTS or args[_PRODUCTS[func] + 1].dim() < 2:
        return None
    left, right = args[_PRODUCTS[func] :][:2]
    sizes = *left.shape[:-1], right.shape[0 if func is aten.linear.default else -1]
    return sizes if math.prod(sizes) * left.shape[-1] > _MOST_MULTIPLICATIONS else None


def _placeholder(empty: torch.Tensor) -> torch.Tensor:
    """No operator reads a large one whole, so its pages need not be touched."""
    return empty if empty.is_floating_point() and empty.numel() > _MOST_ELEMENTS else empty.zero_()


def _results_for(func: OpOverload, args: Any, kwargs: Any, operands: list[torch.Tensor]) -> Any:
    """Results of the right sizes, without running the operator."""
    returns = schema_of(func).returns
    if not returns:
        return None
    if len(returns) == 1 and schema_of(func).arguments[0].is_write and returns[0].alias_info:
        return args[0]
    originals: dict[int, torch.Tensor] = {}

    def on_meta(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        originals[id(meta)] = x
        return meta

    def as_placeholder(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or id(x) in originals:
            return originals.get(id(x), x)
        device = kwargs.get("device") or (operands[0].device if operands and x.is_meta else x.device)
        if describe(func).gives_view and type(args[0]) is ReleasedWeight:
            return internals.make_wrapper_subclass(ReleasedWeight, x.shape, x.stride(), dtype=x.dtype, device=device)
        return _placeholder(torch.empty_like(x, device=device))

    metas = map_operands(on_meta, (tuple(args), kwargs | ({"device": "meta"} if kwargs.get("device") else {})))
    try:
        result = func(*metas[0], **metas[1])
    except RuntimeError as error:
        raise Abandon(f"the sizes that {func.name()} gives cannot be known without running it: {error}") from error
    return map_operands(as_placeholder, result)
