"""`fusee.generate`, transformers' own loop over a compiled model, and the example engine, all against eager."""

import collections
import contextlib
import copy
import functools

import pytest
import torch
import transformers as hf
from agreement import compiled, counting, device_options, needs_fusee, traced
from test_models import LANGUAGE, SMALL, VOCABULARY, scrambled

import fusee
from examples.engine import Engine, Request

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
GROUPED = SMALL | LANGUAGE | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "tie_word_embeddings": False}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": hf.LlamaConfig(**GROUPED),
    "gpt2": hf.GPT2Config(n_embd=48, n_layer=2, n_head=4, **LANGUAGE, pad_token_id=0, tie_word_embeddings=False),
    "qwen3": hf.Qwen3Config(**GROUPED),
    "gemma": hf.GemmaConfig(**GROUPED),
    "gemma2": hf.Gemma2Config(**GROUPED, **WINDOWED),
    "gemma3": hf.Gemma3TextConfig(**GROUPED, **WINDOWED),
}
CHECKPOINTS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def models(*quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in [*CONFIGS, *CHECKPOINTS]]


def load(name):
    if name in CHECKPOINTS:
        return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(torch.empty(0).device).eval()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return scrambled(hf.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[name])))


@functools.cache
def llama():
    """Shared, with its compiled steps."""
    return load("llama")


def generate(model, *arguments, **keywords):
    return fusee.generate(model, *arguments, fallback=False, **device_options(), **keywords)


def prompts(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def same_tokens(model, tokens, **settings):
    want = model.generate(tokens, **settings)
    assert generate(model, tokens, **settings).tolist() == want.tolist()
    return want[:, tokens.shape[1] :]


@pytest.mark.parametrize("name", models("gpt2", "qwen3", "gemma3"))
def test_greedy_tokens(name):
    model = load(name)
    prompt = prompts(1, 9)
    if name in CHECKPOINTS:
        prompt = hf.AutoTokenizer.from_pretrained(name)("A compiler is a program that", return_tensors="pt").input_ids
    assert len(same_tokens(model, prompt, max_new_tokens=30, eos_token_id=None).unique()) > 3
    with counting() as grown:
        same_tokens(model, prompts(1, 70), max_new_tokens=8)
    assert grown["kernels_compiled"] == 0


def test_padded_batches_and_long_prompts():
    tokens = prompts(3, 400)
    tokens[0, :390], tokens[2, :5] = 0, 0
    same_tokens(llama(), tokens, max_new_tokens=12)
    same_tokens(llama(), tokens[1:, :8] + 1, attention_mask=tokens[1:, :8] != 0, max_new_tokens=70)


def test_stop_tokens_lengths_and_penalties():
    model, tokens = llama(), prompts(3, 5)
    free = same_tokens(model, tokens, max_new_tokens=12, eos_token_id=None)
    stops = [free[0, 2].item(), free[1, 5].item(), free[2, 7].item()]
    stopped = same_tokens(model, tokens, max_new_tokens=12, eos_token_id=stops)
    assert stopped.shape[1] <= 8 and stopped[0, -1] == 0
    for settings in (
        {"eos_token_id": stops, "min_new_tokens": 9, "max_new_tokens": 12},
        {"repetition_penalty": 3.0, "max_new_tokens": 12},
        {"suppress_tokens": stops, "max_new_tokens": 12},
        {"max_length": 9},
        {"generation_config": hf.GenerationConfig(max_new_tokens=3)},
    ):
        assert same_tokens(model, tokens, **settings).tolist() not in (free.tolist(), stopped.tolist())


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.4, "top_k": 0}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.4}], ids=str
)
def test_samples_follow_transformers_distribution(settings):
    model, prompt, count = llama(), prompts(1, 2), 3000
    settings = settings | {"do_sample": True, "max_new_tokens": 1}
    scores = model.generate(prompt, output_scores=True, return_dict_in_generate=True, **settings).scores[0][0]
    expected = scores.softmax(0) * count
    drawn = generate(model, prompt.repeat(count, 1), seed=1, **settings)[:, -1].bincount(minlength=VOCABULARY)
    assert (drawn[expected == 0] == 0).all() and (drawn > 0).sum() > 1
    assert ((drawn - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_seeds():
    sample = lambda **seed: generate(llama(), torch.tensor([[5, 6], [7, 8]]), 20, do_sample=True, **seed).tolist()
    assert sample(seed=3) == sample(seed=3) != sample(seed=4)
    torch.manual_seed(1)
    first, second = sample(), sample()
    torch.manual_seed(1)
    assert sample() == first != second


class Streamer:
    def __init__(self, patience=None):
        self.parts, self.patience, self.has_ended = [], patience, False

    def put(self, tokens):
        if len(self.parts) == self.patience:
            raise KeyboardInterrupt
        self.parts.append(tokens.view(2, -1))

    def end(self):
        self.has_ended = True


def test_streaming_and_two_ways_to_cancel():
    model, tokens, streamer = llama(), prompts(2, 4), Streamer()
    enough = lambda sequences, scores: sequences.shape[1] == 9
    result = generate(model, tokens, 50, streamer=streamer, stopping_criteria=[enough], eos_token_id=None)
    assert torch.cat(streamer.parts, 1).tolist() == result.tolist() and len(streamer.parts) == 6 and streamer.has_ended
    streamer = Streamer(patience=3)
    with pytest.raises(KeyboardInterrupt):
        generate(model, tokens, 50, streamer=streamer, eos_token_id=None)
    assert streamer.has_ended
    same_tokens(model, tokens, max_new_tokens=5)


def test_what_it_refuses(monkeypatch):
    model, tokens = llama(), prompts(2, 4)
    refusals = {
        "cannot honour num_beams=4": lambda: generate(model, tokens, num_beams=4),
        "no option or setting 'temprature'": lambda: generate(model, tokens, temprature=1),
        "temperature cannot be 0": lambda: generate(model, tokens, do_sample=True, temperature=0),
        "leaves -1 tokens": lambda: generate(model, tokens, max_length=3),
        "input_ids must be integers": lambda: generate(model, tokens[0]),
        "index out of range": lambda: (generate(model, tokens + VOCABULARY), fusee.synchronize()),
        "causal models, not a LlamaModel": lambda: generate(model.model, tokens),
    }
    for message, call in refusals.items():
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()
    monkeypatch.setattr(model.generation_config, "no_repeat_ngram_size", 2)
    with pytest.raises(ValueError, match="pass no_repeat_ngram_size=None"):
        generate(model, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bf16", "int8", "int4", "fp8"])
def test_a_quantized_model_answers_after_its_weights_are_released(form):
    model, tokenizer = load(CHECKPOINTS[0]), hf.AutoTokenizer.from_pretrained(CHECKPOINTS[0])
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids
    reply = generate(model, prompt, 12, quantize=form)
    assert "Paris" in tokenizer.decode(reply[0])
    assert fusee.release_weights(model) > 530e6
    assert generate(model, prompt, 12, quantize=form).tolist() == reply.tolist()


@pytest.mark.parametrize(
    ("compiler", "cache"),
    [
        (traced, "static"),
        pytest.param(traced, "dynamic", marks=pytest.mark.slow),
        pytest.param(compiled, "static", marks=pytest.mark.slow),
        (compiled, "dynamic"),
    ],
)
def test_transformers_loop_over_a_compiled_forward(compiler, cache):
    model, tokens = load("llama"), prompts(2, 5)
    settings = {"max_new_tokens": 12, "cache_implementation": cache, "disable_compile": True, "eos_token_id": None}
    want = model.generate(tokens, **settings)
    # Both caches change in Python, which only Dynamo follows.
    model.forward = traced(model.forward, fallback=True) if compiler is traced else compiled(model.forward)
    warns = pytest.warns(UserWarning, match="under torch.compile") if compiler is traced else contextlib.nullcontext()
    with counting() as grown, warns:
        assert model.generate(tokens, **settings).tolist() == want.tolist()
    assert 0 < grown["graphs"] <= 3 and grown["kernel_launches"] > 12 * 10 and grown["fallback_calls"] == 0


@pytest.mark.parametrize("name", [case for case in models("qwen3") if case.values != ("gemma2",)])
def test_the_example_engine(name):
    model = load(name)
    waiting = [
        Request(prompts(1, length)[0].tolist(), new)
        for length, new in [(1, 9), (20, 4), (5, 30), (33, 7), (2, 1), (9, 12)]
    ]
    replies = [
        model.generate(torch.tensor([each.tokens]), max_new_tokens=each.most_new_tokens, eos_token_id=None)[
            0, len(each.tokens) :
        ].tolist()
        for each in waiting
    ]
    with counting() as warming:
        engine, queue = Engine(model, page_count=8, most_requests=3), collections.deque(waiting)
    with counting() as serving:
        engine.add(queue.popleft())
        for _ in engine.run():
            if queue:
                engine.add(queue.popleft())
    assert [each.reply for each in waiting] == replies
    assert warming["pieces"] == warming["graphs"] * (2 * model.config.num_hidden_layers + 1)
    assert serving["kernels_compiled"] == serving["fallback_calls"] == 0 and serving["replays"] > 0
