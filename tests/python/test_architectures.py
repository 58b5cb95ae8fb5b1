"""Small seeded configurations of common architectures, at two sizes, in fp32 and in bf16, with fallback off."""

import copy

import pytest
import torch
import transformers as hf
from agreement import MODEL_BOUND, agree, compiled, counting, needs_fusee, tensors, traced
from test_models import LANGUAGE, VOCABULARY, scrambled
from torch import nn
from torch.utils._pytree import tree_map_only

from bench.workloads import text

ENCODER = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=48)
DECODER = dict(**ENCODER, **LANGUAGE, num_key_value_heads=2, head_dim=8, use_cache=False)
BOTH_HALVES = dict(d_model=32, use_cache=False) | {
    f"{half}_{name}": value
    for half in ("encoder", "decoder")
    for name, value in dict(layers=1, attention_heads=4, ffn_dim=48).items()
}
RESNET = dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])


def tokens(size):
    return text(*[(2, 12), (3, 21)][size], VOCABULARY)


def targets(size):
    return dict(decoder_input_ids=tokens(size)["input_ids"][:, : 5 + 4 * size].contiguous())


def translation(size):
    return tokens(size) | targets(size)


def spectrogram(size):
    return dict(input_features=torch.randn(2 + size, 10, 40)) | targets(size)


def sound(size):
    return dict(input_values=torch.randn(2 + size, 400 + 130 * size))


def pixels(size):
    return dict(pixel_values=torch.randn(2 + size, 3, 32 + 16 * size, 32 + 24 * size))


def any_pixels(size):
    return pixels(size) | dict(interpolate_pos_encoding=True)


def latents(size):
    sample, words = torch.randn(2, 4, 8 + 3 * size, 8 + 6 * size), torch.randn(2, 5 + size, 12)
    return dict(sample=sample, timestep=torch.tensor([7, 450]), encoder_hidden_states=words)


def unet():
    return pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )


def detr():
    backbone = hf.ResNetConfig(**RESNET, out_features=["stage2"])
    return hf.DetrForObjectDetection(hf.DetrConfig(**BOTH_HALVES, backbone_config=backbone, num_queries=6))


def wav2vec2():
    convolutions = dict(conv_dim=(8, 8), conv_stride=(5, 2), conv_kernel=(10, 3))
    positions = dict(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2)
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**ENCODER, **convolutions, **positions))


def whisper():
    sizes = dict(num_mel_bins=10, max_source_positions=20, pad_token_id=0, decoder_start_token_id=1)
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**BOTH_HALVES, **LANGUAGE, **sizes))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 12)
        self.lstm = nn.LSTM(12, 16, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(32, 7)

    def forward(self, input_ids):
        return self.tags(self.lstm(self.embedding(input_ids))[0]).log_softmax(-1)


ARCHITECTURES = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**ENCODER, **LANGUAGE)), tokens),
    "xlm-roberta": (lambda: hf.XLMRobertaModel(hf.XLMRobertaConfig(**ENCODER, **LANGUAGE)), tokens),
    "distilbert": (
        lambda: hf.DistilBertModel(hf.DistilBertConfig(dim=32, n_layers=1, n_heads=4, hidden_dim=48, **LANGUAGE)),
        tokens,
    ),
    "mpnet": (lambda: hf.MPNetModel(hf.MPNetConfig(**ENCODER, **LANGUAGE)), tokens),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=4, use_cache=False, **LANGUAGE)),
        tokens,
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), tokens),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), tokens),
    "gemma": (lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**DECODER)), tokens),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)), tokens),
    "llama4": (
        lambda: hf.Llama4ForCausalLM(hf.Llama4TextConfig(**DECODER, intermediate_size_mlp=48, num_local_experts=4)),
        tokens,
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, use_cache=False)
        ),
        translation,
    ),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BOTH_HALVES, **LANGUAGE)), translation),
    "whisper": (whisper, spectrogram),
    "wav2vec2": (wav2vec2, sound),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**ENCODER, image_size=32, patch_size=8)), any_pixels),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**ENCODER, image_size=32, patch_size=8)), pixels),
    "detr": (detr, pixels),
    "resnet": (lambda: hf.ResNetModel(hf.ResNetConfig(**RESNET)), pixels),
    "mobilenet-v2": (
        lambda: hf.MobileNetV2Model(
            hf.MobileNetV2Config(depth_multiplier=0.1, expand_ratio=2, finegrained_output=False)
        ),
        pixels,
    ),
    "convnext": (
        lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        pixels,
    ),
    "unet": (unet, latents),
    "lstm-tagger": (Tagger, lambda size: dict(input_ids=tokens(size)["input_ids"])),
}


def in_dtype(dtype, model, inputs):
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    return copy.deepcopy(model).to(dtype), inputs


def compiled_for(model, inputs):
    """Dynamo does not trace `nn.LSTM`, but `torch.export` does."""
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return compiled(torch.export.export(model, (), inputs).module() if is_recurrent else model)


def results(model):
    return lambda inputs: tensors(model(**inputs))


def error(got, exact):
    return (got.double() - exact).square().mean().sqrt().item()


def check_fp32(model, inputs):
    agree(results(model), inputs, run=results(compiled_for(model, inputs)), within=MODEL_BOUND)


@torch.no_grad()
def check_bf16(model, inputs):
    model, inputs = in_dtype(torch.bfloat16, model, inputs)
    exact_model, exact_inputs = in_dtype(torch.float64, model, inputs)
    if hasattr(exact_model, "set_experts_implementation") and hasattr(model.config, "num_local_experts"):
        exact_model.set_experts_implementation("eager")  # The grouped matmul has no fp64.
    ours, eagers = results(compiled_for(model, inputs))(inputs), results(model)(inputs)
    for got, want, exact in zip(ours, eagers, results(exact_model)(exact_inputs), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert error(got, exact) <= 2 * error(want, exact)


@pytest.mark.parametrize(
    ("check", "size"),
    [
        (check_fp32, 1),
        (check_bf16, 0),
        pytest.param(check_fp32, 0, marks=pytest.mark.slow),
        pytest.param(check_bf16, 1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, check, size):
    build, inputs = ARCHITECTURES[name]
    check(scrambled(build()), inputs(size))


def resized(inputs, batch, length):
    """Each side of an image is a multiple of 32, since MobileNet's padding has a branch for each remainder."""
    sides = {
        "input_features": (10, 40),
        "input_values": (400 + 13 * length,),
        "pixel_values": (3, 32 * length, 32 * length + 32),
        "sample": (4, 2 * length, 2 * length + 4),
        "timestep": (),
        "encoder_hidden_states": (length, 12),
        "decoder_input_ids": (length + 1,),
    }

    def like(name, x):
        size = batch, *sides.get(name, (length + 3,))
        return torch.randn(size) if x.is_floating_point() else torch.randint(3, 40, size)

    resized = {name: like(name, x) if torch.is_tensor(x) else x for name, x in inputs.items()}
    if "attention_mask" in resized:
        resized["attention_mask"].fill_(1)[0, -2:] = 0
    return resized


QUICK = ("bert", "llama", "mixtral", "t5", "convnext", "lstm-tagger")


@needs_fusee
@torch.no_grad()
@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ARCHITECTURES])
def test_five_batches_and_lengths_from_two_traces(name, log):
    build, inputs = ARCHITECTURES[name]
    model = scrambled(build())
    run = traced(model)
    with counting() as grown:
        for size in ((2, 2), (3, 4), (1, 3), (4, 5), (2, 6)):
            agree(results(model), resized(inputs(0), *size), run=results(run), within=MODEL_BOUND)
    # PyTorch 2.11 asks whether the batch is 1.
    most = 2 if torch.__version__ >= "2.16" else 3
    assert log().count("fusee: traced ") <= most
    # A recurrent layer is unrolled, so each length gets a graph of its own from the same trace.
    assert grown["graphs"] <= (5 if name == "lstm-tagger" else most)
