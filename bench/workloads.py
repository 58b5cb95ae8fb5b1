"""The workloads: public architectures at their published sizes.

Weights are random and seeded, so nothing is downloaded: timings are those of the real checkpoints. `build(name)`
returns a model and its keyword inputs. A name is one of `NAMED`, or `timm/ARCHITECTURE` or `hf/MODEL_TYPE`, either
with an optional `:BATCH` or `:BATCHxSIZE`.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn
from torch.utils._pytree import tree_leaves

from bench.architectures import Inputs, Workload, from_timm, from_transformers, image, text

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
DEBERTA_V3_XSMALL: dict[str, Any] = dict(
    vocab_size=128100,
    hidden_size=384,
    num_hidden_layers=12,
    num_attention_heads=6,
    intermediate_size=1536,
    relative_attention=True,
    position_buckets=256,
    norm_rel_ebd="layer_norm",
    share_att_key=True,
    pos_att_type=["p2c", "c2p"],
    position_biased_input=False,
)
DDPM_CIFAR10: dict[str, Any] = dict(
    sample_size=32,
    block_out_channels=(128, 256, 256, 256),
    down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    attention_head_dim=None,
    downsample_padding=0,
)


class Recurrent(nn.Module):
    """Recurrent layers, and a linear layer on each step."""

    def __init__(self, layers: nn.RNNBase, classes: int) -> None:
        super().__init__()
        self.layers = layers
        self.head = nn.Linear(layers.hidden_size * (1 + layers.bidirectional), classes)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(features)[0])


def lstm_tagger() -> Workload:
    """The bidirectional LSTM of a tagger or of a reader of text lines."""
    layers = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    return Recurrent(layers, 64), dict(features=torch.randn(8, 48, 128))


def lstm_recognizer() -> Workload:
    """Scores for each frame of a second of speech."""
    return Recurrent(nn.LSTM(128, 256, num_layers=2, batch_first=True), 64), dict(features=torch.randn(1, 100, 128))


def gru_denoiser() -> Workload:
    """A mask for each frame of a second of speech."""
    return Recurrent(nn.GRU(161, 256, num_layers=2, batch_first=True), 161), dict(features=torch.randn(1, 100, 161))


def mlp(rows: int, *widths: int) -> Workload:
    layers = [layer for pair in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), dict(input=torch.randn(rows, widths[0]))


def t5_small() -> Workload:
    inputs = text(1, 128) | dict(decoder_input_ids=text(1, 32)["input_ids"])
    return hf.T5ForConditionalGeneration(hf.T5Config(use_cache=False)), inputs


def whisper_tiny_encoder() -> Workload:
    return hf.WhisperModel(hf.WhisperConfig()).encoder, dict(input_features=torch.randn(1, 80, 3000))


def unet() -> Workload:
    import diffusers

    return diffusers.UNet2DModel(**DDPM_CIFAR10), dict(sample=torch.randn(1, 3, 32, 32), timestep=torch.tensor([500]))


def detr() -> Workload:
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    return hf.DetrForObjectDetection(config), image(320)


NAMED: dict[str, Callable[[], Workload]] = {
    "minilm-1x16": lambda: (hf.BertModel(hf.BertConfig(**MINILM_L6)), text(1, 16)),
    "minilm-8x128": lambda: (hf.BertModel(hf.BertConfig(**MINILM_L6)), text(8, 128)),
    "bert-1x128": lambda: (hf.BertModel(hf.BertConfig()), text(1, 128)),
    "deberta-xsmall-4x80": lambda: (hf.DebertaV2Model(hf.DebertaV2Config(**DEBERTA_V3_XSMALL)), text(4, 80)),
    "t5-small-1x128": t5_small,
    "smollm2-1x128": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**SMOLLM2_135M, use_cache=False)), text(1, 128)),
    "vit-base-1": lambda: (hf.ViTModel(hf.ViTConfig()), image()),
    "resnet50-1": lambda: (hf.ResNetModel(hf.ResNetConfig()), image()),
    "unet-cifar-1": unet,
    "mobilenetv2-1": lambda: (hf.MobileNetV2Model(hf.MobileNetV2Config()), image()),
    "convnext-tiny-1": lambda: (hf.ConvNextModel(hf.ConvNextConfig()), image()),
    "detr-resnet50-1x320": detr,
    "whisper-tiny-encoder": whisper_tiny_encoder,
    "lstm-8x48": lstm_tagger,
    "lstm-1x100": lstm_recognizer,
    "gru-1x100": gru_denoiser,
    "mlp-4x256": lambda: mlp(4, 256, 256, 256, 256),
    "mlp-200x100": lambda: mlp(200, 100, 512, 256, 128, 10),
}

FIXED = [
    # Text
    *("minilm-1x16", "minilm-8x128", "bert-1x128", "deberta-xsmall-4x80", "t5-small-1x128", "smollm2-1x128"),
    # Vision transformers
    *("vit-base-1", "timm/swin_tiny_patch4_window7_224:2x224"),
    # Plain, grouped, depthwise and squeeze-excite convolutions
    *("resnet50-1", "timm/resnet18:8x192", "unet-cifar-1"),
    *("timm/resnext50_32x4d:1x224", "timm/regnety_008:4x160"),
    *("mobilenetv2-1", "convnext-tiny-1"),
    *("timm/mobilenetv3_large_100:8x224", "timm/efficientnet_b0:2x256"),
    # Detection and speech
    *("detr-resnet50-1x320", "whisper-tiny-encoder", "hf/wav2vec2:1x32000"),
    # Recurrent layers and MLPs
    *("lstm-8x48", "gru-1x100", "mlp-4x256", "mlp-200x100"),
]
#: The part of the fixed set that the tests, and the benchmarks of GPUs and of start-up, run.
BASIC = ["minilm-1x16", "minilm-8x128", "bert-1x128", "resnet50-1", "vit-base-1", "smollm2-1x128"]


def construct(name: str) -> Workload:
    """The model as its library initialises it. This works on the meta device too."""
    if name in NAMED:
        model, inputs = NAMED[name]()
    elif match := re.fullmatch(r"(timm|hf)/([\w.-]+)(?::([1-9]\d*)(?:x([1-9]\d*))?)?", name):
        library, architecture, batch, size = match.groups()
        make = from_timm if library == "timm" else from_transformers
        model, inputs = make(architecture, int(batch or 1), int(size) if size else None)
    else:
        raise ValueError(
            f"there is no workload '{name}'. Write timm/NAME[:BATCH[xSIZE]], hf/MODEL_TYPE[:BATCH[xSIZE]], "
            f"or one of: {', '.join(NAMED)}"
        )
    return model.eval(), inputs


def build(name: str) -> Workload:
    torch.manual_seed(0)
    model, inputs = construct(name)
    with torch.no_grad():
        _vary_constant_parameters(model)
        _fit_batch_norms(model, inputs)
    return model, inputs


def tensors_in(outputs: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))


def _vary_constant_parameters(model: nn.Module) -> None:
    """Biases and scales start as zeros and ones. An exporter would fold those away, and a zero scale hides errors."""
    for name, parameter in model.named_parameters():
        values = parameter.flatten()
        if not parameter.is_floating_point() or not all((part == values[:1]).all() for part in (values[-8:], values)):
            continue
        is_scale = parameter.dim() == 1 and not name.endswith("bias")
        noise = torch.empty_like(parameter)
        parameter.add_(noise.uniform_(0.1, 0.3) if is_scale else noise.normal_(std=0.02))


def _fit_batch_norms(model: nn.Module, inputs: Inputs) -> None:
    """Scales each batch norm to its input. Otherwise activations overflow, or shrink to subnormals, which are slow.

    Exact statistics for each channel would make a random network chaotic, so that it amplifies rounding errors.
    """

    def fit(norm: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        power = arguments[0].square().mean()
        norm.running_var.uniform_(0.8, 1.2).mul_(power)
        norm.running_mean.normal_(std=0.1).mul_(power.sqrt())

    norms = [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    if hooks:
        model(**inputs)
    for hook in hooks:
        hook.remove()
