"""Whole transformers models with fallback off: small ones, the benchmark's workloads and real checkpoints."""

import pytest
import torch
import transformers as hf
from agreement import MODEL_BOUND, agree, compiled
from torch._dynamo.utils import counters as dynamo_counters

from bench.workloads import BASIC, build, image, text

VOCABULARY = 99
SMALL = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=4, intermediate_size=80)
LANGUAGE = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2)

TRANSFORMERS = {
    "bert": lambda: (hf.BertModel(hf.BertConfig(**SMALL, **LANGUAGE)), text(3, 21, VOCABULARY)),
    "vit": lambda: (hf.ViTModel(hf.ViTConfig(**SMALL, image_size=40, patch_size=8)), image(40)),
    "llama": lambda: (
        hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **LANGUAGE, num_key_value_heads=2)),
        text(3, 21, VOCABULARY),
    ),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=48, n_layer=2, n_head=4, **LANGUAGE)),
        text(3, 21, VOCABULARY),
    ),
}

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CHECKPOINTS = {
    MINILM: (hf.AutoModel, lambda: text(4, 37)),
    "google-bert/bert-base-uncased": (hf.AutoModel, lambda: text(2, 128)),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, image),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, image),
    "openai-community/gpt2": (hf.AutoModelForCausalLM, lambda: text(2, 64)),
}


@torch.no_grad()
def scrambled(model):
    """Fresh models have zero biases, unit scales and nearly flat attention, which would hide mistakes."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.1)
    return model.eval()


def outputs(model):
    """`model` as a function from its keyword inputs to its named results, any key-value cache among them."""

    def fn(inputs):
        results = dict(model(**inputs))
        if "past_key_values" in results:
            results["past_key_values"] = [(layer.keys, layer.values) for layer in results["past_key_values"].layers]
        return results

    return fn


def agree_as_model(model, *calls, dynamic=False):
    """Returns how many graphs the calls took."""
    run, before = compiled(model, dynamic=dynamic), dynamo_counters["stats"]["unique_graphs"]
    for inputs in calls:
        print({name: tuple(tensor.shape) for name, tensor in inputs.items()})
        agree(outputs(model), inputs, run=outputs(run), within=MODEL_BOUND)
    return dynamo_counters["stats"]["unique_graphs"] - before


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_small_transformers(name, attention):
    model, inputs = TRANSFORMERS[name]()
    model.set_attn_implementation(attention)
    assert agree_as_model(scrambled(model), inputs) == 1


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_small_resnets(layer_type):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[20, 40], depths=[2, 1], layer_type=layer_type)
    assert agree_as_model(scrambled(hf.ResNetForImageClassification(config)), image(50)) == 1


@pytest.mark.usefixtures("constant_floats_on_cuda")
def test_two_graphs_serve_bert_at_every_batch_and_length():
    # Dynamo specialises a batch of 1, hence the second graph.
    sizes = [(3, 7), (2, 2), (32, 2), (32, 33), (5, 512), (7, 49), (16, 16), (4, 197), (1, 9), (1, 2), (1, 512)]
    model = scrambled(TRANSFORMERS["bert"]()[0])
    assert agree_as_model(model, *(text(*size, VOCABULARY) for size in sizes), dynamic=True) == 2


@pytest.mark.usefixtures("constant_floats_on_cuda")
def test_one_graph_serves_llama_at_several_sizes():
    model = scrambled(TRANSFORMERS["llama"]()[0])
    calls = [text(*size, VOCABULARY) for size in [(3, 7), (2, 70), (5, 2)]]
    assert agree_as_model(model, *calls, dynamic=True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", BASIC)
def test_workloads(name):
    assert agree_as_model(*build(name)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints(name):
    loader, inputs = CHECKPOINTS[name]
    assert agree_as_model(loader.from_pretrained(name).eval(), inputs()) == 1


@pytest.mark.slow
def test_two_graphs_serve_minilm_at_every_batch_and_length():
    sizes = [(3, 7), (32, 512), (2, 2), (8, 128), (1, 16), (1, 2), (1, 512)]
    sizes += [(batch, 2 + batch * 37 % 97) for batch in range(1, 33)]
    model = hf.AutoModel.from_pretrained(MINILM).eval()
    assert agree_as_model(model, *(text(*size) for size in sizes), dynamic=True) == 2
