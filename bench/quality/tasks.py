"""For each checkpoint: the calls to make, and how to judge their answers against those in fp32."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

from bench.files import exports_folder
from bench.language import models
from bench.quality import corpus

Call = dict[str, Any]
Figures = dict[str, float]

PASSAGES_PER_QUERY = 10
_PADDED_TEXT = {0: "batch", 1: "length"}


@dataclass(frozen=True)
class Task:
    load: Callable[[], torch.nn.Module]
    calls: list[Call]
    #: Calls on other inputs, for the option `calibration`.
    calibration: list[Call]
    #: Takes what a call returned, and the call.
    answer: Callable[[Any, Call], Tensor]
    #: Takes the answers, and those in fp32.
    judge: Callable[[Iterable[Tensor], list[Tensor]], Figures]
    dynamic_dims: dict[str, Any] = field(default_factory=dict)
    formats: tuple[str, ...] = ("int8",)


def cache_path(name: str, calls: list[Call]) -> Path:
    """For what was computed from these calls."""
    inputs = b"".join(x.numpy().tobytes() for call in calls for x in call.values() if torch.is_tensor(x))
    (folder := exports_folder() / "quality").mkdir(parents=True, exist_ok=True)
    return folder / f"{name}-{hashlib.sha256(inputs).hexdigest()[:8]}"


def embedding(checkpoint: str) -> Task:
    tokenize = partial(_tokenized, hf.AutoTokenizer.from_pretrained(checkpoint))

    def batches(texts: list[str]) -> list[Call]:
        ordered = sorted(texts, key=len)
        return [tokenize(ordered[start : start + 16]) for start in range(0, len(ordered), 16)]

    def pooled(outputs: Any, call: Call) -> Tensor:
        return (outputs.last_hidden_state * call["attention_mask"][..., None]).sum(1)

    def judge(answers: Iterable[Tensor], exact: list[Tensor]) -> Figures:
        cosines = F.cosine_similarity(torch.cat(list(answers)).double(), torch.cat(exact).double())
        return {"sentences": len(cosines), "least cosine": cosines.min().item(), "mean cosine": cosines.mean().item()}

    sentences = corpus.sentences()
    calls, others = batches(sentences), [each for each in corpus.passages()[1::20] if each not in sentences]
    load = partial(hf.AutoModel.from_pretrained, checkpoint)
    return Task(load, calls, batches(others[:64]), pooled, judge, dict.fromkeys(calls[0], _PADDED_TEXT))


def reranking(checkpoint: str) -> Task:
    """As in a search engine, a query's passages come from a first search, so that several are plausible."""
    tokenize = partial(_tokenized, hf.AutoTokenizer.from_pretrained(checkpoint))
    passages = corpus.passages()
    best_passages = corpus.searcher(passages)

    def search(query: str) -> Call:
        return tokenize([query] * PASSAGES_PER_QUERY, best_passages(query, PASSAGES_PER_QUERY))

    calls = [search(query) for query in corpus.queries()]
    others = [search(" ".join(passage.split()[:8])) for passage in passages[:: len(passages) // 8]]
    load = partial(hf.AutoModelForSequenceClassification.from_pretrained, checkpoint)
    judge = partial(_judge_choices, "queries")
    return Task(load, calls, others, lambda outputs, _: outputs.logits.T, judge, dict.fromkeys(calls[0], _PADDED_TEXT))


def classification(checkpoint: str) -> Task:
    """Random crops of scikit-learn's two photographs."""
    import timm
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    name = checkpoint.removeprefix("timm/")
    settings: Any = timm.get_pretrained_cfg(name)
    crop = v2.Compose(
        [
            v2.RandomResizedCrop(settings.input_size[1:]),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(settings.mean, settings.std),
        ]
    )
    photographs = [torch.tensor(each).permute(2, 0, 1) for each in load_sample_images().images]
    torch.manual_seed(0)
    calls = [{"x": torch.stack([crop(each) for each in 4 * photographs]).contiguous()} for _ in range(28)]
    load = partial(timm.create_model, name, pretrained=True)
    return Task(load, calls[:25], calls[25:], lambda logits, _: logits, partial(_judge_choices, "images"), {"x": []})


def language(checkpoint: str) -> Task:
    """It is judged on Python's language reference, and calibrated on text about other things."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint)

    def excerpts(text: str, count: int = 16, length: int = 256) -> list[Call]:
        tokens = tokenizer(" ".join(text.split()), return_tensors="pt", verbose=False).input_ids[0]
        rows = tokens[: len(tokens) // length * length].view(-1, 1, length)
        return [{"input_ids": row.clone(), "use_cache": False} for row in rows[:: len(rows) // count][:count]]

    def judge(answers: Iterable[Tensor], exact: list[Tensor]) -> Figures:
        sums = torch.zeros(3)
        for logits, exact_logits, call in zip(answers, exact, calls, strict=True):
            ours, theirs = logits.log_softmax(-1), exact_logits.log_softmax(-1)
            divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
            losses = [F.nll_loss(each[:-1], call["input_ids"][0, 1:]) for each in (ours, theirs)]
            sums += torch.stack([divergence, *losses])
        means = sums / len(calls)
        return {"KL": means[0].item(), "perplexity": means[1].exp().item(), "in fp32": means[2].exp().item()}

    calls, others = excerpts(corpus.language_reference()), excerpts(corpus.dataset_descriptions())
    load = partial(hf.AutoModelForCausalLM.from_pretrained, checkpoint, dtype=torch.float32)
    return Task(load, calls, others, lambda outputs, _: outputs.logits[0], judge, {"input_ids": []}, ("int8", "int4"))


def _tokenized(tokenizer: Any, *texts: list[str]) -> Call:
    return dict(tokenizer(*texts, padding=True, truncation=True, max_length=256, return_tensors="pt"))


def _judge_choices(rows: str, answers: Iterable[Tensor], exact: list[Tensor]) -> Figures:
    scores, exact_scores = torch.cat(list(answers)), torch.cat(exact)
    return {
        rows: len(scores),
        "same best": (scores.argmax(1) == exact_scores.argmax(1)).double().mean().item(),
        "relative error": ((scores - exact_scores).norm() / exact_scores.norm()).item(),
    }


TASKS: dict[str, tuple[Callable[[str], Task], str]] = {
    "minilm": (embedding, "sentence-transformers/all-MiniLM-L6-v2"),
    "mpnet": (embedding, "sentence-transformers/all-mpnet-base-v2"),
    "cross-encoder": (reranking, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "resnet18": (classification, "timm/resnet18.a1_in1k"),
    "efficientnet": (classification, "timm/efficientnet_b0.ra_in1k"),
    "smollm2": (language, models.CHECKPOINT),
}
