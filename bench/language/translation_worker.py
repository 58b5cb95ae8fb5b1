"""One engine with one encoder-decoder: `python -m bench.language.translation_worker ENGINE MODEL FORMAT THREADS`.

Every reply has a fixed length, so that the engines do the same work even where their tokens differ.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf

from bench.files import completed
from bench.language.models import FOLDER, PASSAGE
from bench.process import serve

CHECKPOINTS = {"t5-small": "google-t5/t5-small", "whisper-tiny": "openai/whisper-tiny"}
_WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_SAMPLES_PER_SECOND = 16000


def texts(source: str, batch: int) -> list[str]:
    if source == "passage":
        return [f"summarize: {PASSAGE}"] * batch
    sentences = PASSAGE.split(". ")
    return [f"translate English to German: {sentences[row % len(sentences)]}." for row in range(batch)]


def features(name: str, batch: int) -> Any:
    """Of 30 s of gliding tones. The time taken does not depend on what is heard."""
    seconds = np.arange(30 * _SAMPLES_PER_SECOND) / _SAMPLES_PER_SECOND
    clips = [np.sin((90 + 40 * row) * seconds * (9 + np.sin(7 * seconds))) / 4 for row in range(batch)]
    extractor = hf.AutoFeatureExtractor.from_pretrained(CHECKPOINTS[name])
    return extractor(clips, sampling_rate=_SAMPLES_PER_SECOND, return_tensors="np").input_features


class Engine:
    def __init__(self, name: str) -> None:
        self.name, self.tokenizer = name, hf.AutoTokenizer.from_pretrained(CHECKPOINTS[name])

    def call_for(self, source: str, batch: int, beams: int, tokens: int) -> Callable[[], list[Any]]:
        """The call gives each row's new tokens."""
        raise NotImplementedError

    def milliseconds(self, source: str, batch: int, beams: int, tokens: int) -> float:
        call = self.call_for(source, batch, beams, tokens)
        start = time.perf_counter()
        replies = call()
        taken = time.perf_counter() - start
        if (lengths := [len(reply) for reply in replies]) != [tokens] * batch:
            raise RuntimeError(f"the replies have {lengths} tokens, not {tokens}")
        return 1e3 * taken


class Fusee(Engine):
    def __init__(self, name: str, form: str, threads: int) -> None:
        super().__init__(name)
        torch.set_num_threads(threads)
        auto = hf.AutoModelForSpeechSeq2Seq if name.startswith("whisper") else hf.AutoModelForSeq2SeqLM
        self._model = auto.from_pretrained(CHECKPOINTS[name], dtype=torch.float32).eval()
        self._options: Any = {"fallback": False} | ({"freeze": True} if form == "fp32" else {"quantize": form})

    def call_for(self, source: str, batch: int, beams: int, tokens: int) -> Callable[[], list[Any]]:
        import fusee

        # A reply that is forced to go on repeats itself, and speculation would gain from that.
        settings: dict[str, Any] = {
            "num_beams": beams,
            "max_new_tokens": tokens,
            "min_new_tokens": tokens,
            "prompt_lookup_num_tokens": 0,
        }
        if source == "audio":
            inputs: Any = {"input_features": torch.from_numpy(features(self.name, batch)), "language": "en"}
            settings["force_unique_generate_call"] = True
        else:
            inputs = self.tokenizer(texts(source, batch), padding=True, return_tensors="pt")
        start = len(_WHISPER_PROMPT) if source == "audio" else 1
        return lambda: fusee.generate(self._model, **inputs, **settings, **self._options)[:, start:].tolist()


class CTranslate2(Engine):
    """With several replicas, each has one thread and takes its share of a batch."""

    def __init__(self, name: str, form: str, threads: int, replicas: int) -> None:
        import ctranslate2

        super().__init__(name)
        torch.set_num_threads(1)
        if not (folder := FOLDER / f"{name}-ctranslate2").exists():
            with completed(folder) as part:
                ctranslate2.converters.TransformersConverter(CHECKPOINTS[name]).convert(str(part), force=True)
        kind = ctranslate2.models.Whisper if name.startswith("whisper") else ctranslate2.Translator
        self._as_storage, self._replicas = ctranslate2.StorageView.from_array, replicas
        self._model = kind(
            str(folder),
            compute_type={"fp32": "float32"}.get(form, form),
            inter_threads=replicas,
            intra_threads=threads // replicas,
        )

    def call_for(self, source: str, batch: int, beams: int, tokens: int) -> Callable[[], list[Any]]:
        share = -(-batch // self._replicas)
        if source == "audio":
            clips = features(self.name, batch)
            return lambda: self._transcribe([clips[i : i + share] for i in range(0, batch, share)], beams, tokens)
        rows = [self.tokenizer.convert_ids_to_tokens(ids) for ids in self.tokenizer(texts(source, batch)).input_ids]
        settings: dict[str, Any] = {"beam_size": beams, "max_batch_size": share, "min_decoding_length": tokens}
        return lambda: [
            x.hypotheses[0] for x in self._model.translate_batch(rows, max_decoding_length=tokens, **settings)
        ]

    def _transcribe(self, parts: list[Any], beams: int, tokens: int) -> list[Any]:
        # It gives the reply half of `max_length`.
        settings: dict[str, Any] = {
            "beam_size": beams,
            "max_length": 2 * tokens,
            "suppress_tokens": [-1, self.tokenizer.eos_token_id],
        }
        pending = [
            self._model.generate(self._as_storage(part), [_WHISPER_PROMPT] * len(part), asynchronous=True, **settings)
            for part in parts
        ]
        return [each.result().sequences_ids[0] for part in pending for each in part]


def make_engine(engine: str, name: str, form: str, threads: str) -> object:
    if engine == "fusee":
        return Fusee(name, form, int(threads))
    return CTranslate2(name, form, int(threads), int(threads) if engine.endswith("replicas") else 1)


if __name__ == "__main__":
    serve(lambda: make_engine(*sys.argv[1:]))
