"""The private names of `torch.distributed`, which some builds of PyTorch lack altogether."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fusee._core.internals.support import attribute, required

# The namespace of the operators that return a result to wait for.
FUNCTIONAL = "_c10d_functional"

if dist.is_available():
    with required():
        group_named: Any = dist.distributed_c10d._resolve_process_group
        store_of = dist.distributed_c10d._get_process_group_store
        _world = dist.distributed_c10d._world
        wait_tensor = torch.ops._c10d_functional.wait_tensor
        _ = dist.ProcessGroup._get_backend, dist.ProcessGroup._allgather_base, dist.ProcessGroup._reduce_scatter_base


def all_gather(group: Any, received: torch.Tensor, sent: torch.Tensor) -> Any:
    return group._allgather_base(received, sent)


def reduce_scatter(group: Any, received: torch.Tensor, sent: torch.Tensor, options: Any) -> Any:
    return group._reduce_scatter_base(received, sent, options)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(group: Any, device: torch.device) -> Any:
    with required():
        return backend_of(group, device).options._timeout


def ranks_of_groups() -> dict[Any, dict[int, int]]:
    return _world.pg_group_ranks


def group_names_of(mesh: Any) -> Any:
    """None for anything but a `DeviceMesh`."""
    return getattr(mesh, "_dim_group_names", None)


def functional_forms() -> tuple[dict[Any, Callable[..., Any]], dict[Any, str]]:
    """Dynamo's tables: the functional form of each collective, and the name of each reduction. Slow to import."""
    with required():
        from torch.distributed._functional_collectives import REDUCE_OP_TO_STR, traceable_collective_remaps
    return traceable_collective_remaps, REDUCE_OP_TO_STR


def sharding_propagation() -> list[tuple[type, str]]:
    """DTensor's methods that run an operator on fakes of whole tensors, only to learn its sizes and placements."""
    if "torch.distributed.tensor" not in sys.modules:
        return []
    with required():
        from torch.distributed.tensor._sharding_prop import ShardingPropagator

        names = ("propagate_op_sharding_non_cached", "_propagate_tensor_meta_non_cached")
        for name in names:
            attribute(ShardingPropagator, name)
    return [(ShardingPropagator, name) for name in names]
