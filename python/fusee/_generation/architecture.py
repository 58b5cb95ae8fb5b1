"""Where a transformers model gives other tokens over Fusee's KV cache than in `model.generate`.

`model.generate` reads a prompt at once, into a cache that grows. Fusee reads it in parts, into a cache of a fixed size.
Most models cannot tell the difference. The others are either made up for, or refused here.
"""

import functools
import sys
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from fusee import _native

# transformers marks the models that work with a cache of a fixed size. These lack the mark, but have been compared.
_ENCODERS = {
    *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert"),
    *("rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
_UNMARKED = _ENCODERS | {
    *("aria_text", "ctrl", "dbrx", "doge", "ergo", "fuyu", "gpt_neo", "jetmoe", "moshi", "moss_transcribe_diarize"),
    *("mvp", "plbart", "trocr"),
}
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOW_MASKS = {
    "sliding_window": "create_sliding_window_causal_mask",
    "attention_chunk_size": "create_chunked_causal_mask",
}

_GENERATION_METHODS = [name for name in vars(GenerationMixin) if callable(getattr(GenerationMixin, name))]
# These throw the cache away when the sequence outgrows the original context, and read it all again.
_REREADING = {f"{name}ForCausalLM.prepare_inputs_for_generation" for name in ("Phi3", "Phi4Multimodal", "Phimoe")}
# These only deal with inputs other than tokens.
_HARMLESS = {
    f"{name}.prepare_inputs_for_generation"
    for name in (
        *("CTRLLMHeadModel", "RoCBertForCausalLM", "Gemma3ForConditionalGeneration"),
        *("Gemma4ForConditionalGeneration", "Gemma4UnifiedForConditionalGeneration"),
    )
}


def base_model(model: Any) -> Any:
    """The model inside PEFT's wrapper. Its `forward` names the arguments that the wrapper passes on."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def layer_configs(model: Any) -> list[Any]:
    """One for each layer if they differ, and otherwise just one."""
    config = model.config.get_text_config(decoder=True)
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


class Architecture:
    """It is made anew for each call, since a config may change. Raises `Unsupported` for a model that is refused."""

    def __init__(self, model: Any) -> None:
        self._model, self._configs = base_model(model), layer_configs(model)
        self._overrides = _overridden_methods(self._model)
        if problem := self._problem() or _adapter_problem(model):
            raise _native.Unsupported(problem)
        limits = [rope["original_max_position_embeddings"] for rope in self._ropes() if _is_long(rope)]
        # Past this length, long RoPE takes other frequencies for all the tokens of a call of `forward`.
        self.rope_limit: int | None = min(limits, default=None)
        # The length of a sequence at which all of it is read again.
        self.rereads_at: int | None = None
        if limits and self._overrides & _REREADING:
            self.rereads_at = getattr(self._model.config, "original_max_position_embeddings", min(limits)) + 1
        # GPT-Neo slices its table of masks by the cache's size.
        config = self._model.config
        self.most_slots: int | None = config.max_position_embeddings if config.model_type == "gpt_neo" else None

    def check_call(self, mask: torch.Tensor, longest: int, settings: dict[str, Any]) -> None:
        """Refuses what only some calls run into. `longest` is the length that the sequences may reach."""
        # The last token is never read.
        slots, windows = longest - 1, self._windows()
        for name, size in windows.items():
            if slots > size and not self._masks_window(name):
                raise _native.Unsupported(
                    f"its config has {name}={size}, which its masks leave out, and the sequences may grow longer"
                )
        if self.most_slots is not None and slots > self.most_slots:
            raise ValueError(f"fusee.generate: this model reads at most {self.most_slots} tokens, not {slots}.")
        if self.rope_limit is not None and slots > self.rope_limit:
            for name, neutral in (("use_cache", True), ("prefill_chunk_size", None)):
                if settings[name] != neutral:
                    raise ValueError(
                        f"fusee.generate cannot honour {name}={settings[name]!r} with long RoPE past "
                        f"{self.rope_limit} tokens. Use model.generate, or pass {name}={neutral}."
                    )
        # What attention gives for a token that sees no other depends on the size of the cache.
        reach = 1 if "attention_chunk_size" in windows else min(windows.values(), default=mask.shape[1])
        if self._model.config.model_type == "gpt_neo":
            reach = self._model.config.window_size
        if not mask[:, -reach:].any(1).all():
            raise ValueError("fusee.generate: a prompt ends in padding that sees no token. Pad on the left.")

    def prepare_rope(self) -> None:
        """Long RoPE stores its second frequencies in the module on its first run, which a compiled step may not do."""
        if self.rope_limit is None:
            return
        position = torch.zeros(1, 1, dtype=torch.int64, device=self._model.device)
        for module in self._model.modules():
            kinds = getattr(module, "rope_type", None)
            for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
                stored = f"{layer_type}_long_inv_freq" if layer_type else "long_inv_freq"
                if kind == "longrope" and not hasattr(module, stored):
                    module(position.float(), position, *([layer_type] if layer_type else []))

    def _problem(self) -> str | None:
        model, config = self._model, self._configs[0]
        name, kind = type(model).__name__, model.config.model_type
        if (
            set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
            or getattr(model.config, "is_encoder_decoder", False)
            or getattr(config, "cross_attention_layers", None)
            or not hasattr(config, "num_attention_heads")
        ):
            return f"{name} is not a decoder whose layers all keep keys and values"
        if (
            not getattr(config, "is_causal", True)
            or getattr(config, "use_bidirectional_attention", None) in (True, "all")
            or (kind in _ENCODERS and not config.is_decoder)
        ):
            return "its config makes attention bidirectional"
        if (
            not (getattr(model, "_can_compile_fullgraph", False) or kind in _UNMARKED)
            or (kind == "trocr" and not config.use_learned_position_embeddings)
            or (kind == "doge" and config.is_moe)
        ):
            return f"this {name} is not known to work with a cache of a fixed size"
        if config._attn_implementation not in ALL_MASK_ATTENTION_FUNCTIONS:
            return f"its attention, {config._attn_implementation!r}, gets no mask to hide the cache's empty slots"
        if unknown := self._overrides - _REREADING - _HARMLESS:
            return f"it generates in a way of its own, through {min(unknown)}"
        if any("dynamic" in rope.get("rope_type", "") for rope in self._ropes()):
            return "dynamic RoPE changes its frequencies as the sequence grows"
        return None

    def _ropes(self) -> list[dict[str, Any]]:
        """A config has one set of parameters, or one for each type of layer."""
        found = [getattr(config, "rope_parameters", None) or {} for config in self._configs]
        return [rope for each in found for rope in (each, *each.values()) if isinstance(rope, dict)]

    def _windows(self) -> dict[str, int]:
        """The smallest size of each kind of window that some layer has."""
        names = {"keep_window_size"}
        if (types := getattr(self._configs[0], "layer_types", None)) is None:
            names |= set(_WINDOW_MASKS)
        else:
            pairs = (("sliding_attention", "sliding_window"), ("chunked_attention", "attention_chunk_size"))
            names |= {name for layer_type, name in pairs if layer_type in types}
        sizes = {name: [size for config in self._configs if (size := getattr(config, name, None))] for name in names}
        return {name: min(found) for name, found in sorted(sizes.items()) if found}

    def _masks_window(self, name: str) -> bool:
        """transformers' cache drops the keys outside a config's window even if the model's code knows of no window."""
        classes = {base for kind in set(map(type, self._model.modules())) for base in kind.__mro__}
        sources = {sys.modules.get(kind.__module__) for kind in classes}
        return name in _WINDOW_MASKS and any(_WINDOW_MASKS[name] in vars(source) for source in sources if source)


def _is_long(rope: dict[str, Any]) -> bool:
    return rope.get("rope_type") == "longrope"


def _overridden_methods(model: Any) -> set[str]:
    """The qualified names of what the model has in place of transformers' steps of generation."""
    found = set()
    for name in _GENERATION_METHODS:
        method = getattr(model, name)
        # A user may point `generate` at `fusee.generate`. A checkpoint's own `generate` is bound by a keyword.
        if name == "generate" and not (isinstance(method, functools.partial) and "model" in method.keywords):
            method = type(model).generate
        plain = getattr(GenerationMixin, name)
        if getattr(method, "__func__", method) is not getattr(plain, "__func__", plain):
            is_known = str(getattr(method, "__module__", None)).startswith("transformers.models.")
            found.add(method.__qualname__ if is_known else f"its own {name}")
    return found


def _adapter_problem(model: Any) -> str | None:
    adapter = model.active_peft_config if model is not base_model(model) else None
    if adapter is not None and (adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)):
        return "its adapter treats the prompt apart from the reply"
    return None
