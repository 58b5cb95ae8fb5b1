"""The reference workloads: public architectures at their published sizes.

Weights are random and seeded, so nothing is downloaded: timings are those of
the real checkpoints. `build(name)` returns a model and its keyword inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

Inputs = dict[str, torch.Tensor]

SMOLLM2_135M: dict[str, Any] = dict(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
    max_position_embeddings=8192,
    rms_norm_eps=1e-5,
)
MINILM_L6: dict[str, Any] = dict(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
DDPM_CIFAR10: dict[str, Any] = dict(
    sample_size=32,
    block_out_channels=(128, 256, 256, 256),
    down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    attention_head_dim=None,
    downsample_padding=0,
)


def text(batch: int, length: int, vocabulary: int = 30000) -> Inputs:
    """Token ids and a mask; in a batch, every second row is a quarter padding."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1::2, length * 3 // 4 :] = 0
    return dict(input_ids=torch.randint(1, vocabulary, (batch, length)), attention_mask=mask)


def image(side: int = 224) -> Inputs:
    return dict(pixel_values=torch.randn(1, 3, side, side))


WORKLOADS: dict[str, Callable[[], tuple[torch.nn.Module, Inputs]]] = {
    "minilm-1x16": lambda: (hf.BertModel(hf.BertConfig(**MINILM_L6)), text(1, 16)),
    "minilm-8x128": lambda: (hf.BertModel(hf.BertConfig(**MINILM_L6)), text(8, 128)),
    "bert-1x128": lambda: (hf.BertModel(hf.BertConfig()), text(1, 128)),
    "resnet50-1": lambda: (hf.ResNetModel(hf.ResNetConfig()), image()),
    "vit-base-1": lambda: (hf.ViTModel(hf.ViTConfig()), image()),
    "smollm2-1x128": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**SMOLLM2_135M, use_cache=False)), text(1, 128)),
}


def t5_small() -> tuple[torch.nn.Module, Inputs]:
    inputs = text(1, 128) | dict(decoder_input_ids=text(1, 32)["input_ids"])
    return hf.T5ForConditionalGeneration(hf.T5Config(use_cache=False)), inputs


def whisper_tiny_encoder() -> tuple[torch.nn.Module, Inputs]:
    return hf.WhisperModel(hf.WhisperConfig()).encoder, dict(input_features=torch.randn(1, 80, 3000))


def mobilenet_v2() -> tuple[torch.nn.Module, Inputs]:
    """Its batch norms get real statistics: without them the activations shrink to subnormals, which are slow."""
    model = hf.MobileNetV2Model(hf.MobileNetV2Config())
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(**image())
    return model, image()


def unet() -> tuple[torch.nn.Module, Inputs]:
    import diffusers

    return diffusers.UNet2DModel(**DDPM_CIFAR10), dict(sample=torch.randn(1, 3, 32, 32), timestep=torch.tensor([500]))


WIDE_WORKLOADS: dict[str, Callable[[], tuple[torch.nn.Module, Inputs]]] = {
    "t5-small-1x128": t5_small,
    "whisper-tiny-encoder": whisper_tiny_encoder,
    "mobilenetv2-1": mobilenet_v2,
    "convnext-tiny-1": lambda: (hf.ConvNextModel(hf.ConvNextConfig()), image()),
    "unet-cifar-1": unet,
    "bert-bf16-1x128": lambda: (hf.BertModel(hf.BertConfig()).bfloat16(), text(1, 128)),
}


def build(name: str) -> tuple[torch.nn.Module, Inputs]:
    torch.manual_seed(0)
    model, inputs = (WORKLOADS | WIDE_WORKLOADS)[name]()
    return model.eval(), inputs
