"""The steps that are compiled: a transformers model over pools of keys, values and states, which tables index.

`src/generate/model.h` describes the arguments.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, EncoderDecoderCache, LinearAttentionLayer
from transformers.modeling_outputs import BaseModelOutput

from fusee import _native
from fusee._generation.architecture import Architecture, base_model, cache_argument
from fusee._generation.layout import KeyShape, Layer, Layout, OtherShape, ReadsLength
from fusee._generation.rope import with_reach


def _write(pool: torch.Tensor, slots: torch.Tensor, entries: torch.Tensor) -> None:
    """`slots` are [rows, tokens], and `entries` [rows, heads, tokens, size]."""
    pool.index_copy_(1, slots.flatten(), entries.transpose(0, 1).flatten(1, 2).to(pool.dtype))


def _read(pool: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return pool[torch.arange(pool.shape[0], device=pool.device)[:, None], slots[:, None]].to(dtype)


def _check_shape(number: int, keys: torch.Tensor, values: torch.Tensor, pools: list[torch.Tensor]) -> None:
    if keys.dim() != 4 or values.dim() != 4 or keys.shape[1] != values.shape[1]:
        raise _native.Unsupported(f"its layer {number} does not cache keys and values with the same heads")
    found = keys.shape[1], keys.shape[3], values.shape[3]
    if found != (pools[0].shape[0], pools[0].shape[2], pools[1].shape[2]):
        raise OtherShape(number, KeyShape(*map(int, found)))


class _Keys(CacheLayerMixin):
    """Gives every column of its table, also where attention has a window: the mask sees to that."""

    is_compileable = True
    is_sliding = False

    def __init__(self, number: int, pools: list[torch.Tensor], read: Any, written: Any) -> None:
        self.keys: Any = None
        self.values: Any = None
        self.is_initialized, self.is_written = True, False
        self._number, self._pools, self._read, self._written = number, pools, read, written

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_written or not self._pools:
            raise _native.Unsupported(f"its layer {self._number} caches keys more often than its config says")
        _check_shape(self._number, keys, values, self._pools)
        self.is_written = True
        _write(self._pools[0], self._written, keys)
        _write(self._pools[1], self._written, values)
        return _read(self._pools[0], self._read, keys.dtype), _read(self._pools[1], self._read, values.dtype)

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        pass

    def get_mask_sizes(self, *_: Any) -> Any:
        raise _native.Unsupported(f"it asks the cache's layer {self._number} itself for its sizes")

    get_seq_length = get_max_length = get_max_cache_shape = get_mask_sizes


class _States(LinearAttentionLayer):
    """A sequence's first step reads the blank slot, whose zeros stand for no state."""

    def __init__(self, layer: Layer, pools: list[torch.Tensor], read: torch.Tensor) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=1 + max(state.number for state in layer.states))
        self._states = list(zip(layer.states, pools, strict=True))
        self.device, self.dtype = read.device, pools[0].dtype
        self.cumulative_length_linear = read.new_zeros(())
        for state, pool in self._states:
            getattr(self, state.name)[state.number] = pool.index_select(0, read)
            getattr(self, f"is_{state.name}_initialized")[state.number] = True
            self.has_previous_state[state.number] = True
            if state.name == "conv_states":
                self.conv_kernel_size[state.number] = state.sizes[-1]

    def write_back(self, slots: torch.Tensor) -> None:
        for state, pool in self._states:
            pool.index_copy_(0, slots, getattr(self, state.name)[state.number].to(pool.dtype))


class _StatesAndKeys(_States, _Keys):
    def __init__(self, keys: tuple[Any, ...], states: tuple[Any, ...]) -> None:
        _Keys.__init__(self, *keys)
        _States.__init__(self, *states)


class _Cache(Cache):
    def __init__(self, layers: list[Any], filled: Any, capacity: Any, tells_length: bool) -> None:
        super().__init__(layers=layers)
        self._filled, self._capacity, self._tells_length = filled, capacity, tells_length

    def get_query_offset(self, *_: Any, **__: Any) -> Any:
        return self._filled

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        if not self._tells_length:
            raise ReadsLength
        return self._filled

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[Any, int]:
        return self._capacity, 0

    def get_max_length(self, *_: Any, **__: Any) -> Any:
        return self._capacity

    get_max_cache_shape = get_max_length


class _BothCaches(EncoderDecoderCache):
    def get_query_offset(self, *_: Any, **__: Any) -> Any:
        return self.self_attention_cache.get_query_offset()


def _take(tensors: Iterator[torch.Tensor], count: int) -> list[torch.Tensor]:
    return [next(tensors) for _ in range(count)]


class Step(torch.nn.Module):
    def __init__(self, model: Any, architecture: Architecture, layout: Layout) -> None:
        super().__init__()
        self.model = model
        self._layers, self._pools, self._has_encoder = layout.layers, tuple(layout.pools), layout.has_encoder
        self._tells_length = not layout.ignores_padding or architecture.has_harmless_length
        self._has_varying_rope = architecture.rope_limit is not None
        self._cache_name = cache_argument(model)
        parameters = inspect.signature(type(base_model(model)).forward).parameters
        optional = ("position_ids", "decoder_position_ids", "cache_position", "logits_to_keep")
        self._takes = [name for name in optional if name in parameters]

    def forward(
        self,
        numbers: torch.Tensor,
        tokens: torch.Tensor,
        tables: torch.Tensor,
        sources: torch.Tensor | None,
        full: list[torch.Tensor],
        windowed: list[torch.Tensor],
        states: list[torch.Tensor],
        encoded: list[torch.Tensor],
        embeddings: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """All but the pools are in the host's memory, and so are the logits."""
        device = (full or windowed or states)[0].device
        numbers, tokens, tables = numbers.to(device), tokens.to(device), tables.to(device)
        filled, mask = numbers[0], tables[0] != 0
        if not (full or windowed):
            mask = mask[:, -tokens.shape[2] :]
        layers = self._cache_layers(tokens, tables, {"full": full, "windowed": windowed, "states": states})
        cache: Any = _Cache(layers, filled, tables.shape[2], self._tells_length)
        columns = filled + torch.arange(tokens.shape[2], device=device)
        optional = {"cache_position": columns, "logits_to_keep": 1}
        optional["decoder_position_ids" if self._has_encoder else "position_ids"] = tokens[1]
        inputs = {name: optional[name] for name in self._takes if name in optional}
        if sources is None:
            inputs |= {"input_ids": tokens[0]} if embeddings is None else {"inputs_embeds": embeddings.to(device)}
            inputs["attention_mask"] = mask
        else:
            inputs |= {"decoder_input_ids": tokens[0], "decoder_attention_mask": mask}
            cache = self._with_sources(cache, sources.to(device), encoded, inputs)
        model = with_reach(self.model, numbers[1]) if self._has_varying_rope else self.model
        logits = model(use_cache=True, return_dict=True, **{self._cache_name: cache}, **inputs).logits
        if not states and not any(layer.is_written for layer in layers):
            raise _native.Unsupported("it leaves the cache that it is given unused")
        for layer in layers:
            if isinstance(layer, _States):
                layer.write_back(tokens[2 + self._pools.index("states"), :, -1])
        return logits[:, -1].float().cpu().clone(memory_format=torch.contiguous_format)

    def _cache_layers(self, tokens: torch.Tensor, tables: torch.Tensor, pools: dict[str, Any]) -> list[Any]:
        names = [name for name in self._pools if name in pools]
        read = {name: tables[1 + number] for number, name in enumerate(names)}
        written = {name: tokens[2 + number] for number, name in enumerate(names)}
        tensors = {name: iter(pool) for name, pool in pools.items()}
        layers: list[Any] = []
        for number, layer in enumerate(self._layers):
            pool = layer.pool
            keys = (number, _take(tensors[pool], 2), read[pool], written[pool]) if pool else (number, [], None, None)
            if not layer.states:
                layers.append(_Keys(*keys))
                continue
            states = layer, _take(tensors["states"], len(layer.states)), read["states"][:, 0]
            layers.append(_StatesAndKeys(keys, states) if pool else _States(*states))
        return layers

    def _with_sources(self, cache: Cache, sources: torch.Tensor, encoded: list[Any], inputs: dict[str, Any]) -> Any:
        """The encoder's result is there only for its sizes, since the layers find its keys in the cache."""
        dtype, layers = self.model.dtype, []
        for number in range(len(self._layers)):
            layers.append(_Keys(number, [], None, None))
            layers[-1].keys, layers[-1].values = (_read(pool, sources, dtype) for pool in encoded[2 * number :][:2])
        hidden = torch.zeros((), dtype=dtype, device=sources.device).expand(
            *sources.shape, self.model.config.hidden_size
        )
        inputs |= {"encoder_outputs": BaseModelOutput(hidden), "attention_mask": sources != 0}
        return _BothCaches(cache, _Cache(layers, 1, sources.shape[1], True))


class EncoderStep(torch.nn.Module):
    """Writes the keys and values of cross-attention. Nothing reads the rest of the decoder, so that is not run."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._cache_name = model, cache_argument(model)
        self._main_input = base_model(model).main_input_name

    def forward(self, source: torch.Tensor, mask: torch.Tensor, slots: torch.Tensor, encoded: list[Any]) -> None:
        device, cache = encoded[0].device, EncoderDecoderCache(DynamicCache(), DynamicCache())
        source, mask, slots = source.to(device), mask.to(device), slots.to(device)
        start = torch.zeros(1, 1, dtype=torch.int64, device=device)
        name = "inputs_embeds" if self._main_input == "input_ids" and source.dim() == 3 else self._main_input
        inputs = {name: source, self._cache_name: cache}
        self.model(attention_mask=mask, decoder_input_ids=start, use_cache=True, **inputs)
        if 2 * len(cache.cross_attention_cache.layers) != len(encoded):
            raise _native.Unsupported("not all layers of its decoder cache the encoder's keys")
        for number, layer in enumerate(cache.cross_attention_cache.layers):
            pools = encoded[2 * number :][:2]
            _check_shape(number, layer.keys, layer.values, pools)
            _write(pools[0], slots, layer.keys)
            _write(pools[1], slots, layer.values)


class WithoutCache(torch.nn.Module):
    """The logits for whole texts. Its weights have the names that they have in a `Step`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.model(*args, **{**kwargs, "use_cache": False, "return_dict": True}).logits
