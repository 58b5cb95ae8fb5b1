"""The lines that docs/usage.md gives for other libraries, on real checkpoints, and adapters that change the weights."""

import pytest
import torch
import transformers as hf
from agreement import MODEL_BOUND, agree, assert_matches, compiled, counting, cpu_only, needs_fusee, traced
from test_models import MINILM, TRANSFORMERS, outputs, scrambled

pytestmark = [needs_fusee, cpu_only]

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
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
    pipe = hf.pipeline("text-classification", SENTIMENT, device="cpu")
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


def sentence_transformer():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu"), lambda model, texts: model.encode(texts, convert_to_tensor=True)


def cross_encoder():
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    return model, lambda model, texts: model.predict([("What is it?", text) for text in texts], convert_to_tensor=True)


def image_classifier():
    import timm

    def classify(model, texts):
        side = 64 + len(texts[-1])
        return model(torch.linspace(-9, 9, len(texts) * 3 * side * side).sin().view(-1, 3, side, side))

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), classify


@pytest.mark.slow
@pytest.mark.parametrize("load", [sentence_transformer, cross_encoder, image_classifier])
@torch.no_grad()
def test_five_batches_and_lengths_from_two_traces(load):
    model, use = load()
    batches = [[" ".join(SENTENCES[:1] * length)] * count for count, length in ((2, 1), (3, 2), (1, 4), (5, 3), (4, 5))]
    run = traced(model)
    with counting() as grown:
        for batch in batches:
            use(run, batch)
            assert_matches(counted(lambda batch=batch: use(run, batch), 21), use(model, batch), within=MODEL_BOUND)
    assert grown["graphs"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize("load", [sentence_transformer, cross_encoder])
def test_encode_and_predict_skip_the_padding(load):
    model, use = load()
    with counting() as grown:
        assert_matches(use(traced(model), SENTENCES), use(model, SENTENCES), within=MODEL_BOUND)
    assert grown["tokens_skipped"] > 0


@pytest.mark.slow
def test_encode_still_gives_token_embeddings():
    model, _ = sentence_transformer()
    run = traced(model)
    run.encode(SENTENCES)
    for got, want in zip(*(it.encode(SENTENCES, output_value="token_embeddings") for it in (run, model)), strict=True):
        assert_matches(got, want, within=MODEL_BOUND)


@pytest.mark.slow
def test_a_transformers_pipeline_without_dynamo():
    pipe = hf.pipeline("text-classification", SENTIMENT, device="cpu")
    want = [answer["score"] for answer in pipe(SENTENCES)]
    pipe.model.forward = traced(pipe.model.forward)
    assert [x["score"] for x in counted(lambda: pipe(SENTENCES), 3 * 38)] == pytest.approx(want, abs=MODEL_BOUND)


@pytest.mark.parametrize("compiler", [compiled, traced])
@torch.no_grad()
def test_a_merged_adapter_takes_effect_on_the_next_call(compiler):
    import peft

    model, inputs = TRANSFORMERS["bert"]()
    run = outputs(compiler(scrambled(model)))
    before = agree(outputs(model), inputs, run=run, within=MODEL_BOUND)["last_hidden_state"]
    adapter = peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False)
    assert peft.get_peft_model(model, adapter).merge_and_unload() is model
    after = counted(lambda: agree(outputs(model), inputs, run=run, within=MODEL_BOUND), 13)["last_hidden_state"]
    assert (after - before).abs().max() > 0.1


@torch.no_grad()
def test_generate_with_an_adapter_and_hidden_states_without_dynamo():
    import peft

    config = hf.MistralConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(scrambled(hf.MistralForCausalLM(config)), adapter).eval()
    settings = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 12, "eos_token_id": None}
    with counting() as grown:
        got = traced(model).generate(**settings, output_hidden_states=True, return_dict_in_generate=True)
    assert torch.equal(got.sequences, model.generate(**settings))
    assert grown["graphs"] <= 3 and grown["kernel_launches"] > 50
