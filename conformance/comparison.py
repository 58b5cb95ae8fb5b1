"""When a compiled result counts as eager's. No entry has a tolerance of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves

from conformance.samples import Case, Sample

# PyTorch leaves their elements undefined.
_UNINITIALISED = ("empty", "new_empty", "resize_")
# PyTorch may give the position of any of several equal elements. With the place of `dim` among the arguments.
_FREE_AMONG_TIES = {"sort": 1, "argsort": 1, "topk": 2, "kthvalue": 2, "median": 1, "nanmedian": 1, "mode": 1}


def difference(case: Case, sample: Sample, got: Any, want: Any, exact: Callable[[], Any]) -> str | None:
    """Says how `got` differs from `want`. Each is a result and the arguments after the call; `exact` is so in fp64."""
    ours, eagers = tree_leaves(got), tree_leaves(want)
    if len(ours) != len(eagers):
        return f"{len(ours)} values instead of {len(eagers)}"
    for place, (a, b) in enumerate(zip(ours, eagers, strict=True)):
        if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
            if type(a) is not type(b) or (a != b and (a == a or b == b)):
                return f"value {place} is {a!r} instead of {b!r}"
            continue
        if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
            return f"value {place} is {a.dtype}{list(a.shape)} instead of {b.dtype}{list(b.shape)}"
        if case.name.startswith(_UNINITIALISED):
            continue
        a, b = _plain(a), _plain(b)
        wrong = ~_close(a, b, b.dtype)
        if wrong.any() and b.is_floating_point() and len(references := tree_leaves(exact())) == len(eagers):
            wrong &= ~_explained_by_rounding(a, b, _plain(references[place]), case.is_pointwise)
        if wrong.any():
            if place == _place_of_free_positions(case, sample, want) and _find_the_same(case, sample, a, b):
                continue
            first = f"{a[wrong][0].item()} instead of {b[wrong][0].item()}"
            return f"value {place} differs in {int(wrong.sum())} of {b.numel()} elements: {first}"
    if _arrangement(ours) != _arrangement(eagers):
        return f"strides and sharing are {_arrangement(ours)} instead of {_arrangement(eagers)}"
    return None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().to_dense().resolve_conj()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _close(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not dtype.is_floating_point:
        return a == b
    relative, absolute = default_tolerances(dtype)
    return torch.isclose(a.double(), b.double(), relative, absolute, equal_nan=True)


def _explained_by_rounding(
    got: torch.Tensor, want: torch.Tensor, exact: torch.Tensor, is_pointwise: bool
) -> torch.Tensor:
    """The elements that are close to fp64's, or at most twice as far from it as eager's are.

    A sum's error is a share of its terms, not of its result, so there the whole tensor sets the scale.
    """
    if exact.shape != want.shape:
        return torch.zeros_like(want, dtype=torch.bool)
    exact = exact.double()
    allowed = 2 * (want.double() - exact).abs().nan_to_num(0, 0)
    if not is_pointwise:
        allowed = allowed.max().maximum(default_tolerances(want.dtype)[0] * exact.abs().nan_to_num(0, 0).max())
    return _close(got, exact, want.dtype) | ((got.double() - exact).abs() <= allowed)


def _place_of_free_positions(case: Case, sample: Sample, outcome: Any) -> int | None:
    if case.name not in _FREE_AMONG_TIES or sample.kwargs.get("stable"):
        return None
    return 0 if case.name == "argsort" else 1 if isinstance(outcome[0], tuple) else None


def _find_the_same(case: Case, sample: Sample, got: torch.Tensor, want: torch.Tensor) -> bool:
    """Whether the positions in `got` are distinct, and lead to the same values as those in `want`."""
    source, place = sample.args[0], _FREE_AMONG_TIES[case.name]
    dim = sample.args[place] if place < len(sample.args) else sample.kwargs.get("dim", -1)
    if got.dim() < source.dim():
        got, want = got.unsqueeze(dim), want.unsqueeze(dim)
    if got.min() < 0 or got.max() >= source.size(dim) or not got.sort(dim).values.diff(dim=dim).all():
        return False
    return torch.allclose(source.gather(dim, got), source.gather(dim, want), 0, 0, equal_nan=True)


def _arrangement(leaves: list[Any]) -> list[tuple[list[int], int]]:
    """For each tensor with elements: the strides that matter, and the first tensor that shares its storage."""
    owners: dict[int, int] = {}
    return [
        (
            [stride for stride, size in zip(leaf.stride(), leaf.shape, strict=True) if size > 1],
            owners.setdefault(leaf.untyped_storage().data_ptr(), place),
        )
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.numel()
    ]
