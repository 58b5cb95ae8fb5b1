"""`fusee build` from a name or a folder, `fusee run --text`, and `fusee serve` through OpenAI's own client."""

import concurrent.futures
import contextlib
import http.client
import json
import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from agreement import cpu_only, needs_fusee, whole_build
from shipping import COMMAND, command, inspected
from test_models import MINILM, scrambled
from test_runtime_library import output_of, project  # noqa: F401

import fusee

openai = pytest.importorskip("openai")
pytestmark = [needs_fusee, cpu_only, whole_build, pytest.mark.usefixtures("no_grad")]
# OpenAI's client says that of `/v1/completions`.
pytestmark.append(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Crème brûlée à Zürich", " 🙂 東京 [SEP]\n", "", "far beyond the length " * 200]
HELLO = [{"role": "user", "content": "Grüß dich 🙂"}]
CONTEXT = 4000


@contextlib.contextmanager
def serving(*words):
    with subprocess.Popen([COMMAND, "serve", *words, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving"), line + process.stderr.read()
            url = line.split()[-1]
            port = int(url.removesuffix("/v1").rpartition(":")[2])
            yield SimpleNamespace(
                process=process, port=port, client=openai.OpenAI(base_url=url, api_key="k", max_retries=0)
            )
        finally:
            process.kill()


def ask(server, path, body=None, **headers):
    """The status and the body."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST" if body else "GET", path, data, {"content-type": "application/json"} | headers)
        response = connection.getresponse()
        assert not any(name.lower().startswith("access-control") for name in response.headers)
        return response.status, response.read().decode()


def metric(server, name):
    lines = ask(server, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A seeded Llama with SmolLM2's tokeniser, which `fusee build` takes from a folder."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), hf.AutoTokenizer.from_pretrained(SMOLLM2)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = hf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, eos_token_id=2, **sizes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = scrambled(hf.LlamaForCausalLM(config))
    for part in (model, tokenizer):
        part.save_pretrained(folder / "chat")
    assert "It differs from eager by" in command("build", "chat", "--target=native", cwd=folder)
    return SimpleNamespace(model=model, tokenizer=tokenizer, path=folder / "chat.fusee")


@pytest.fixture(scope="module")
def server(chat):
    with serving(chat.path) as running:
        yield running


def eager_reply(chat, count, messages=HELLO):
    inputs = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    done = chat.model.generate(**inputs, max_new_tokens=count, return_dict_in_generate=True, output_logits=True)
    length = inputs["input_ids"].shape[1]
    return chat.tokenizer.decode(done.sequences[0, length:], skip_special_tokens=True), length, torch.cat(done.logits)


def streamed(server, **settings):
    chunks = [*server.client.chat.completions.create(model="chat", messages=HELLO, stream=True, **settings)]
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices], chunks


def test_replies_are_those_of_transformers(chat, server):
    text, length, logits = eager_reply(chat, 40)
    reply = server.client.chat.completions.create(
        model="chat", messages=HELLO, max_tokens=40, logprobs=True, top_logprobs=3
    )
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.prompt_tokens) == (text, "length", length)
    scores = [[other.logprob for other in token.top_logprobs] for token in choice.logprobs.content]
    np.testing.assert_allclose(scores, logits.log_softmax(1).topk(3).values, atol=1e-4)
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode(errors="replace") == text

    pieces, chunks = streamed(server, max_tokens=40, top_p=1, tools=[], stream_options={"include_usage": True})
    assert "".join(pieces) == text and len(pieces) > 20 and chunks[-1].usage.total_tokens == length + 40
    pieces, chunks = streamed(server, max_tokens=40, stop=["never", stop := text[30:45]])
    assert "".join(pieces) == text[: text.index(stop)] and chunks[-1].choices[0].finish_reason == "stop"
    assert command("run", chat.path, "--text", HELLO[0]["content"], "--max-tokens", 40) == text + "\n"

    messages = [*HELLO, choice.message.model_dump(), {"role": "user", "content": [{"type": "text", "text": "Go on"}]}]
    later = server.client.chat.completions.create(model="chat", messages=messages, max_completion_tokens=9)
    plain = [*HELLO, {"role": "assistant", "content": text}, {"role": "user", "content": "Go on"}]
    assert later.choices[0].message.content == eager_reply(chat, 9, plain)[0]


def test_completions_and_samples(chat, server):
    prompts = ["Once upon", "Ça va"]
    for prompt, choice in zip(
        prompts, server.client.completions.create(model="chat", prompt=prompts).choices, strict=True
    ):
        tokens = chat.tokenizer(prompt, return_tensors="pt")
        assert prompt + choice.text == chat.tokenizer.decode(chat.model.generate(**tokens, max_new_tokens=16)[0])
    sample = lambda: [
        x.text for x in server.client.completions.create(model="chat", prompt=[5], n=3, temperature=1.5, seed=1).choices
    ]
    assert sample() == sample() and len(set(sample())) == 3


def test_a_schema_is_kept_and_a_stream_splits_no_character(server):
    properties = {
        "mood": {"enum": ["🙂🦜 très 東京", "🫠🪐 öde"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    }
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    for seed in range(4):
        wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
        pieces, chunks = streamed(server, response_format=wanted, temperature=1, seed=seed)
        found = json.loads("".join(pieces))
        assert found["mood"] in properties["mood"]["enum"] and 1 <= found["age"] <= 99
        assert chunks[-1].choices[0].finish_reason == "stop"
    wanted["json_schema"]["schema"] = {"const": "<|im_end|>"}
    assert "".join(streamed(server, response_format=wanted)[0]) == '"<|im_end|>"'


def test_c_reads_what_the_file_carries(chat, project):  # noqa: F811
    line = output_of(project / "chat", chat.path).splitlines()[0]
    assert json.loads(line.removeprefix("task: "))["max_tokens"] == CONTEXT


def test_what_the_server_refuses(server):
    schema = lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    for status, words, change in [
        (404, "This server has: chat", {"model": "gpt-4"}),
        (400, "unknown field `functions`", {"functions": []}),
        (400, "tools", {"tools": [{}]}),
        (400, "frequency_penalty", {"frequency_penalty": 0.5}),
        (400, "context_length_exceeded", {"max_tokens": CONTEXT}),
        (400, "context_length_exceeded", {"messages": [{"role": "user", "content": "so " * CONTEXT}]}),
        (400, "must be tokens", {"logit_bias": {"999999": 1}}),
        (400, "cannot be followed", schema({"type": "nothing"})),
        (400, "A schema may have", schema({"const": "x" * 70000})),
    ]:
        found, text = ask(server, "/v1/chat/completions", {"messages": HELLO} | change)
        assert found == status and words in text and json.loads(text)["error"]["type"] == "invalid_request_error"
    deep = '{"response_format": {"json_schema": {"schema": {"a": ' + "[" * 100_000
    for body in ("{", b'{"prompt": "\xff"}', '{"prompt": "\\ud800"}', deep, {"prompt": [1, "a"]}, {"prompt": [2**70]}):
        assert ask(server, "/v1/completions", body)[0] == 400
    assert ask(server, "/v1/completions", "{}", **{"content-length": str(1 << 30)})[0] == 413
    assert ask(server, "/v1/completions", "{}", **{"content-type": "text/plain"})[0] == 415
    assert [ask(server, "/health", host=host)[0] for host in ("localhost:1", "[::1]:1", "evil.test")] == [200, 200, 403]
    assert "/v1/rerank" in json.loads(ask(server, "/openapi.json")[1])["paths"] and ask(server, "/none")[0] == 404


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_hangs_up_is_cancelled(server, streams):
    left = 'fusee_requests_total{path="/v1/completions",status="499"}'
    before, body = metric(server, left), {"prompt": "Hi", "max_tokens": CONTEXT - 9, "n": 16, "stream": streams}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
        while metric(server, "fusee_requests_in_hand") == 0:
            time.sleep(0.01)
        # It reads nothing, and another is answered all the same.
        assert ask(server, "/v1/completions", {"prompt": "Hi"})[0] == 200
    while metric(server, "fusee_requests_in_hand") > 0:
        time.sleep(0.01)
    assert metric(server, left) == before + 1


def test_keys_and_sigterm(chat):
    assert "FUSEE_API_KEY" in command("serve", chat.path, "--host", "0.0.0.0", status=5)
    with serving(chat.path, "--api-key", "k") as server:
        assert (ask(server, "/v1/models")[0], ask(server, "/health")[0]) == (401, 200)
        assert [model.id for model in server.client.models.list()] == ["chat"]
        settings = {"max_tokens": 1500, "logit_bias": {"2": -100}, "stream_options": {"include_usage": True}}
        chunks = server.client.completions.create(model="chat", prompt="a secret", stream=True, **settings)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert [*chunks][-1].usage.completion_tokens == 1500
        assert (server.process.wait(30), server.process.stderr.read()) == (0, "")


def test_embeddings_are_those_of_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu", prompts={"query": "query: "})
    fusee.export(model, path=tmp_path / "minilm.fusee", task="embed", target="native")
    shown = inspected(tmp_path / "minilm.fusee")
    assert (shown["task"]["max_tokens"], set(shown["attachments"])) == (256, {"task.json", "tokenizer.json"})
    want = model.encode(TEXTS)
    with serving(tmp_path / "minilm.fusee") as server, concurrent.futures.ThreadPoolExecutor(16) as pool:
        embed = lambda texts, **own: [
            x.embedding for x in server.client.embeddings.create(model="minilm", input=texts, **own).data
        ]
        np.testing.assert_allclose(embed(TEXTS * 5, encoding_format="float"), np.tile(want, (5, 1)), atol=1e-5)
        got = embed(TEXTS, extra_body={"prompt_name": "query"})
        np.testing.assert_allclose(got, model.encode(TEXTS, prompt_name="query"), atol=1e-5)
        np.testing.assert_allclose([x for (x,) in pool.map(embed, TEXTS * 16)], np.tile(want, (16, 1)), atol=1e-5)
        assert metric(server, "fusee_batch_rows_count") < 64
        assert ask(server, "/v1/embeddings", {"input": "a", "dimensions": 5})[0] == 400
    np.testing.assert_allclose(
        json.loads(command("run", tmp_path / "minilm.fusee", "--text", TEXTS[0])), want[0], atol=1e-5
    )


@pytest.mark.slow
def test_a_reranker_from_its_name(tmp_path):
    from sentence_transformers import CrossEncoder

    command("build", RERANKER, "-o", tmp_path / "rank.fusee", "--target=native")
    want = CrossEncoder(RERANKER, device="cpu").rank("Where is Zürich?", TEXTS)
    with serving(tmp_path / "rank.fusee") as server:
        got = json.loads(ask(server, "/v1/rerank", {"query": "Where is Zürich?", "documents": TEXTS})[1])["results"]
    assert [x["index"] for x in got] == [x["corpus_id"] for x in want]
    np.testing.assert_allclose([x["relevance_score"] for x in got], [x["score"] for x in want], atol=1e-4)
