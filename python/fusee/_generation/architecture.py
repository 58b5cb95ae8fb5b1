"""What the engine has to know of a transformers model, and where that would give other tokens than `model.generate`.

`model.generate` reads a prompt at once, into a cache that grows. Fusee reads it in parts, into a cache with spare keys.
Most models cannot tell the difference. The others are either made up for, or refused here.
"""

import functools
import inspect
import sys
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from fusee import _native
from fusee._generation.refusing import defined_at
from fusee._generation.rope import kinds_of_rope

# transformers marks the models that work with a cache of a fixed size. These lack the mark, but have been compared.
_ENCODERS = {
    *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert"),
    *("rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
_UNMARKED = _ENCODERS | {
    *("aria_text", "ctrl", "dbrx", "doge", "ergo", "fuyu", "gpt_neo", "jetmoe", "moshi", "moss_transcribe_diarize"),
    *("mvp", "plbart", "trocr"),
}
# For each type of layer: whether it has keys, whether it has a state, and the name of its window in the config.
_LAYER_TYPES: dict[str, tuple[bool, bool, str | None]] = {
    "full_attention": (True, False, None),
    "sliding_attention": (True, False, "sliding_window"),
    "chunked_attention": (True, False, "attention_chunk_size"),
    **dict.fromkeys(("conv", "linear_attention", "mamba"), (False, True, None)),
    "hybrid": (True, True, None),
    "hybrid_sliding": (True, True, "sliding_window"),
    **dict.fromkeys(("moe", "mlp"), (False, False, None)),
}
# These ask their cache for its length, but use it only if they get no positions, or only for distances.
_HARMLESS_LENGTH = {"t5", "mt5", "umt5", "opt"}
_WINDOW_MASKS = {
    "sliding_window": "create_sliding_window_causal_mask",
    "attention_chunk_size": "create_chunked_causal_mask",
}

_GENERATION_METHODS = [name for name in vars(GenerationMixin) if callable(getattr(GenerationMixin, name))]
# These throw the cache away when the sequence outgrows the original context, and read it all again.
_REREADING = {f"{name}ForCausalLM.prepare_inputs_for_generation" for name in ("Phi3", "Phi4Multimodal", "Phimoe")}
# These only deal with other inputs, give the usual positions, ask for fewer logits, or drop a mask that shows all.
_HARMLESS = {
    f"{name}.prepare_inputs_for_generation"
    for name in (
        *("CTRLLMHeadModel", "RoCBertForCausalLM", "WhisperForConditionalGeneration", "Gemma3ForConditionalGeneration"),
        *("Gemma4ForConditionalGeneration", "Gemma4UnifiedForConditionalGeneration"),
        *(
            f"{kind}ForCausalLM"
            for kind in ("Mamba", "Mamba2", "FalconMamba", "Bamba", "FalconH1", "NemotronH", "Zamba2")
        ),
    )
}


def base_model(model: Any) -> Any:
    """The model inside PEFT's wrapper. Its `forward` names the arguments that the wrapper passes on."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def layer_configs(model: Any) -> list[Any]:
    """One for each layer if they differ, and otherwise just one."""
    config = model.config.get_text_config(decoder=True)
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def cache_argument(model: Any) -> str:
    parameters = inspect.signature(type(base_model(model)).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


class LayerKind(NamedTuple):
    config: Any
    has_keys: bool
    has_state: bool
    # How many keys its masks show a query, or 0 for all.
    window: int


class Architecture:
    """It is made anew for each call, since a config may change. Raises `Unsupported` for a model that is refused."""

    def __init__(self, model: Any) -> None:
        self._model, self._configs = base_model(model), layer_configs(model)
        config, kind = self._configs[0], self._model.config.model_type
        self._overrides = _overridden_methods(self._model)
        self._types = self._layer_types()
        self.has_encoder: bool = getattr(self._model.config, "is_encoder_decoder", False)
        self.has_states = any(_LAYER_TYPES.get(name, (False, False))[1] for name in self._types)
        if problem := self._problem() or _adapter_problem(model):
            raise _native.Unsupported(problem if ".py:" in problem else problem + defined_at(type(self._model)))
        self.layers = self._layers()
        self.logit_count: int = config.vocab_size
        embedding = (self._model.get_decoder() if self.has_encoder else self._model).get_input_embeddings()
        self.vocabulary: int = getattr(embedding, "num_embeddings", config.vocab_size)
        source = self._model.get_input_embeddings() if self.has_encoder else None
        self.source_vocabulary: int | None = getattr(source, "num_embeddings", None)
        self.context: int = max(getattr(config, "max_position_embeddings", None) or 0, 0)
        # Whisper's encoder takes features, and always gives so many positions.
        self.audio_positions = self._model.config.max_source_positions if kind == "whisper" and self.has_encoder else 0
        self._set_rope_limits()
        # GPT-Neo cuts its window out of a table by the numbers of queries and keys. States take the mask's end.
        self.most_keys: int | None = config.max_position_embeddings if kind == "gpt_neo" else None
        self.ends_with_queries = kind == "gpt_neo" or self.has_states
        self.longest_chunk = _scan_chunk(config) if self.has_states else None
        self.has_harmless_length = kind in _HARMLESS_LENGTH or self.ends_with_queries
        takes_positions = "position_ids" in inspect.signature(type(self._model).forward).parameters
        self.may_ignore_padding = self.has_harmless_length or (takes_positions and not self.has_encoder)
        # All that compiled steps and their pools are made for, besides what their traces watch.
        layers, rope = [layer[1:] for layer in self.layers], (self.rope_limit, self.has_dynamic_rope, self.rereads_at)
        self.facts = layers, rope, self.vocabulary, self.context, self._model.dtype, self._model.device

    def embedding_type(self) -> tuple[int, torch.dtype]:
        """The width and the dtype of `inputs_embeds`."""
        if self.audio_positions or "inputs_embeds" not in inspect.signature(type(self._model).forward).parameters:
            raise ValueError(f"fusee.generate: {type(self._model).__name__} takes no inputs_embeds.")
        return self._model.get_input_embeddings().weight.shape[1], self._model.dtype

    def check_length(self, longest: int, settings: dict[str, Any]) -> None:
        """Refuses what only some calls run into. `longest` is the length that the sequences may reach."""
        # The last token is never read.
        slots = longest - 1
        for name, size in self._windows().items():
            if slots > size and not self._masks_window(name):
                raise _native.Unsupported(
                    f"its config has {name}={size}, which its masks leave out, and the sequences may grow longer"
                )
        if self.most_keys is not None and slots > self.most_keys:
            raise ValueError(f"fusee.generate: this model reads at most {self.most_keys} tokens, not {slots}.")
        if self.rope_limit is not None and slots > self.rope_limit:
            for name, neutral in (("use_cache", True), ("prefill_chunk_size", None)):
                if settings[name] != neutral:
                    raise ValueError(
                        f"fusee.generate cannot honour {name}={settings[name]!r} with "
                        f"{'dynamic' if self.has_dynamic_rope else 'long'} RoPE past {self.rope_limit} tokens. "
                        f"Use model.generate, or pass {name}={neutral}."
                    )

    def check_prompts(self, mask: torch.Tensor) -> None:
        # What attention gives for a token that sees no other depends on the size of the cache.
        windows = self._windows()
        reach = 1 if "attention_chunk_size" in windows else min(windows.values(), default=mask.shape[1])
        if self._model.config.model_type == "gpt_neo":
            reach = self._model.config.window_size
        if not mask[:, -reach:].any(1).all():
            raise ValueError("fusee.generate: a prompt ends in padding that sees no token. Pad on the left.")
        # transformers hides padding from a state only in steps of several tokens.
        if self.has_states and (mask[:, :-1] & ~mask[:, 1:]).any():
            raise ValueError("fusee.generate: a model with recurrent layers takes padding only on the left.")

    def prepare_rope(self) -> None:
        """Long RoPE stores its second frequencies in the module on its first run, which a compiled step may not do."""
        if self.rope_limit is None:
            return
        position = torch.zeros(1, 1, dtype=torch.int64, device=self._model.device)
        for module in self._model.modules():
            for layer_type, kind in kinds_of_rope(module).items():
                stored = f"{layer_type}_long_inv_freq" if layer_type else "long_inv_freq"
                if kind == "longrope" and not hasattr(module, stored):
                    module(position.float(), position, *([layer_type] if layer_type else []))

    def _set_rope_limits(self) -> None:
        limits = [rope["original_max_position_embeddings"] for rope in self._ropes() if _is_long(rope)]
        dynamic = [rope for rope in self._ropes() if rope.get("rope_type") == "dynamic"]
        # Past this length, RoPE takes other frequencies for all the tokens of a call of `forward`.
        self.rope_limit: int | None = min([*limits, *[self.context] * len(dynamic)], default=None)
        self.has_dynamic_rope = bool(dynamic) or len(set(limits)) > 1
        self.context = int(self.context * min((rope["factor"] for rope in dynamic), default=1))
        # The length of a sequence at which all of it is read again.
        self.rereads_at = 0
        if limits and self._overrides.keys() & _REREADING:
            self.rereads_at = getattr(self._model.config, "original_max_position_embeddings", min(limits)) + 1

    def _layer_types(self) -> list[str]:
        config = self._configs[0]
        if types := getattr(config, "layer_types", None):
            return list(types)
        count = getattr(config, "num_decoder_layers", None) or getattr(config, "num_hidden_layers", 0)
        configs = self._configs if len(self._configs) > 1 else self._configs * count
        windows = [(name, window) for name, (_, _, window) in _LAYER_TYPES.items() if window]
        return [
            next((name for name, size in windows if getattr(each, size, None)), "full_attention") for each in configs
        ]

    def _layers(self) -> list[LayerKind]:
        configs = self._configs if len(self._configs) > 1 else self._configs * len(self._types)
        named = {window for name in self._types if (window := _LAYER_TYPES[name][2])}
        masked = {name for name in named if self._masks_window(name)}
        layers = []
        for config, name in zip(configs, self._types, strict=True):
            has_keys, has_state, window = _LAYER_TYPES[name]
            size = getattr(config, window, None) if window in masked else None
            layers.append(LayerKind(config, has_keys, has_state, size or 0))
        return layers

    def _problem(self) -> str | None:
        model, config = self._model, self._configs[0]
        name, kind = type(model).__name__, model.config.model_type
        if unknown := set(self._types) - _LAYER_TYPES.keys():
            return f"{name} has layers of the type {min(unknown)!r}, whose cache the engine lacks"
        has_keys = any(_LAYER_TYPES[each][0] for each in self._types)
        if (
            not self._types
            or getattr(config, "cross_attention_layers", None)
            or (has_keys and not hasattr(config, "num_attention_heads"))
        ):
            return f"{name} is not a decoder whose layers keep keys and values, or a state, in transformers' cache"
        if self.has_encoder and model.main_input_name != "input_ids" and kind != "whisper":
            return f"its encoder takes {model.main_input_name}, and not tokens"
        if (
            not getattr(config, "is_causal", True)
            or getattr(config, "use_bidirectional_attention", None) in (True, "all")
            or (kind in _ENCODERS and not config.is_decoder)
        ):
            return "its config makes attention bidirectional"
        if (
            not (getattr(model, "_can_compile_fullgraph", False) or kind in _UNMARKED or self.has_states)
            or (kind == "trocr" and not config.use_learned_position_embeddings)
            or (kind == "doge" and config.is_moe)
        ):
            return f"this {name} is not known to work with a cache of a fixed size"
        if has_keys and config._attn_implementation not in ALL_MASK_ATTENTION_FUNCTIONS:
            return f"its attention, {config._attn_implementation!r}, gets no mask to hide the cache's empty slots"
        if unknown := self._overrides.keys() - _REREADING - _HARMLESS - {"WhisperGenerationMixin.generate"}:
            return (
                f"it generates in a way of its own, through {min(unknown)}{defined_at(self._overrides[min(unknown)])}"
            )
        if unknown := {kind for rope in self._ropes() if "dynamic" in (kind := rope.get("rope_type", ""))} - {
            "dynamic"
        }:
            return f"its RoPE of the type {min(unknown)!r} changes its frequencies in a way of its own"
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


def _scan_chunk(config: Any) -> int:
    """A recurrent model reads a prompt one chunk of its scan at a time, so that no trace loops over the chunks."""
    # Under a trace, these take a scan that takes a function. Their step for one token has none.
    if hasattr(config, "use_associative_scan"):
        return 1
    return min(getattr(config, name, None) or 64 for name in ("chunk_size", "mamba_chunk_size"))


def _is_long(rope: dict[str, Any]) -> bool:
    return rope.get("rope_type") == "longrope"


def _overridden_methods(model: Any) -> dict[str, Any]:
    """What the model has in place of transformers' steps of generation, by qualified name."""
    found = {}
    for name in _GENERATION_METHODS:
        method = getattr(model, name)
        # A user may point `generate` at `fusee.generate`. A checkpoint's own `generate` is bound by a keyword.
        if name == "generate" and not (isinstance(method, functools.partial) and "model" in method.keywords):
            method = type(model).generate
        plain = getattr(GenerationMixin, name)
        if getattr(method, "__func__", method) is not getattr(plain, "__func__", plain):
            is_known = str(getattr(method, "__module__", None)).startswith("transformers.models.")
            found[method.__qualname__ if is_known else f"its own {name}"] = method
    return found


def _adapter_problem(model: Any) -> str | None:
    adapter = model.active_peft_config if model is not base_model(model) else None
    if adapter is not None and (adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None)):
        return "its adapter treats the prompt apart from the reply"
    return None
