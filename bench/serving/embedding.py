"""Embeds real paragraphs over HTTP, beside the same server over ONNX Runtime."""

import base64
import contextlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bench.answers import USABLE_COSINE
from bench.engines import ENGINES
from bench.process import in_child
from bench.quality import corpus
from bench.serving.clients import CLIENTS
from bench.serving.servers import FUSEE, Server, built, race, show_heading, started
from bench.text.__main__ import prepare
from bench.text.jobs import JOBS
from fusee._text.encoder import Encoder
from fusee._text.task_file import TaskFile

CHECKPOINT = JOBS["embedding"].checkpoint
_PEERS = {"f32": "onnxruntime", "int8": "onnxruntime-int8"}
_PEERS_BATCH_SIZES = (1, 2, 4)
_TEXTS = 768


def _exports() -> Path:
    return prepare("embedding", list(_PEERS)).files.folder


def _embed(server: Server, texts: list[str], size: int) -> tuple[float, np.ndarray]:
    """In the encoding that OpenAI's client asks for."""
    bodies = [{"input": texts[start : start + size], "encoding_format": "base64"} for start in range(0, _TEXTS, size)]
    seconds, answers = server.post_all("/v1/embeddings", bodies)
    vectors = [base64.b64decode(each["embedding"]) for answer in answers for each in json.loads(answer)["data"]]
    return len(texts) / seconds, np.stack([np.frombuffer(vector, np.float32) for vector in vectors])


def _rate(server: Server, texts: list[str], size: int, _: int) -> float:
    return _embed(server, texts, size)[0]


def _engine_alone(path: Path, texts: list[str]) -> Callable[[int], float]:
    """The file's calls on tokens that are ready, with a text of each client in a batch."""
    encoder = Encoder(TaskFile.read(path))
    batches = [encoder.padded(encoder.rows_of(texts[start : start + CLIENTS])) for start in range(0, _TEXTS, CLIENTS)]

    def rate(_: int) -> float:
        start = time.perf_counter()
        for batch in batches:
            encoder.model_on(encoder.threads)(**batch)
        return len(texts) / (time.perf_counter() - start)

    return rate


def run(cores: int, rounds: int) -> None:
    exports, passages = in_child(_exports), corpus.passages()
    texts = [passages[len(passages) * number // _TEXTS] for number in range(_TEXTS)]
    show_heading("MiniLM, texts/s")
    for form, peer in _PEERS.items():
        path = built(CHECKPOINT, form)
        with contextlib.ExitStack() as stack:
            servers = {"fusee": stack.enter_context(started("fusee", FUSEE, "serve", path))}
            want = _embed(servers["fusee"], texts, 1)[1]
            for size in _PEERS_BATCH_SIZES:
                words = ["-m", "bench.serving.onnx_server", path, exports / str(ENGINES[peer].product), cores, size]
                servers[f"{peer} by {size}"] = server = stack.enter_context(started(peer, sys.executable, *words))
                if (_embed(server, texts, 1)[1] * want).sum(1).mean() < USABLE_COSINE:
                    sys.exit(f"bench: Fusee's embeddings differ from those of {peer}")
            alone = {"engine": _engine_alone(path, texts)}
            for size in (1, 16):
                rates = {name: partial(_rate, server, texts, size) for name, server in servers.items()}
                race(f"{form}, {size} in a request", alone | rates, rounds)
