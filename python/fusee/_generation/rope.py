"""Long and dynamic RoPE choose their frequencies by the highest position that a call of the model sees: its reach.

The engine reads a batch in parts, so it says what the reach would have been. This code is traced with the step.
"""

from typing import Any

import torch

from fusee._core.internals import BUFFERS, SUBMODULES


def kinds_of_rope(module: torch.nn.Module) -> dict[str | None, str]:
    """By the type of layer, if they differ. Empty unless it is a rotary module whose frequencies vary."""
    kinds = vars(module).get("rope_type")
    kinds = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer_type: kind for layer_type, kind in kinds.items() if kind in ("longrope", "dynamic")}


def with_reach(module: Any, reach: torch.Tensor) -> Any:
    """The module with its rotary modules replaced. All else is shared, and the module itself stays as it is."""
    if kinds_of_rope(module):
        return _Rotary(module, reach)
    children = vars(module)[SUBMODULES]
    changed = {name: child if child is None else with_reach(child, reach) for name, child in children.items()}
    return module if all(changed[name] is children[name] for name in children) else _like(module, {SUBMODULES: changed})


def _like(module: Any, changes: dict[str, Any]) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | changes)
    return twin


class _Rotary:
    def __init__(self, module: Any, reach: torch.Tensor) -> None:
        self._module, self._reach = module, reach

    def __call__(self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        module, rest = self._module, () if layer_type is None else (layer_type,)
        kind = kinds_of_rope(module).get(layer_type)
        if kind == "longrope":
            farthest = (self._reach - 1).expand(position_ids.shape[0], 1)
            return tuple(table[:, :-1] for table in module(x, torch.cat([position_ids, farthest], 1), *rest))
        if kind == "dynamic":
            module = self._stretched(layer_type)
        return module(x, position_ids, *rest)

    def _stretched(self, layer_type: str | None) -> Any:
        """NTK scaling multiplies the base by `growth ** (size / (size - 2))`, where a head rotates `size` features."""
        module, prefix = self._module, f"{layer_type}_" if layer_type else ""
        config, original = module.config, getattr(module, f"{prefix}original_inv_freq")
        factor = (config.rope_parameters[layer_type] if layer_type else config.rope_parameters)["factor"]
        growth = (factor * self._reach / config.max_position_embeddings - (factor - 1)).clamp(min=1)
        count = original.shape[0]
        frequencies = original * growth ** (torch.arange(count, device=original.device) / (1 - count))
        buffers = vars(module)[BUFFERS] | {f"{prefix}inv_freq": frequencies}
        return _like(module, {"rope_type": {layer_type: "default"} if layer_type else "default", BUFFERS: buffers})
