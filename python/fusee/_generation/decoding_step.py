"""One step of a transformers model over a cache of keys and values that is written in place."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from fusee import _native
from fusee._core.dtensors import is_dtensor, shard_of
from fusee._generation.architecture import base_model, layer_configs

# Which sizes of `Step.forward`'s arguments are the same.
CACHE_DIMS = {0: "batch", 2: "capacity"}
TABLE_DIMS = {0: "batch", 1: "capacity"}


class OtherHeads(Exception):
    """A layer has keys for another number of heads than its cache, as when ranks share them."""

    def __init__(self, keys: torch.Tensor, layer: int) -> None:
        self.heads, self.layer = int(keys.shape[1]), layer


class _Layer(CacheLayerMixin):
    """Holds every position, also where attention has a window: the mask sees to that."""

    is_compileable = True
    is_sliding = False

    def __init__(self, number: int, keys: Any, values: Any, filled: torch.Tensor, slots: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._number, self._filled, self._slots, self._capacity = number, filled, slots, keys.shape[2]
        self.is_written = False

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if keys.shape[1] != self.keys.shape[1]:
            raise OtherHeads(keys, self._number)
        if self.is_written or not keys.shape[3] == values.shape[3] == self.keys.shape[3]:
            raise _native.Unsupported(f"its layer {self._number} does not cache one key and value of its heads' size")
        self.is_written = True
        self.keys.index_copy_(2, self._slots, keys.to(self.keys.dtype))
        self.values.index_copy_(2, self._slots, values.to(self.values.dtype))
        return self.keys.to(keys.dtype), self.values.to(values.dtype)

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def get_mask_sizes(self, *_: Any) -> tuple[Any, int]:
        return self._capacity, 0

    def get_seq_length(self) -> torch.Tensor:
        return self._filled

    def get_max_length(self) -> Any:
        return self._capacity

    get_max_cache_shape = get_max_length


class _RightAlignedLayer(_Layer):
    """For attention that takes the queries for the last keys. To it, the empty slots look like left padding."""

    def __init__(self, number: int, keys: Any, values: Any, filled: torch.Tensor, slots: torch.Tensor) -> None:
        super().__init__(number, keys, values, filled, slots)
        self._before = torch.zeros_like(filled) + (self._capacity - slots.shape[0])
        # The slot that each place shows, or a negative number for padding.
        self.shown = torch.arange(self._capacity, device=slots.device) - (self._before - filled)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (whole.index_select(2, self.shown.clamp(min=0)) for whole in super().update(keys, values))
        return keys, values

    def get_seq_length(self) -> torch.Tensor:
        return self._before


class Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        parameters = inspect.signature(type(base_model(model)).forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._takes = [name for name in ("position_ids", "cache_position", "logits_to_keep") if name in parameters]
        # GPT-Neo cuts its window out of a table by the numbers of queries and keys.
        self._layer = _RightAlignedLayer if model.config.model_type == "gpt_neo" else _Layer

    def forward(
        self,
        tokens: torch.Tensor,
        filled: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        keys: list[torch.Tensor],
        values: list[torch.Tensor],
    ) -> torch.Tensor:
        """`mask` and `positions` have an entry for each slot of the cache, of which `filled` are in use. The tokens and
        the last one's logits are in the host's memory."""
        tokens = tokens.to(mask.device)
        slots = filled + torch.arange(tokens.shape[1], device=mask.device)
        layers = [self._layer(i, k, v, filled, slots) for i, (k, v) in enumerate(zip(keys, values, strict=True))]
        if isinstance(first := layers[0], _RightAlignedLayer):
            mask = mask.index_select(1, first.shown.clamp(min=0)) & (first.shown >= 0)
        optional = {"position_ids": positions.index_select(1, slots), "cache_position": slots, "logits_to_keep": 1}
        extras = {self._cache_name: Cache(layers=layers), **{name: optional[name] for name in self._takes}}
        logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=True, return_dict=True, **extras).logits
        if not any(layer.is_written for layer in layers):
            raise _native.Unsupported("it leaves the cache that it is given unused")
        filled += tokens.shape[1]
        return logits[:, -1].float().cpu().clone(memory_format=torch.contiguous_format)


class WithoutCache(torch.nn.Module):
    """The logits for whole texts. Its weights have the names that they have in a `Step`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.model(*args, **{**kwargs, "use_cache": False, "return_dict": True}).logits


def cache_shapes(model: Any) -> list[tuple[int, int]]:
    """For each layer, the number of heads that it has keys and values for, and their size."""
    configs = layer_configs(model)
    shapes = [_cache_shape(config) for config in configs]
    # For a sharded model this is a guess, which spares a warm start the trace that would correct it.
    projection = next((x for name, x in model.named_parameters() if name.endswith("k_proj.weight")), None)
    if is_dtensor(projection):
        shapes = [(max(len(shard_of(projection)) // size, 1), size) for _, size in shapes]
    return shapes if len(shapes) > 1 else shapes * configs[0].num_hidden_layers


def _cache_shape(config: Any) -> tuple[int, int]:
    heads = config.num_attention_heads
    shared = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or heads
    return shared, getattr(config, "head_dim", None) or config.hidden_size // heads
