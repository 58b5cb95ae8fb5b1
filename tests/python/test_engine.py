"""`fusee.Engine`, and the prefixes that it and `fusee.generate` keep. `tests/cpp` has the scheduler's own tests."""

import concurrent.futures
import gc
import random
import weakref

import pytest
import torch
from agreement import DEVICE, MODEL_BOUND, assert_matches, counting, cpu_only, device_options, needs_fusee
from test_generate import generate, llama, load, prompts, same_tokens, tiny
from test_models import VOCABULARY

import fusee

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
ENDLESS = {"eos_token_id": None}


def engine_for(model, **options):
    return fusee.Engine(model, fallback=False, **device_options(), **options)


def prompt(length):
    return prompts(1, length)[0].tolist()


def eager_reply(model, tokens, count):
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, **ENDLESS)[0, len(tokens) :].tolist()


def test_requests_join_and_leave_a_running_batch():
    model = llama()
    engine, jobs = engine_for(model), [(prompt(n), new) for n, new in [(1, 30), (70, 4), (5, 40), (33, 7), (2, 1)]]
    with counting() as grown:
        requests = [engine.submit(jobs[0][0], max_new_tokens=jobs[0][1], **ENDLESS)]
        first = iter(requests[0])
        for tokens, count in jobs[1:]:
            next(first)
            requests.append(engine.submit(tokens, max_new_tokens=count, **ENDLESS))
        replies = [list(request) for request in requests]
    assert replies == [eager_reply(model, *job) for job in jobs]
    assert grown["kernels_compiled"] == 0 and grown["generation.steps"] < 50


def test_threads_submit_cancel_and_starve():
    model = llama()
    # A token's keys and values take 512 bytes, so two long requests do not fit.
    engine, lengths = engine_for(model, cache_bytes=512 * 160), random.Random(0)
    jobs = [(prompt(lengths.randint(1, 60)), lengths.randint(20, 50)) for _ in range(6)]
    wanted = [eager_reply(model, *job) for job in jobs]

    def work(seed):
        choices = random.Random(seed)
        for _ in range(8):
            numbers = choices.sample(range(len(jobs)), 3)
            requests = [engine.submit(jobs[n][0], max_new_tokens=jobs[n][1], **ENDLESS) for n in numbers]
            next(iter(requests[0]))
            requests[0].cancel()
            replies = [list(request) for request in requests]
            assert replies[0] == wanted[numbers[0]][: len(replies[0])] and replies[1:] == [
                wanted[n] for n in numbers[1:]
            ]

    with counting() as grown, concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert grown["generation.preemptions"] > 0 and engine._door.session.pool_bytes <= 512 * 160


@cpu_only
@pytest.mark.parametrize("options", [{"freeze": True}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_the_batch_changes_no_bit(options):
    engine = engine_for(tiny("llama", hidden_size=128, intermediate_size=608), **options)
    jobs = [prompt(length) for length in (1, 9, 40, 77, 3, 18, 25, 2, 50, 12, 6, 7, 8, 21, 4, 5, 30, 31, 32, 33)]
    settings = {"max_new_tokens": 12, "log_probabilities": True, "share_prefixes": False, "do_sample": True, "seed": 5}
    alone = [engine.submit(tokens, **settings, **ENDLESS).log_probabilities() for tokens in jobs]
    for count in (2, 5, len(jobs)):
        together = [engine.submit(tokens, **settings, **ENDLESS) for tokens in jobs[:count]]
        assert [request.log_probabilities() for request in together] == alone[:count]


def test_each_request_has_its_own_settings():
    model, tokens = llama(), prompt(6)
    engine, ids = engine_for(model), torch.tensor([tokens])
    kinds = [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "seed": 3},
        {"repetition_penalty": 4.0},
    ]
    requests = [engine.submit(tokens, max_new_tokens=9, **ENDLESS, **settings) for settings in kinds]
    for request, settings in zip(requests, kinds, strict=True):
        assert request.replies() == generate(model, ids, 9, **ENDLESS, **settings)[:, 6:].tolist()
        assert list(request) == request.replies()[0]
    request = engine.submit(tokens, max_new_tokens=9, log_probabilities=True, repetition_penalty=4.0, **ENDLESS)
    whole = torch.tensor([tokens + list(request)])
    want = model(whole[:, :-1]).logits[0, 5:].log_softmax(1).gather(1, whole[0, 6:, None])[:, 0]
    assert_matches(torch.tensor(request.log_probabilities()[0]), want, within=MODEL_BOUND)


def test_a_bad_request_fails_alone():
    model, tokens = llama(), prompt(6)
    engine, context = engine_for(model), model.config.max_position_embeddings
    good = engine.submit(tokens, max_new_tokens=20, **ENDLESS)
    next(iter(good))
    for message, bad in {
        f"the token {VOCABULARY}, but": [3, VOCABULARY],
        "the token -1": [-1],
        "the prompt is empty": [],
        f"context has {context}": [3] * (context + 1),
        "list of integers": "text",
        "one list of integers": [[3, 4]],
    }.items():
        with pytest.raises((ValueError, IndexError), match=message):
            engine.submit(bad, max_new_tokens=3)
    failing = engine.submit(tokens, max_new_tokens=5, logits_processor=[lambda *_: 1 / 0])
    assert list(good) == eager_reply(model, tokens, 20)
    with pytest.raises(ZeroDivisionError):
        list(failing)
    assert len(list(engine.submit([3] * (context - 2), max_new_tokens=9, **ENDLESS))) == 3
    with pytest.raises(ValueError, match="alone needs more than the cache's 20000 bytes"):
        list(engine_for(model, cache_bytes=20000).submit(prompt(100)))


def next_turn(model, chat, **options):
    """Gives the longer chat, and how many of its tokens were not read again."""
    chat = torch.cat([chat, prompts(1, 5)], 1)
    with counting() as grown:
        got = generate(model, chat, 8, **ENDLESS, **options)
    assert got.tolist() == model.generate(chat, max_new_tokens=8, **ENDLESS).tolist()
    return got, grown["generation.reused_tokens"]


@pytest.mark.parametrize("name", ["llama", "gemma3", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_generate_keeps_a_chats_earlier_turns(name):
    model = tiny("lfm2", layer_types=["conv", "full_attention"]) if name == "lfm2" else load(name)
    # Only on a CPU are live weights checked, and their keys kept.
    chat, options = prompts(1, 70), {"freeze": DEVICE == "cuda"}
    for reused in (0, 82, 95):
        chat, found = next_turn(model, chat, **options)
        assert found == reused
    assert next_turn(model, chat, share_prefixes=False, **options)[1] == 0


@cpu_only
@pytest.mark.parametrize("freeze", [False, True])
def test_a_changed_model_reads_its_chat_again(freeze):
    model = load("llama")
    attention = model.model.layers[0].self_attn
    chat, _ = next_turn(model, prompts(1, 70), freeze=freeze)
    changes = [
        lambda: attention.k_proj.weight.neg_(),
        lambda: setattr(attention.v_proj, "weight", torch.nn.Parameter(attention.v_proj.weight.flip(0))),
        lambda: setattr(attention, "scaling", 1.0),
    ]
    if not freeze:
        changes.append(lambda: model.model.embed_tokens.weight.data[chat[0, 3]].neg_())
    for change in changes:
        change()
        chat, reused = next_turn(model, chat, freeze=freeze)
        assert reused == 0
    assert next_turn(model, chat, freeze=freeze)[1] > 0


def test_rows_share_the_start_of_their_prompts():
    tokens = prompts(4, 70)
    tokens[1:, :60] = tokens[0, :60]
    tokens[:, 60] = torch.arange(3, 7)
    with counting() as grown:
        same_tokens(llama(), tokens, max_new_tokens=5)
    assert grown["generation.reused_tokens"] == 3 * 60


def test_attention_reads_the_pages_in_place():
    with counting() as grown:
        same_tokens(load("llama"), prompts(1, 1), max_new_tokens=3)
    assert grown["rewrites.read_pages_in_place"] >= 2


def test_a_callback_may_generate_with_the_same_model():
    model, tokens, inner = llama(), prompts(1, 5), []

    def criterion(ids, scores):
        inner.append(generate(model, ids, 1, **ENDLESS)[0, -1].item())
        return False

    outer = generate(model, tokens, 6, stopping_criteria=[criterion], **ENDLESS)
    assert outer[0, 6:].tolist() == inner[:-1]


def test_nothing_keeps_a_model_alive():
    model = load("llama")
    generate(model, prompts(1, 70), 3)
    engine = engine_for(model)
    next(iter(engine.submit(prompt(5), max_new_tokens=9)))
    weight = weakref.ref(model.lm_head.weight)
    del model, engine
    gc.collect()
    assert weight() is None


def test_a_dropped_request_holds_nothing_and_hides_no_write():
    class Owner:
        def process(self, _, scores):
            return scores

    model, tokens, owner = load("llama"), prompt(70), Owner()
    owner.engine = engine_for(model)
    next(iter(owner.engine.submit(tokens, max_new_tokens=30, logits_processor=[owner.process], **ENDLESS)))
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    if DEVICE == "cpu":
        assert list(owner.engine.submit(tokens, max_new_tokens=6, **ENDLESS)) == eager_reply(model, tokens, 6)
    gone = weakref.ref(owner)
    del owner
    assert gone() is None


def test_keys_of_a_model_that_changed_under_a_request_are_not_kept():
    model, tokens = load("llama"), prompt(70)
    engine, layer = engine_for(model), model.model.layers[0].self_attn
    list(engine.submit(prompt(70), max_new_tokens=2))
    request, scaling = engine.submit(tokens, max_new_tokens=2), layer.scaling
    layer.scaling = -scaling
    list(request)
    layer.scaling = scaling
    assert list(engine.submit(tokens, max_new_tokens=6, **ENDLESS)) == eager_reply(model, tokens, 6)
    model.config.max_position_embeddings += 1
    with pytest.raises(RuntimeError, match="Make a new Engine"):
        engine.submit(tokens)


@cpu_only
def test_a_write_to_a_tensor_that_a_hook_has_captured():
    model, tokens = load("llama"), prompts(1, 70)
    steering = torch.zeros(model.config.hidden_size)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, result: result + steering)
    before = same_tokens(model, tokens, max_new_tokens=6, **ENDLESS)
    steering.data.normal_(0, 3)
    assert same_tokens(model, tokens, max_new_tokens=6, **ENDLESS).tolist() != before.tolist()
