"""`make soak`: the real models under mixed load, and under requests that schemathesis makes from `/openapi.json`."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import random
import socket
import statistics
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
import transformers as hf
from agreement import cpu_only, needs_fusee, whole_build
from shipping import command
from test_models import MINILM
from test_server import RERANKER, SMOLLM2, TEXTS, ask, metric, serving

import fusee

SECONDS = float(os.environ.get("SOAK_SECONDS", 0))
pytestmark = [needs_fusee, cpu_only, whole_build, pytest.mark.skipif(not SECONDS, reason="`make soak` runs it")]
PERSON = {
    "type": "object",
    "properties": {"age": {"enum": [7, 70]}},
    "required": ["age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    for name, checkpoint in {"minilm": MINILM, "rank": RERANKER}.items():
        command("build", checkpoint, "--quantize=int8", "--target=native", "-o", folder / f"{name}.fusee")
    return [*folder.iterdir()]


@pytest.fixture
def server(request, encoders, tmp_path):
    """Its parameter is the chat model's context."""
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32", max_position_embeddings=request.param)
    options = {"tokenizer": hf.AutoTokenizer.from_pretrained(SMOLLM2), "quantize": "int4", "target": "native"}
    fusee.export(model, path=tmp_path / "chat.fusee", task="generate", **options)
    with serving(tmp_path / "chat.fusee", *encoders) as running:
        yield running
        running.process.terminate()
        assert (running.process.wait(150), running.process.stderr.read()) == (0, "")


def chat_about(draw):
    words = " ".join(str(draw.random()) for _ in range(draw.randint(1, 8)))
    return {"messages": [{"role": "user", "content": f"Tell a story about {words}"}], "max_tokens": draw.randint(1, 24)}


def sound_requests(server):
    """Each sends one, and checks its answer."""
    vectors = [x.embedding for x in server.client.embeddings.create(model="minilm", input=TEXTS).data]

    def embed(draw):
        chosen = draw.choices(range(len(TEXTS)), k=draw.randint(1, 12))
        got = server.client.embeddings.create(model="minilm", input=[TEXTS[number] for number in chosen]).data
        assert all(np.dot(x.embedding, vectors[number]) > 0.999 for x, number in zip(got, chosen, strict=True))

    def rerank(draw):
        documents = [str(draw.random()), "Zürich is a city in Switzerland."]
        status, text = ask(server, "/v1/rerank", {"query": "Where is Zürich?", "documents": documents})
        assert status == 200 and json.loads(text)["results"][0]["index"] == 1

    def stream(draw):
        chunks = [*server.client.chat.completions.create(model="chat", stream=True, **chat_about(draw))]
        assert chunks[-1].choices[0].finish_reason in ("stop", "length")

    def sample(draw):
        body = chat_about(draw) | {"n": 2, "temperature": 1, "logprobs": True}
        assert all(x.logprobs.content for x in server.client.chat.completions.create(model="chat", **body).choices)

    def follow_schema(draw):
        wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
        body = chat_about(draw) | {"max_tokens": 40, "response_format": wanted}
        reply = server.client.chat.completions.create(model="chat", **body)
        assert json.loads(reply.choices[0].message.content)["age"] in (7, 70)

    return [embed, embed, rerank, stream, sample, follow_schema]


def unsound_requests(server):
    def garble(draw):
        text = json.dumps({"model": "none"} | chat_about(draw)).encode()
        place = draw.randrange(len(text))
        assert ask(server, "/v1/chat/completions", text[:place] + draw.randbytes(draw.randint(1, 9)))[0] in (400, 404)

    def hang_up(draw):
        """Within the head, within the body, or during the answer, and politely or not."""
        path, body = draw.choice(
            [
                ("/v1/chat/completions", chat_about(draw) | {"max_tokens": 4000, "stream": draw.random() < 0.5}),
                ("/v1/embeddings", {"input": TEXTS * 100}),
            ]
        )
        text = json.dumps(body)
        head = (
            f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(text)}"
        )
        whole = f"{head}\r\n\r\n{text}".encode()
        with socket.create_connection(("127.0.0.1", server.port)) as connection, contextlib.suppress(ConnectionError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", draw.randint(0, 1), 0))
            connection.sendall(draw.choice([whole, whole, whole[: draw.randrange(len(whole))], draw.randbytes(99)]))
            time.sleep(draw.random() / 5)

    return [garble, hang_up, hang_up]


@pytest.mark.parametrize("server", [8192], indirect=True)
def test_mixed_load_leaves_memory_flat(server):
    kinds, end = sound_requests(server) + unsound_requests(server), time.monotonic() + SECONDS

    def client(seed):
        draw = random.Random(seed)
        for count in itertools.count():
            if time.monotonic() > end:
                return count
            draw.choice(kinds)(draw)

    megabytes = []
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(client, seed) for seed in range(12)]
        while concurrent.futures.wait(clients, SECONDS / 100).not_done:
            megabytes.append(metric(server, "process_resident_memory_bytes") / 1e6)
    fifths = [statistics.median(part) for part in np.array_split(megabytes, 5)]
    print(f"{sum(each.result() for each in clients)} requests; MB in each fifth of the time: {np.round(fifths)}")
    # The first part fills the caches of prefixes and of words.
    assert fifths[-1] < 1.01 * fifths[2]
    while metric(server, "fusee_requests_in_hand") > 0:
        time.sleep(0.1)
    assert 'status="500"' not in ask(server, "/metrics")[1]


# Its prompts are noise, to which a reply fills the context.
@pytest.mark.parametrize("server", [80], indirect=True)
def test_schemathesis_finds_nothing(server, tmp_path):
    words = [
        "run",
        f"http://127.0.0.1:{server.port}/openapi.json",
        "--seed=0",
        "--max-examples=300",
        "--request-timeout=120",
    ]
    # A description cannot say which models, tokens and schemas there are, so a request that fits it may be refused.
    words += ["--exclude-checks=positive_data_acceptance"]
    assert subprocess.call([sys.executable, "-m", "schemathesis.cli", *words], cwd=tmp_path) == 0
