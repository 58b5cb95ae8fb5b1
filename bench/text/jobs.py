"""For each job: a checkpoint with its head, and the tokenised requests that it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

from bench.architectures import Inputs
from bench.quality import corpus
from bench.quantize import CALIBRATION_CALLS

#: What the tokeniser takes for one request: its texts, or its queries and their passages.
Texts = tuple[list[str], ...]

_CALIBRATION_BATCH = 4


class Embedder(torch.nn.Module):
    """The masked mean of the tokens, normalised, as in sentence-transformers."""

    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.encoder = hf.AutoModel.from_pretrained(checkpoint)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None].to(tokens.dtype)
        return F.normalize((tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9), dim=1)


class Classifier(torch.nn.Module):
    """The logits of each text or pair of texts."""

    loader = "AutoModelForSequenceClassification"

    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.model = getattr(hf, self.loader).from_pretrained(checkpoint)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **segments).logits


class Tagger(Classifier):
    """The logits of each token."""

    loader = "AutoModelForTokenClassification"


def _places(items: int, count: int) -> list[int]:
    """The middles of `count` equal parts, so that no request is chosen by hand."""
    return [items * (2 * part + 1) // (2 * count) for part in range(count)]


def paragraphs(sizes: tuple[int, ...], passages: list[str]) -> list[Texts]:
    """Runs of consecutive paragraphs."""
    starts = _places(len(passages), len(sizes))
    return [(passages[start : start + size],) for start, size in zip(starts, sizes, strict=True)]


def searches(sizes: tuple[int, ...], passages: list[str]) -> list[Texts]:
    """Queries, each paired with the passages that a first search finds for it."""
    queries, search = corpus.queries(), corpus.searcher(passages)
    chosen = [queries[place] for place in _places(len(queries), len(sizes))]
    return [([query] * size, search(query, size)) for query, size in zip(chosen, sizes, strict=True)]


@dataclass(frozen=True)
class Job:
    checkpoint: str
    head: Callable[[str], torch.nn.Module]
    texts: Callable[[tuple[int, ...], list[str]], list[Texts]]
    #: The number of texts in each request. Together they take a peer a second or two on two cores.
    sizes: tuple[int, ...]
    max_tokens: int = 512

    @property
    def answers_each_token(self) -> bool:
        return self.head is Tagger

    def load(self) -> torch.nn.Module:
        return self.head(self.checkpoint).eval()

    def requests(self) -> tuple[list[Inputs], list[Inputs]]:
        """Those to time, and those to calibrate on, which have none of the same passages."""
        tokenizer, passages = hf.AutoTokenizer.from_pretrained(self.checkpoint), corpus.passages()
        timed = self.texts(self.sizes, passages)
        taken = {passage for request in timed for passage in request[-1]}
        others = self.texts((_CALIBRATION_BATCH,) * CALIBRATION_CALLS, [each for each in passages if each not in taken])
        return [self._tokenized(tokenizer, x) for x in timed], [self._tokenized(tokenizer, x) for x in others]

    def _tokenized(self, tokenizer: Any, texts: Texts) -> Inputs:
        batch = tokenizer(*texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        names = ["input_ids", "attention_mask", *(["token_type_ids"] if len(texts) == 2 else [])]
        return {name: batch[name] for name in names}


JOBS = {
    "embedding": Job("sentence-transformers/all-MiniLM-L6-v2", Embedder, paragraphs, (32,) * 4, 256),
    "reranking": Job("cross-encoder/ms-marco-MiniLM-L6-v2", Classifier, searches, (20, 50, 100)),
    "classifying": Job("distilbert/distilbert-base-uncased-finetuned-sst-2-english", Classifier, paragraphs, (16, 16)),
    "tagging": Job("dslim/bert-base-NER", Tagger, paragraphs, (8, 8)),
    "embedding-mpnet": Job("sentence-transformers/all-mpnet-base-v2", Embedder, paragraphs, (32, 32), 384),
}
DEFAULT_JOBS = ["embedding", "reranking", "classifying", "tagging"]
