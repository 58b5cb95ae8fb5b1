"""Starts a program's collectives on the user's process groups, on the program's own memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusee._core.internals import distributed as internals

Finish = Callable[[], Any]

# Gloo's ring takes two steps for each other rank. One exchange with all sends more, but is quicker up to here.
_MOST_SURPLUS_BYTES = 1 << 17
_REDUCTIONS = {name.lower(): value for name, value in dist.ReduceOp.RedOpType.__members__.items()}


class Disagreement(ValueError):
    """All ranks raise it together."""


def start(group: Any, kind: str, how: str, sent: torch.Tensor, received: torch.Tensor, counts: Sequence[int]) -> Finish:
    """Both tensors are contiguous. What this returns waits until `received` is filled."""
    ranks = group.size()
    if kind == "all_reduce":
        return _reduce(group, how, received if received.data_ptr() == sent.data_ptr() else received.copy_(sent))
    if kind == "reduce_scatter":
        return _reduce_and_scatter(group, how, sent, received)
    if kind == "agree":
        return _then(internals.all_gather(group, received, sent), lambda: _compare_checksums(received))
    if kind == "all_to_all":
        return group.alltoall_base(_as_bytes(received), _as_bytes(sent), counts[ranks:], counts[:ranks]).wait
    sent, received = _as_bytes(sent).view(-1), _as_bytes(received).view(-1)
    if kind == "all_gather":
        return internals.all_gather(group, received, sent).wait
    outgoing, incoming = [0] * ranks, [0] * ranks
    outgoing[(group.rank() + counts[0]) % ranks] = incoming[(group.rank() - counts[0]) % ranks] = len(sent)
    return group.alltoall_base(received, sent, incoming, outgoing).wait


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """No transport knows every dtype."""
    return tensor.unsqueeze(-1).view(torch.uint8)


def _then(work: Any, rest: Finish) -> Finish:
    def finish() -> None:
        work.wait()
        rest()

    return finish


def _is_sum_by_gloo(group: Any, how: str, tensor: torch.Tensor) -> bool:
    is_float_sum = how == "sum" and tensor.is_floating_point()
    return is_float_sum and tensor.is_cpu and "gloo" in internals.backend_of(group, tensor.device).name()


def _reduce(group: Any, how: str, tensor: torch.Tensor) -> Finish:
    rank, ranks = group.rank(), group.size()
    if ranks == 1 or not _is_sum_by_gloo(group, how, tensor) or (ranks - 2) * tensor.nbytes > _MOST_SURPLUS_BYTES:
        return group.allreduce([tensor], _options(dist.AllreduceOptions, how)).wait
    own = tensor.view(1, -1)
    others = own.new_empty(ranks - 1, own.shape[1])
    counts = [int(other != rank) for other in range(ranks)]
    work = group.alltoall_base(others, own.expand_as(others).contiguous(), counts, counts)
    if ranks == 2:
        return _then(work, lambda: own.add_(others))
    # In the same order on every rank, so that all get the same bits.
    return _then(work, lambda: torch.sum(torch.cat([others[:rank], own, others[rank:]]), 0, keepdim=True, out=own))


def _reduce_and_scatter(group: Any, how: str, sent: torch.Tensor, received: torch.Tensor) -> Finish:
    if not _is_sum_by_gloo(group, how, sent):
        return internals.reduce_scatter(group, received, sent, _options(dist.ReduceScatterOptions, how)).wait
    # Gloo's own is an all-reduce, which sends twice as much.
    terms = sent.new_empty(group.size(), received.numel())
    work = group.alltoall_base(terms, sent.view_as(terms), [], [])
    return _then(work, lambda: torch.sum(terms, 0, out=received.view(-1)))


def _options(kind: type, how: str) -> Any:
    if how not in _REDUCTIONS:
        raise ValueError(f"fusee: there is no reduction {how!r}.")
    options = kind()
    options.reduceOp = _REDUCTIONS[how]
    return options


def _compare_checksums(checksums: torch.Tensor) -> None:
    if len(set(checksums.tolist())) > 1:
        raise Disagreement(
            "fusee: sequence parallelism needs the residual, and the weights and scales of the norms, to be the same "
            "on all ranks, but they differ. Switch it off with options={'passes': {'sequence_parallel': False}}."
        )
