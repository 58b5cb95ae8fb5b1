"""Beams, constraints, callbacks and scores in `fusee.generate`, against `model.generate`."""

import functools

import pytest
import tokenizers
import torch
import transformers as hf
from agreement import MODEL_BOUND, assert_matches, counting, needs_fusee
from test_generate import generate, left_padded, llama, load, prompts, same_tokens
from test_models import VOCABULARY

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
FREE = {"max_new_tokens": 14, "eos_token_id": None}


def common_tokens(tokens, count):
    """Those that the replies have most often, so that stopping at them or banning them matters."""
    replies = llama().generate(tokens, num_beams=4, num_return_sequences=4, **FREE)[:, tokens.shape[1] + 2 :]
    return replies.flatten().bincount().topk(count).indices.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"early_stopping": True},
        {"early_stopping": "never", "length_penalty": 2.0},
        {"length_penalty": -1.0, "pad_token_id": 1},
        {"num_return_sequences": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5, "min_new_tokens": 4},
        {"renormalize_logits": True, "suppress_tokens": list(range(3, 60))},
        {"stopping_criteria": hf.StoppingCriteriaList([lambda ids, scores: ids[:, -1] % 9 == 0])},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_beams(settings):
    tokens = left_padded(3, 7)
    usual = {"num_beams": 4, "max_new_tokens": 14, "attention_mask": tokens != 0}
    replies = [same_tokens(llama(), tokens, eos_token_id=common_tokens(tokens, n), **usual | settings) for n in (1, 6)]
    assert replies[0].tolist() != replies[1].tolist()


def test_constraints():
    model, tokens = llama(), prompts(2, 6)
    free = same_tokens(model, tokens, **FREE)
    word, others = free[0, 2:5].tolist(), free[1, :2].tolist()
    for settings in (
        {"bad_words_ids": [word, others[:1]]},
        {"sequence_bias": [[word[:2], -9.0], [[7], 1.5]]},
        {"sequence_bias": {tuple(others): -9.0}},
        {"no_repeat_ngram_size": 1, "sequence_bias": [[[7], 50.0]]},
        {"no_repeat_ngram_size": 3, "sequence_bias": [[[7], 50.0]]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 9, len(ids)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 9, len(ids)], "num_beams": 2},
        {"logits_processor": hf.LogitsProcessorList([lambda ids, scores: scores.roll(int(ids[0, -1]), 1)])},
    ):
        assert same_tokens(model, tokens, **FREE, **settings).tolist() != free.tolist()


def test_allowed_tokens_as_a_mask():
    even = torch.arange(VOCABULARY) % 2 == 0
    tokens, listed = prompts(2, 6), even.nonzero().flatten().tolist()
    want = llama().generate(tokens, prefix_allowed_tokens_fn=lambda *_: listed, **FREE)
    assert generate(llama(), tokens, prefix_allowed_tokens_fn=lambda *_: even, **FREE).tolist() == want.tolist()


def test_stop_strings():
    words = {"a": 0, "b": 1, "c": 2, "d": 3, "e": 4, "f": 5} | {
        f"<{number}>": number for number in range(6, VOCABULARY)
    }
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer, tokens = hf.PreTrainedTokenizerFast(tokenizer_object=backend), prompts(1, 6)
    text = tokenizer.decode(same_tokens(llama(), tokens, **FREE)[0, 4:6])
    assert same_tokens(llama(), tokens, stop_strings=[text[1:-1]], tokenizer=tokenizer, **FREE).shape[1] <= 6


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
def test_scores_and_logits(settings):
    tokens = left_padded(2, 6)
    settings = settings | {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    settings |= {"max_new_tokens": 12, "eos_token_id": common_tokens(tokens, 2), "repetition_penalty": 1.3}
    want, got = llama().generate(tokens, **settings), generate(llama(), tokens, **settings)
    assert type(got) is type(want) and got.sequences.tolist() == want.sequences.tolist()
    for name in ("scores", "logits"):
        assert_matches(torch.stack(got[name]), torch.stack(want[name]), name, within=MODEL_BOUND)
    for name in {"sequences_scores", "beam_indices"} & set(want):
        assert_matches(got[name], want[name].contiguous(), name, within=MODEL_BOUND)


def test_several_samples_of_a_prompt_and_their_scores():
    model, tokens = llama(), prompts(2, 6)
    settings = {"do_sample": True, "top_k": 5, "temperature": 2.0, "num_return_sequences": 3, **FREE}
    with counting() as grown:
        got = generate(model, tokens, seed=0, return_dict_in_generate=True, output_scores=True, **settings)
    assert grown["generation.read_tokens"] == 2 * 6 + 6 * 13
    assert got.sequences[:, :6].tolist() == tokens.repeat_interleave(3, 0).tolist()
    assert len(got.sequences.unique(dim=0)) == 6
    logits = model(got.sequences[:, :-1]).logits[:, 5:] / 2
    want = logits.where(logits >= logits.topk(5).values[..., -1:], -torch.inf)
    assert_matches(torch.stack(got.scores, 1), want, within=MODEL_BOUND)
    assert want.gather(2, got.sequences[:, 6:, None]).isfinite().all()


@pytest.mark.parametrize(
    "sampling", [{}, {"do_sample": True, "temperature": 0.05, "seed": 1}], ids=["greedy", "sampled"]
)
def test_speculation_changes_no_token(sampling):
    # With few tokens to choose from, the reply repeats itself.
    settings = {"max_new_tokens": 80, "eos_token_id": None, "suppress_tokens": list(range(6, VOCABULARY)), **sampling}
    run = functools.partial(generate, llama(), prompts(1, 20), **settings)
    with counting() as plain:
        want = run(prompt_lookup_num_tokens=0)
    assert plain["generation.guessed_tokens"] == 0
    with counting() as looked_up:
        assert run().tolist() == want.tolist()
    with counting() as drafted:
        assert run(assistant_model=load("qwen3")).tolist() == want.tolist()
    assert looked_up["generation.accepted_tokens"] > 5 and looked_up["generation.steps"] < plain["generation.steps"]
    assert drafted["generation.guessed_tokens"] > drafted["generation.accepted_tokens"]


def test_an_assistant_that_is_right_saves_steps():
    tokens = prompts(1, 20)
    with counting() as grown:
        got = generate(llama(), tokens, 40, eos_token_id=None, assistant_model=load("llama"))
    assert got.tolist() == llama().generate(tokens, max_new_tokens=40, eos_token_id=None).tolist()
    assert grown["generation.accepted_tokens"] == grown["generation.guessed_tokens"] > 30


def test_wrong_settings():
    run = functools.partial(generate, llama(), prompts(2, 4), 4)
    penalty = [hf.RepetitionPenaltyLogitsProcessor(2.0)]
    for message, settings in {
        "num_beams cannot be 0": {"num_beams": 0},
        "num_return_sequences=3 needs": {"num_return_sequences": 3, "num_beams": 2},
        "early_stopping cannot be 'often'": {"num_beams": 2, "early_stopping": "often"},
        "cannot bias or ban the token 1000": {"bad_words_ids": [[3, 1000]]},
        "bad_words_ids cannot have an empty": {"bad_words_ids": [[]]},
        "list of allowed tokens is empty": {"prefix_allowed_tokens_fn": lambda *_: []},
        "did not give": {"logits_processor": [lambda ids, scores: scores[:1]]},
        "Pass repetition_penalty=None": {"logits_processor": penalty, "repetition_penalty": 1.2},
        "need the tokenizer": {"stop_strings": ["a"]},
        "cannot honour output_attentions": {"return_dict_in_generate": True, "output_attentions": True},
    }.items():
        with pytest.raises(ValueError, match=message):
            run(**settings)


@pytest.mark.parametrize("length", [1, 7, 600])
def test_inputs_embeds(length):
    model, tokens = llama(), left_padded(3, length) if length > 1 else prompts(3, 1)
    given = {"inputs_embeds": torch.randn(3, length, model.config.hidden_size), "attention_mask": tokens != 0} | FREE
    by_length = {"prefix_allowed_tokens_fn": lambda _, ids: list(range(3 + len(ids), 40))}
    for settings in ({}, {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.5}, by_length):
        assert generate(model, **given, **settings).tolist() == model.generate(**given, **settings).tolist()
    assert generate(model, tokens, **given).tolist() == model.generate(tokens, **given).tolist()
    with pytest.raises(ValueError, match=r"inputs_embeds must be torch.float32\[batch, tokens, "):
        generate(model, inputs_embeds=given["inputs_embeds"][..., 1:])
