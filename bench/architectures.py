"""Builds any architecture of timm or transformers by name, with inputs of a given batch and size."""

import contextlib
import inspect
from typing import Any

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

Inputs = dict[str, torch.Tensor]
Workload = tuple[torch.nn.Module, Inputs]


def text(batch: int, length: int, vocabulary: int = 30000) -> Inputs:
    """Token ids and a mask; in a batch, every second row is a quarter padding."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1::2, length * 3 // 4 :] = 0
    return dict(input_ids=torch.randint(1, vocabulary, (batch, length)), attention_mask=mask)


def image(side: int = 224, batch: int = 1, channels: int = 3) -> Inputs:
    return dict(pixel_values=torch.randn(batch, channels, side, side))


def from_timm(architecture: str, batch: int, size: int | None) -> Workload:
    """`size` is the side of the image; by default, the published one."""
    import timm

    if not timm.is_model(architecture):
        raise ValueError(f"timm has no architecture '{architecture}'; timm.list_models() gives the names")
    published = timm.get_pretrained_cfg(architecture, allow_unregistered=True)
    settings = {"img_size": size} if size and published and published.fixed_input_size else {}
    model = timm.create_model(architecture, **settings)
    channels, height, width = model.pretrained_cfg["input_size"]
    argument = next(iter(inspect.signature(model.forward).parameters))
    return model, {argument: torch.randn(batch, channels, size or height, size or width)}


def from_transformers(model_type: str, batch: int, size: int | None) -> Workload:
    """The base model in its default configuration. `size` counts tokens, an image's side, samples or frames."""
    if model_type not in MODEL_MAPPING_NAMES:
        raise ValueError(f"transformers has no model type '{model_type}'; a config.json gives it as model_type")
    config = hf.AutoConfig.for_model(model_type)
    text_config = config.get_text_config()
    config.use_cache = text_config.use_cache = False
    if size and isinstance(getattr(config, "image_size", None), int):
        config.image_size = size
    model = hf.AutoModel.from_config(config, dtype=torch.float32)

    arguments = inspect.signature(model.forward).parameters
    vocabulary = min(getattr(text_config, "vocab_size", None) or 30000, 30000)
    inputs: Inputs = {}
    if model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(batch, size or 16000)
    elif model.main_input_name == "input_features":
        inputs["input_features"] = _speech_features(config, batch, size)
    elif "input_ids" in arguments:
        inputs = text(batch, size or 64, vocabulary)
    if "pixel_values" in arguments:
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None)
        side = side if isinstance(side, int) else (None if inputs else size) or 224
        inputs |= image(side, batch, getattr(vision, "num_channels", 3))
    if not inputs:
        raise ValueError(f"'{model_type}' takes neither text, images nor sound")
    if "decoder_input_ids" in arguments:
        inputs["decoder_input_ids"] = text(batch, 16, vocabulary)["input_ids"]
    return model, {name: value for name, value in inputs.items() if name in arguments}


def _speech_features(config: Any, batch: int, frames: int | None) -> torch.Tensor:
    if config.model_type == "whisper":  # It takes 30 seconds and nothing else, with the frames innermost.
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    for name in ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"):
        with contextlib.suppress(AttributeError):
            return torch.randn(batch, frames or 200, getattr(config, name))
    raise ValueError(f"the configuration of '{config.model_type}' does not say how many features a frame has")
