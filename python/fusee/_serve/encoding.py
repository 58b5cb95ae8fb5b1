"""Answers `/v1/embeddings` and `/v1/rerank`."""

import asyncio
import base64
from collections.abc import Callable
from typing import Any

from fusee._serve import requests
from fusee._serve.workers import EncodingWorker
from fusee._text.encoder import Row
from fusee._text.task_file import Refusal

# Tokenising so many characters takes a few milliseconds. More would hold up the event loop.
_MOST_CHARACTERS_IN_LOOP = 16 << 10


def as_batch(given: Any, parameter: str, most: int) -> list[Any]:
    """OpenAI takes a text, a list of tokens, or a list of either."""
    kinds = {str} if isinstance(given, str) else set(map(type, given))
    batch = [given] if isinstance(given, str) or kinds == {int} else given
    if len(kinds) > 1:
        raise Refusal("Give texts, tokens, or lists of tokens, but not a mixture.", parameter)
    if len(batch) > most:
        raise Refusal(f"There are {len(batch)} inputs, but a request may have {most}.", parameter)
    return batch


async def _tokenized(characters: int, tokenize: Callable[[], list[Row]]) -> list[Row]:
    return tokenize() if characters <= _MOST_CHARACTERS_IN_LOOP else await asyncio.to_thread(tokenize)


def _usage(rows: list[Row]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(row.tokens) for row in rows))


async def embed(worker: EncodingWorker, name: str, request: requests.Embedding) -> dict[str, Any]:
    if request.dimensions not in (None, size := worker.file.task["dimensions"]):
        raise Refusal(f"This model's vectors have {size} dimensions.", "dimensions")
    inputs = as_batch(request.input, "input", requests.MOST_TEXTS)
    if isinstance(inputs[0], str):
        rows = await _tokenized(sum(map(len, inputs)), lambda: worker.encoder.rows_of(inputs, request.prompt_name))
    elif request.prompt_name is not None:
        raise Refusal("A prompt goes with texts, and not with tokens.", "prompt_name")
    else:
        rows = [Row(worker.file.checked_tokens(tokens, "input"), []) for tokens in inputs]
    is_packed = request.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": base64.b64encode(x).decode() if is_packed else x.tolist()}
        for index, x in enumerate(await worker.run(rows))
    ]
    return {"object": "list", "model": name, "data": data, "usage": _usage(rows)}


async def rerank(worker: EncodingWorker, name: str, request: requests.Rerank) -> dict[str, Any]:
    # The query is tokenised anew for each document.
    characters = sum(len(request.query) + len(text) for text in request.documents)
    if characters > 2 * requests.MOST_BODY_BYTES:
        raise Refusal(f"The pairs have {characters} characters, but may have {2 * requests.MOST_BODY_BYTES}.", "query")
    rows = await _tokenized(characters, lambda: worker.encoder.rows_of_pairs(request.query, request.documents))
    scores = [float(score) for score in await worker.run(rows)]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n]
    ]
    return {"object": "list", "model": name, "results": results, "usage": _usage(rows)}
