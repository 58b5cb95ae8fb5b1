"""What each layer of a model keeps between steps, and so the tensors of the engine's pools."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers as hf

from fusee import _native
from fusee._core.dtensors import is_dtensor, shard_of
from fusee._generation.architecture import Architecture, cache_argument

# By the names of the steps' arguments, in the engine's order.
POOLS = ("full", "windowed", "states", "encoded")
_KINDS = {"states": _native.PoolKind.STATE, "encoded": _native.PoolKind.SOURCE}
# The attributes of transformers' recurrent layers.
STATE_NAMES = ("conv_states", "recurrent_states")


class KeyShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int


class State(NamedTuple):
    name: str
    number: int
    sizes: tuple[int, ...]
    dtype: torch.dtype


class Layer(NamedTuple):
    # The pool of its keys and values, if it has any.
    pool: str | None
    shape: KeyShape | None
    states: tuple[State, ...]


class OtherShape(Exception):
    """A layer's keys are not as its config suggests, as when ranks share the heads or the keys are compressed."""

    def __init__(self, layer: int, shape: KeyShape) -> None:
        self.layer, self.shape = layer, shape


class ReadsLength(Exception):
    """The model asks its cache for the length, and so may give other results after padding."""


@dataclass(frozen=True)
class Layout:
    layers: tuple[Layer, ...]
    # Of keys and values.
    dtype: torch.dtype
    has_encoder: bool
    ignores_padding: bool

    @staticmethod
    def guess(model: Any, architecture: Architecture, is_quantized: bool) -> "Layout":
        """The steps correct what is wrong, which takes longer than a start from the cache."""
        kinds = architecture.layers
        states = _states_of(model) if architecture.has_states else [()] * len(kinds)
        layers = [
            Layer(("windowed" if kind.window else "full") if kind.has_keys else None, shape, own)
            for kind, shape, own in zip(kinds, _key_shapes(model, architecture), states, strict=True)
        ]
        # As in llama.cpp, quantised weights go with keys and values in half precision.
        dtype = torch.float16 if is_quantized and model.dtype == torch.float32 else model.dtype
        return Layout(tuple(layers), dtype, architecture.has_encoder, architecture.may_ignore_padding)

    def corrected(self, finding: OtherShape | ReadsLength) -> "Layout":
        if isinstance(finding, ReadsLength):
            return replace(self, ignores_padding=False)
        wrong = self.layers[finding.layer].shape
        layers = [
            layer._replace(shape=finding.shape) if number >= finding.layer and layer.shape == wrong else layer
            for number, layer in enumerate(self.layers)
        ]
        return replace(self, layers=tuple(layers))

    @property
    def pools(self) -> list[str]:
        return [name for name in POOLS if self.tensors(name, 0, "meta")]

    def tensors(self, pool: str, slots: int, device: Any) -> list[torch.Tensor]:
        """Without contents, in the order of the layers. The slots are their dimension `slot_dim(pool)`."""
        if pool == "states":
            states = [state for layer in self.layers for state in layer.states]
            return [torch.empty(slots, *state.sizes, dtype=state.dtype, device=device) for state in states]
        has_pool = [layer.pool == pool or (pool == "encoded" and self.has_encoder) for layer in self.layers]
        shapes = [layer.shape for layer, has in zip(self.layers, has_pool, strict=True) if has and layer.shape]
        return [
            torch.empty(shape.heads, slots, size, dtype=self.dtype, device=device)
            for shape in shapes
            for size in (shape.key_size, shape.value_size)
        ]

    def pool_traits(self, architecture: Architecture) -> list[_native.PoolTraits]:
        window = max(kind.window for kind in architecture.layers)
        return [
            _native.PoolTraits(
                _KINDS.get(name, _native.PoolKind.KEYS),
                sum(tensor.nbytes for tensor in self.tensors(name, 1, "meta")),
                window if name == "windowed" else 0,
            )
            for name in self.pools
        ]


def slot_dim(pool: str) -> int:
    """A head's keys lie together, since a task of attention reads one head."""
    return 0 if pool == "states" else 1


def _key_shapes(model: Any, architecture: Architecture) -> list[KeyShape | None]:
    projection = next((x for name, x in model.named_parameters() if name.endswith("k_proj.weight")), None)

    def shape_in(config: Any) -> KeyShape:
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        if is_dtensor(projection):
            return KeyShape(max(len(shard_of(projection)) // size, 1), size, size)
        shared = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or heads
        return KeyShape(shared, size, size)

    return [shape_in(kind.config) if kind.has_keys else None for kind in architecture.layers]


def _states_of(model: Any) -> list[tuple[State, ...]]:
    """No config says what shapes they have, so the model reads a token into transformers' own cache."""
    cache = hf.DynamicCache(config=model.config)
    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    try:
        model(input_ids=token, use_cache=True, **{cache_argument(model): cache})
    except ValueError as error:
        raise _native.Unsupported(f"it does not work with transformers' own cache ({error})") from error
    if not all(isinstance(getattr(layer, name, {}), dict) for layer in cache.layers for name in STATE_NAMES):
        raise _native.Unsupported(f"transformers {hf.__version__} keeps recurrent states in an older form")
    return [
        tuple(
            State(name, number, tuple(state.shape[1:]), state.dtype)
            for name in STATE_NAMES
            for number, state in getattr(layer, name, {}).items()
            if state is not None
        )
        for layer in cache.layers
    ]
