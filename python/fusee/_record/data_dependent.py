"""Operators that need a number which only the data can tell.

Each rule computes that number as a tensor and asks for it. The first time, that ends the stage being recorded.
The next stage repeats the call, now with the number among its arguments, and the rest is ordinary operators.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusee import _native
from fusee._record.values import Values

aten = torch.ops.aten

# So many bins take no time to speak of, however few the elements are.
_FREE_BINS = 4096


class Question(NamedTuple):
    """Names a number within one node of Dynamo's graph, which may call several operators that ask."""

    topic: str
    ordinal: int

    @property
    def wants_tensor(self) -> bool:
        """Whether the answer is the whole tensor, which the next stages then need not compute again."""
        return self.topic == "keep"


class NeedsStages(_native.Unsupported):
    """The graph cannot be one program, since the host must look at a result on the way."""


class Unanswered(NeedsStages):
    def __init__(self, question: Question, tensor: torch.Tensor) -> None:
        super().__init__("it needs a number or a size that depends on data")
        self.question = question
        self.tensor = tensor


class NeedsPyTorch(NeedsStages):
    """There is no rule for the operator, so only running it can tell."""

    def __init__(self, origin: str, is_custom: bool) -> None:
        super().__init__(f"{origin} (it gives a number or a size that depends on data)")
        self.is_custom = is_custom


class Answers:
    def __init__(self, values: Values) -> None:
        self._values = values
        self.begin_node({})
        # By the mask's storage, since a write to that makes them stale.
        self._counts: dict[int, dict[int, Any]] = collections.defaultdict(dict)

    def begin_node(self, known: dict[Question, Any]) -> None:
        self._known = known
        self._asked: collections.Counter[str] = collections.Counter()
        self._written: set[int] = set()
        self.has_called_out = False

    def note_write(self, target: torch.Tensor) -> None:
        storage = self._values[target].storage
        self._written.add(storage)
        self._counts.pop(storage, None)

    def has_effects(self, operands: Sequence[Any]) -> bool:
        """Whether the node, with these operands, has already done something that must not be repeated."""
        tensors = (operand for operand in operands if isinstance(operand, torch.Tensor))
        return self.has_called_out or any(self._values[tensor].storage in self._written for tensor in tensors)

    def ask(self, topic: str, tensor: torch.Tensor) -> Any:
        """The one element of `tensor`. Unless the topic is "item" it is a size, or negative for bad operands."""
        question = Question(topic, self._asked[topic])
        self._asked[topic] += 1
        if question not in self._known:
            raise Unanswered(question, tensor)
        return self._known[question]

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, computed by one stage for all that repeat the node."""
        kept: torch.Tensor = self.ask("keep", tensor)
        for own, size in zip(kept.shape, tensor.shape, strict=True):
            torch._check(own == size)
        return kept

    def count_nonzero(self, x: torch.Tensor) -> Any:
        """A mask that selects from several tensors is asked about once."""
        counts = self._counts[self._values[x].storage]
        if statically_known_true(x.numel() == 0):
            return 0
        # Every call takes an ordinal, so that the numbering does not depend on what earlier nodes asked.
        topic = f"nonzero {self._asked['nonzero']}"
        self._asked["nonzero"] += 1
        if id(x) not in counts:
            counts[id(x)] = self.ask(topic, x.bool().sum())
        return counts[id(x)]


def _item(answers: Answers, x: Any) -> Any:
    return NotImplemented if x.constant is not None else answers.ask("item", x)


def _assert(answers: Answers, condition: Any, message: str) -> None:
    """Becomes a guard. A call that breaks it is recorded anew, and raises here."""
    torch._check(condition, lambda: message)


def _nonzero(answers: Answers, x: torch.Tensor) -> torch.Tensor:
    rows = torch.nonzero_static(x, size=answers.count_nonzero(x))
    # Eager stores the coordinates a dimension at a time.
    return rows.t().clone(memory_format=torch.contiguous_format).t()


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(answers: Answers, x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    positions: list[Any] = []
    for index in indices:
        if not _is_mask(index):
            positions.append(index)
            continue
        for own, size in zip(index.shape, x.shape[len(positions) :], strict=False):
            torch._check_index(own == size, lambda: "the shape of a mask does not match its tensor's")
        positions += _nonzero(answers, index).unbind(1)
    return positions


def _index(answers: Answers, x: torch.Tensor, indices: Sequence[Any]) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    return aten.index.Tensor(x, _without_masks(answers, x, indices))


def _putting(op: OpOverload) -> Callable[..., Any]:
    def put(answers: Answers, x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, *rest: Any) -> Any:
        given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        if not any(_is_mask(index) for _, index in given):
            return NotImplemented
        dim, mask = given[0]
        is_uniform = statically_known_true(values.numel() == 1) or values.dim() <= x.dim() - dim - mask.dim()
        if len(given) == 1 and is_uniform:  # A `where`, which needs no count.
            return NotImplemented
        return op(x, _without_masks(answers, x, indices), values, *rest)

    return put


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def assign(x: Any, index: Any, value: Any) -> None:
    """`x[index] = value`. Under a mask, PyTorch's would make a special case of a value with one row."""
    parts = index if isinstance(index, tuple) else (index,)
    indices = [part if isinstance(part, torch.Tensor) and part.dim() else None for part in parts]
    is_plain = all(own is not None or _is_whole(part) for own, part in zip(indices, parts, strict=True))
    has_symbolic_rows = isinstance(value, torch.Tensor) and value.dim() and isinstance(value.shape[0], torch.SymInt)
    if has_symbolic_rows and is_plain and any(map(_is_mask, indices)) and value.device == x.device:
        aten.index_put_.default(x, indices, value)
    else:
        x[index] = value


def _masked_select(answers: Answers, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    torch._check(mask.dtype == torch.bool, lambda: "masked_select needs a mask of bools")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _repeat_interleave(answers: Answers, repeats: torch.Tensor, *, output_size: Any = None) -> Any:
    if output_size is not None:
        return NotImplemented
    total = answers.ask("repeats", torch.where((repeats < 0).any(), -1, repeats.sum()))
    torch._check(total >= 0, lambda: "repeats can not be negative")
    return aten.repeat_interleave.Tensor(repeats, output_size=total)


def _bincount(
    answers: Answers, x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0
) -> torch.Tensor:
    torch._check(x.dim() == 1 and not x.is_floating_point(), lambda: "bincount needs a vector of integers")
    torch._check(minlength >= 0, lambda: "bincount needs a minlength that is not negative")
    x = x.long()
    # One pass finds both the largest element and a negative one.
    invalid = torch.iinfo(torch.int64).max
    needed = torch.cat([torch.where(x < 0, invalid, x + 1), x.new_full([1], minlength)]).amax()
    bins = answers.ask("bins", torch.where(needed == invalid, -1, needed))
    torch._check(bins >= 0, lambda: "bincount only supports non-negative inputs")
    if weights is None:
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    torch._check(weights.shape == x.shape, lambda: "bincount needs one weight for each element")
    return weights.new_zeros([bins]).index_add(0, x, weights)


def _runs(answers: Answers, vector: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The first element of each run of equal ones, each element's run, and the runs' lengths."""
    places = torch.arange(vector.shape[0], device=vector.device)
    is_first = (places == 0) | (vector != torch.constant_pad_nd(vector, [1, 0])[:-1])
    starts = is_first.nonzero()[:, 0]
    ends = torch.cat([starts, starts.new_full([1], vector.shape[0])])[1:]
    return vector[starts], is_first.cumsum(0) - 1, ends - starts


def _unique_consecutive(
    answers: Answers, x: torch.Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    if dim is not None:
        return NotImplemented
    firsts, run, lengths = _runs(answers, x.flatten())
    return firsts, run.view(x.shape) if return_inverse else run[:0], lengths if return_counts else lengths[:0]


def _dense_range(answers: Answers, integers: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The least element, and how many values lie from there to the greatest: 0 if those are too many to count."""
    limits = torch.iinfo(torch.int64)
    low = torch.cat([integers, integers.new_full([1], limits.max)]).amin()
    high = torch.maximum(low, torch.cat([integers, integers.new_full([1], limits.min)]).amax())
    # A difference that overflows is negative.
    is_dense = (high - low >= 0) & (high - low <= integers.shape[0] + _FREE_BINS)
    return low, answers.ask("span", torch.where(is_dense, high - low + 1, 0))


def _unique(
    answers: Answers, x: torch.Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    vector = x.flatten()
    if x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        low, span = _dense_range(answers, vector.long())
        if span > 0:  # Counting is quicker than sorting.
            bins = vector.long() - low
            counts = bins.new_zeros([span]).index_add(0, bins, torch.ones_like(bins))
            present = counts.nonzero()[:, 0]
            inverse = (counts.bool().cumsum(0) - 1)[bins].view(x.shape) if return_inverse else bins[:0]
            return (present + low).to(x.dtype), inverse, counts[present] if return_counts else bins[:0]
    order = answers.keep(vector.argsort(stable=True)) if return_inverse else None
    ascending = answers.keep(vector.sort()[0]) if order is None else vector[order]
    firsts, run, lengths = _runs(answers, ascending)
    inverse = run[:0] if order is None else run.scatter(0, order, run).view(x.shape)
    return firsts, inverse, lengths if return_counts else lengths[:0]


# Each takes the answers and the operator's arguments, and returns NotImplemented for a call that needs no number.
RULES: dict[OpOverload, Callable[..., Any]] = {
    aten._local_scalar_dense.default: _item,
    aten._assert_scalar.default: _assert,
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.bincount.default: _bincount,
    aten.unique_consecutive.default: _unique_consecutive,
    aten._unique2.default: _unique,
    **{op: _putting(op) for op in (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)},
}
