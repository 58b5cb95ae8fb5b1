"""The lines that docs/usage.md gives for other libraries, on real checkpoints, and adapters that change the weights."""

import pytest
import torch
import transformers as hf
from agreement import MODEL_BOUND, agree, assert_matches, compiled, counting, cpu_only, needs_fusee
from test_models import MINILM, TRANSFORMERS, outputs, scrambled

pytestmark = [needs_fusee, cpu_only]

SENTENCES = ["A compiler should give the same answer.", "This film was a waste of an evening.", "Lovely!"]


def counted(call, matmuls):
    """The result of a call in which nothing falls back, and Fusee runs at least a kernel for each of the matmuls."""
    with counting() as grown:
        result = call()
    assert grown["kernel_launches"] >= matmuls
    assert grown["fallback_calls"] == 0
    return result


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.slow
def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    batches = [SENTENCES, SENTENCES[1:]]
    wanted = [model.encode(batch, convert_to_tensor=True) for batch in batches]
    model.compile(backend="fusee")
    for batch, want in zip(batches, wanted, strict=True):
        assert_matches(
            counted(lambda batch=batch: model.encode(batch, convert_to_tensor=True), 36), want, within=MODEL_BOUND
        )


@pytest.mark.slow
def test_a_transformers_pipeline():
    pipe = hf.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", device="cpu"
    )
    want = pipe(SENTENCES)
    pipe.model.forward = torch.compile(pipe.model.forward, backend="fusee")
    got = counted(lambda: pipe(SENTENCES), 3 * 38)
    assert [answer["label"] for answer in got] == [answer["label"] for answer in want]
    assert [answer["score"] for answer in got] == pytest.approx([answer["score"] for answer in want], abs=MODEL_BOUND)


@pytest.mark.slow
@torch.no_grad()
def test_timm():
    import timm

    model, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(2, 3, 224, 224)
    want = model(x)
    model.compile(backend="fusee")
    assert_matches(counted(lambda: model(x), 21), want, within=MODEL_BOUND)


def test_a_merged_adapter_takes_effect_on_the_next_call():
    import peft

    model, inputs = TRANSFORMERS["bert"]()
    run = outputs(compiled(scrambled(model)))
    before = agree(outputs(model), inputs, run=run, within=MODEL_BOUND)["last_hidden_state"]
    adapter = peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    assert peft.get_peft_model(model, adapter).merge_and_unload() is model
    after = counted(lambda: agree(outputs(model), inputs, run=run, within=MODEL_BOUND), 13)["last_hidden_state"]
    assert (after - before).abs().max() > 0.1
