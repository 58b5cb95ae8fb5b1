"""Whisper through `fusee.generate`, against `model.generate`."""

import functools

import pytest
import torch
import transformers as hf
from agreement import counting, needs_fusee
from test_generate import generate
from test_generated_architectures import build
from torch.utils._pytree import tree_leaves

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
FRAMES = 40


@functools.cache
def tiny_whisper():
    """Its special tokens are in the order of the real one's, and the timestamps follow them."""
    sizes = dict(num_mel_bins=10, max_source_positions=FRAMES // 2, max_target_positions=64, vocab_size=100)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = build("whisper", hf.AutoModelForSpeechSeq2Seq, **sizes, decoder_start_token_id=71)
    model.generation_config = hf.GenerationConfig(
        **dict(eos_token_id=70, pad_token_id=70, decoder_start_token_id=71, max_length=24, is_multilingual=True),
        lang_to_id={"<|en|>": 72, "<|de|>": 73, "<|fr|>": 74},
        task_to_id={"translate": 75, "transcribe": 76},
        **dict(prev_sot_token_id=77, no_timestamps_token_id=79, max_initial_timestamp_index=3),
        **dict(suppress_tokens=[5, 9, *range(71, 79)], begin_suppress_tokens=[11, 70]),
    )
    return model


def assert_same_result(model, features, **settings):
    want, got = model.generate(features, **settings), generate(model, input_features=features, **settings)
    if isinstance(want, dict):
        times = lambda result: [(float(x["start"]), float(x["end"])) for row in result["segments"] for x in row]
        assert times(got) == times(want)
        want, got = want["sequences"], got["sequences"]
    assert got.tolist() == want.tolist()
    return tree_leaves(got.tolist())


def test_languages_tasks_and_beams():
    model, features = tiny_whisper(), 3 * torch.randn(3, 10, FRAMES)
    kinds = [{}, {"language": "de", "task": "translate"}, {"num_beams": 3}, {"prompt_ids": torch.tensor([77, 3, 4])}]
    with counting() as grown:
        results = [tuple(assert_same_result(model, features, **settings)) for settings in kinds]
    assert len(set(results)) == len(kinds) and grown["generation.steps"] > 40


@pytest.mark.parametrize("conditions", [False, True])
def test_long_audio_with_timestamps(conditions):
    features, mask = 3 * torch.randn(2, 10, 130), torch.arange(130) < torch.tensor([[130], [70]])
    settings = {"return_timestamps": True, "return_segments": True, "condition_on_prev_tokens": conditions}
    assert max(assert_same_result(tiny_whisper(), features, attention_mask=mask, max_new_tokens=12, **settings)) >= 80


def test_what_it_refuses():
    with pytest.raises(ValueError, match="cannot honour return_token_timestamps"):
        generate(tiny_whisper(), torch.randn(1, 10, FRAMES), return_token_timestamps=True)
    with pytest.raises(ValueError, match="input_features must be floats"):
        generate(tiny_whisper(), torch.ones(1, 5, dtype=torch.int64))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"num_beams": 4, "language": "en"}, {"return_timestamps": True}], ids=str)
def test_whisper_tiny(settings):
    name, device = "openai/whisper-tiny", torch.empty(0).device
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32).to(device)
    seconds = torch.arange(64000, device="cpu") / 16000
    chirps = [(torch.sin(pitch * seconds * (9 + torch.sin(7 * seconds))) / 4).numpy() for pitch in (90, 200)]
    features = hf.AutoFeatureExtractor.from_pretrained(name)(chirps, sampling_rate=16000, return_tensors="pt")
    assert_same_result(model, features.input_features.to(device), max_new_tokens=30, **settings)
