"""`fusee.generate`, transformers' own loop over a compiled model, and the example engine, all against eager."""

import collections
import contextlib
import copy
import functools
import linecache
import re
import warnings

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
    "gemma2": hf.Gemma2Config(**GROUPED, **WINDOWED, attn_logit_softcapping=0.1),
    "gemma3": hf.Gemma3TextConfig(**GROUPED, **WINDOWED),
}
CHECKPOINTS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def models(*quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in [*CONFIGS, *CHECKPOINTS]]


def load(name):
    if name in CHECKPOINTS:
        return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(torch.empty(0).device).eval()
    return build(CONFIGS[name])


def build(config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return scrambled(hf.AutoModelForCausalLM.from_config(copy.deepcopy(config)))


def tiny(kind, **settings):
    return build(hf.AutoConfig.for_model(kind, **GROUPED | settings))


def long_rope(kind, limit):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0 + 5 * i for i in range(8)]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": limit, **factors}
    own = {"original_max_position_embeddings": limit} if kind == "phi3" else {}
    return tiny(kind, hidden_size=64, rope_parameters=rope, **own)


@functools.cache
def llama():
    """Shared, with its compiled steps."""
    return load("llama")


def generate(model, *arguments, **keywords):
    return fusee.generate(model, *arguments, fallback=False, **device_options(), **keywords)


def prompts(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def left_padded(batch, length):
    """With id 0, from which both sides infer the mask. The first row has no padding."""
    return prompts(batch, length) * (torch.arange(length) >= torch.arange(batch)[:, None] * (length // batch))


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


def test_keywords_override_a_passed_config_which_overrides_the_models(monkeypatch):
    model, tokens = llama(), prompts(2, 5)
    stops = model.generate(tokens, max_new_tokens=6)[:, -1].tolist()
    own = hf.GenerationConfig(max_new_tokens=9, eos_token_id=stops, repetition_penalty=0.8, chat_format="chatml")
    monkeypatch.setattr(model, "generation_config", own)
    passed = hf.GenerationConfig(max_new_tokens=14, repetition_penalty=1.0)
    calls = (
        {"generation_config": passed},
        {"generation_config": passed, "eos_token_id": None},
        {"generation_config": hf.GenerationConfig(max_new_tokens=14), "eos_token_id": None},
        {"max_length": 8, "eos_token_id": None},
        {"max_length": 8, "max_new_tokens": None, "eos_token_id": None},
    )
    replies = [same_tokens(model, tokens, **settings) for settings in calls]
    assert replies[0].shape[1] <= 6 and [reply.shape[1] for reply in replies[1:]] == [14, 14, 9, 3]
    assert replies[1].tolist() != replies[2].tolist()


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_the_default_length_stops_at_the_last_position():
    limit = llama().config.max_position_embeddings
    for length, new in ((5, 20), (limit - 3, 3)):
        assert same_tokens(llama(), prompts(2, length), eos_token_id=None).shape[1] == new


@pytest.mark.parametrize("length", [1, 4])
def test_forced_and_suppressed_tokens(length):
    model, tokens, usual = llama(), prompts(2, length), {"max_new_tokens": 6, "eos_token_id": None}
    assert (same_tokens(model, tokens, forced_eos_token_id=0, **usual)[:, -1] == 0).all()
    assert (same_tokens(model, tokens, forced_eos_token_id=[9, 7], **usual)[:, -1] == 7).all()
    for forced in (None, 0):
        free = same_tokens(model, tokens, forced_bos_token_id=forced, **usual)
        is_forced = forced is not None and length == 1
        assert (free[:, 0] == 0).all() == is_forced
        first = free[:, int(is_forced)].tolist()
        other = same_tokens(model, tokens, forced_bos_token_id=forced, begin_suppress_tokens=first, **usual)
        assert other.tolist() != free.tolist()
    with pytest.raises(RuntimeError, match="cannot force the token 1000"):
        generate(model, tokens, 1, forced_eos_token_id=1000)


def test_padding():
    model, tokens = llama(), prompts(3, 9)
    masks = torch.ones(2, 3, 9, dtype=torch.int64)
    masks[0, 0, :4], masks[1, 0, -3:], masks[1, 1, 4] = 0, 0, 0
    for mask in masks:
        # The padding is the token that would come next, which a penalty on it would change.
        padding = model.generate(tokens, attention_mask=mask, max_new_tokens=1)[0, -1]
        padded = torch.where(mask == 1, tokens, padding)
        same_tokens(model, padded, attention_mask=mask, max_new_tokens=8, repetition_penalty=5.0)


def test_stopping_criteria_replace_and_pad_as_in_transformers():
    model, tokens = llama(), prompts(2, 4)
    free = same_tokens(model, tokens, max_new_tokens=8, eos_token_id=None)
    early, late = free[0, 1].item(), free[0, 5].item()
    first_row = lambda sequences, scores: torch.tensor([True, False])
    for criterion, stop in (
        (hf.MaxLengthCriteria(16), None),
        (hf.EosTokenCriteria(late), early),
        (hf.EosTokenCriteria(late), None),
        (first_row, None),
        (first_row, late),
    ):
        criteria = hf.StoppingCriteriaList([criterion])
        same_tokens(model, tokens, max_new_tokens=8, eos_token_id=stop, stopping_criteria=criteria)


def test_each_of_transformers_settings_is_honoured_or_refused():
    """With a value that is false, and one that is not. It covers the settings that transformers adds later too."""
    model, tokens = llama(), left_padded(2, 6)
    names = {name for name in vars(hf.GenerationConfig()) if not name.startswith("_")}
    # Some settings leave hooks in the model, which would make for new traces.
    reference, compared = load("llama"), set()
    for name, value in ((name, value) for name in sorted(names) for value in (0, 3)):
        settings = {"max_new_tokens": 5, "num_beams": 1} | {name: value}
        try:
            got = generate(model, tokens, **settings)
        except ValueError as refusal:
            assert name in str(refusal)
            continue
        if name == "do_sample" and value:
            continue
        # transformers rejects many of these values.
        with contextlib.suppress(ValueError, TypeError, AttributeError, RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert got.tolist() == reference.generate(tokens, **settings).tolist(), settings
            compared.add(name)
    assert len(compared) > 35


@pytest.mark.parametrize("kind", ["phi3", pytest.param("llama", marks=pytest.mark.slow)])
def test_long_rope(kind):
    """Phi-3 reads the whole sequence again when it crosses the limit, and Llama does not."""
    model = long_rope(kind, 80)
    # Eight prompts are read in parts of 64 tokens, so the first part lies below the limit.
    for length in (74, 80, 81, 100):
        same_tokens(model, left_padded(8, length), max_new_tokens=10, pad_token_id=0)
    for setting, value in (("use_cache", False), ("prefill_chunk_size", 8)):
        with pytest.raises(ValueError, match=f"{setting}={value} with long RoPE"):
            generate(model, prompts(8, 74), 10, **{setting: value})


def test_the_window_of_gpt_neo():
    layers = {"num_layers": 2, "attention_types": [[["local", "global"], 1]], "window_size": 5}
    sizes = {"hidden_size": 48, "num_heads": 4, "max_position_embeddings": 90}
    model = build(hf.GPTNeoConfig(**layers, **sizes, **LANGUAGE, pad_token_id=0, tie_word_embeddings=False))
    same_tokens(model, left_padded(2, 3), max_new_tokens=20)
    same_tokens(model, left_padded(8, 70), max_new_tokens=21)


@pytest.mark.slow
def test_wrapped_models():
    import peft

    model, tokens = load("gpt2"), left_padded(2, 8)
    for wrapped in (traced(model), torch.compile(model)):
        assert generate(wrapped, tokens, 8).tolist() == model.generate(tokens, max_new_tokens=8).tolist()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    same_tokens(scrambled(peft.get_peft_model(model, lora)), tokens, max_new_tokens=8)
    tuned = peft.get_peft_model(load("gpt2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(RuntimeError, match="adapter treats the prompt apart"):
        generate(tuned, tokens, 8)


class OwnInputs(hf.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **others):
        return super().prepare_inputs_for_generation(input_ids + 1, **others)


class WithoutCache(hf.LlamaForCausalLM):
    def forward(self, input_ids, **_):
        return super().forward(input_ids, use_cache=False)


def with_unmasked_attention():
    hf.AttentionInterface.register("unmasked", hf.AttentionInterface()["sdpa"])
    return tiny("llama", attn_implementation="unmasked")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("llama", sliding_window=6), "sliding_window=6, which its masks leave out"),
        (lambda: tiny("llama", attention_chunk_size=6), "attention_chunk_size=6"),
        (lambda: tiny("doge", keep_window_size=6), "keep_window_size=6"),
        (lambda: tiny("llama", is_causal=False), "bidirectional"),
        (lambda: tiny("gemma", use_bidirectional_attention=True), "bidirectional"),
        (lambda: tiny("bert"), "bidirectional"),
        (lambda: tiny("qwen3", layer_types=["indexed_attention", "full_attention"]), "type 'indexed_attention'"),
        (lambda: tiny("openai-gpt"), "not known to work with a cache of a fixed size"),
        (lambda: OwnInputs(CONFIGS["llama"]).eval(), "its own prepare_inputs_for_generation"),
        (lambda: WithoutCache(CONFIGS["llama"]).eval(), "leaves the cache that it is given unused"),
        (with_unmasked_attention, "gets no mask"),
    ],
)
def test_models_that_would_differ_are_refused(make, message):
    with pytest.raises(RuntimeError, match=message):
        generate(make(), prompts(2, 4), 8)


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
        "cannot honour num_beams=4 with do_sample": lambda: generate(model, tokens, num_beams=4, do_sample=True),
        "cannot honour max_time=0": lambda: generate(model, tokens, max_time=0),
        "cannot honour cache_implementation": lambda: generate(model, tokens, cache_implementation="quantized"),
        "cannot honour typical_p": lambda: generate(model, tokens, do_sample=True, typical_p=0.5),
        "must be a GenerationConfig": lambda: generate(model, tokens, generation_config={"max_length": 9}),
        "only zeros and ones": lambda: generate(model, tokens, attention_mask=tokens),
        "padding that sees no token": lambda: generate(model, tokens, attention_mask=tokens * 0),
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
    monkeypatch.setattr(model.generation_config, "guidance_scale", 2)
    with pytest.raises(ValueError, match="pass guidance_scale=None"):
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
    model.forward = compiler(model.forward)
    with counting() as grown, torch.no_grad():
        assert model.generate(tokens, **settings).tolist() == want.tolist()
    assert 0 < grown["graphs"] <= 3 and grown["kernel_launches"] > 12 * 10 and grown["fallback_calls"] == 0


@pytest.mark.parametrize("name", [*models("qwen3"), pytest.param("sinks", marks=pytest.mark.slow)])
def test_the_example_engine(name):
    model = tiny("granite_swa", **WINDOWED) if name == "sinks" else load(name)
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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("llama", sliding_window=6), "a window that the model does not pass"),
        (lambda: tiny("lfm2", layer_types=["conv", "full_attention"]), "only full or sliding attention"),
        (lambda: tiny("diffllama"), "one causal attention in each layer"),
        (lambda: tiny("doge"), "cannot honour attention_mask"),
        (lambda: long_rope("phi3", 80), "rotary frequencies"),
    ],
)
def test_the_example_engine_refuses(make, message):
    with pytest.raises(ValueError, match=message):
        Engine(make())


def test_a_refusal_has_the_models_source_line():
    class CachesTwice(hf.LlamaForCausalLM):
        def forward(self, past_key_values, **inputs):
            super().forward(past_key_values=past_key_values, **inputs)
            return super().forward(past_key_values=past_key_values, **inputs)

    class PreparesInputs(hf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs)

    for kind, code in {CachesTwice: ".update(key_states", PreparesInputs: "def prepare_inputs_for"}.items():
        with pytest.raises(RuntimeError, match=r"cannot compile this model: .*, at \S+\.py:\d+") as refusal:
            generate(kind(llama().config).eval(), prompts(1, 4), 2)
        path, line = re.search(r"at (\S+\.py):(\d+)", str(refusal.value)).groups()
        assert code in linecache.getline(path, int(line))
