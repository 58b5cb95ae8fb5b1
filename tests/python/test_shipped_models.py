"""Whole models through a `.pt2`, `fusee build` and `fusee run`, against eager."""

import pytest
import safetensors.torch
import torch
import transformers as hf
from agreement import MODEL_BOUND, cpu_only, tensors
from shipping import agree, any_text, assert_same, command, exported, inspected
from test_architectures import ARCHITECTURES, DECODER
from test_models import MINILM, scrambled
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import fusee
from bench.workloads import BASIC, build, text

pytestmark = cpu_only
slow = pytest.mark.slow
# Between them, these have each kind of layer.
QUICK = ("gpt2", "mixtral", "resnet", "t5", "wav2vec2", "lstm-tagger")


def built(folder, program, *options):
    torch.export.save(program, folder / "model.pt2")
    command("build", folder / "model.pt2", *options)
    (folder / "model.pt2").unlink()
    return folder / "model.fusee"


def run(file, inputs, *options):
    given, results = file.with_name("in.safetensors"), file.with_name("out.safetensors")
    safetensors.torch.save_file({name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}, given)
    command("run", file, "--input", given, "--output", results, *options)
    found = safetensors.torch.load_file(results)
    return [found[port["name"]] for port in inspected(file)["outputs"]]


@torch.no_grad()
def check(model, file, inputs):
    assert_same(run(file, inputs), tensors(model(**inputs)), MODEL_BOUND)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in ARCHITECTURES])
def test_architecture(tmp_path, name):
    make, inputs = ARCHITECTURES[name]
    model = scrambled(make())
    check(model, built(tmp_path, exported(model, (), inputs(1)), "--target", "native"), inputs(1))


@slow
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"gpt2"}))  # PyTorch fails to decompose that one.
def test_architecture_decomposed(tmp_path, name):
    make, inputs = ARCHITECTURES[name]
    model = scrambled(make())
    check(model, built(tmp_path, exported(model, (), inputs(0)).run_decompositions()), inputs(0))


@slow
@pytest.mark.parametrize(
    "name", sorted(ARCHITECTURES.keys() - {"dinov2", "lstm-tagger", "mobilenet-v2", "unet", "vit"})
)
def test_architecture_at_other_sizes(tmp_path, name):
    """For those left out, PyTorch itself fixes or ties the sizes."""
    make, inputs = ARCHITECTURES[name]
    model = scrambled(make())
    file = built(tmp_path, exported(model, (), inputs(0), {key: [Dim.AUTO] * x.dim() for key, x in inputs(0).items()}))
    check(model, file, inputs(1))
    check(model, file, {key: x[:1].clone() for key, x in inputs(1).items()})


@slow
@pytest.mark.parametrize("name", BASIC)
def test_workload(tmp_path, name):
    model, inputs = build(name)
    file = built(tmp_path, exported(model, (), inputs))
    check(model, file, inputs)
    file.unlink()


@slow
def test_minilm_with_any_batch_and_length(tmp_path):
    model = hf.AutoModel.from_pretrained(MINILM).eval()
    file = built(tmp_path, exported(model, (), text(2, 12), any_text()))
    for sizes in [(1, 1), (1, 16), (5, 1), (3, 77), (2, 512)]:
        check(model, file, text(*sizes))


@pytest.mark.parametrize("name", ["small", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=slow)])
@torch.no_grad()
def test_decoding_with_a_cache(tmp_path, name):
    if name == "small":
        model = scrambled(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"use_cache": True})))
    else:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static")
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=64, device="cpu")
    ids, length = torch.randint(3, 90, (1, 9)), Dim("length", max=63)
    part = lambda start, end: {"input_ids": ids[:, start:end].clone(), "cache_position": torch.arange(start, end)}
    file = built(tmp_path, exported(step, (), part(0, 3), {"input_ids": {1: length}, "cache_position": {0: length}}))
    want, loaded = model(ids, use_cache=False).logits, fusee.load(file)
    for start, end in [(0, 6), (6, 7), (7, 8), (8, 9)]:
        got = run(file, part(start, end), "--state", tmp_path / "cache.safetensors")
        assert_same(got, want[:, start:end], MODEL_BOUND)
        agree(step, loaded, **part(start, end), within=MODEL_BOUND)
    file.unlink()
