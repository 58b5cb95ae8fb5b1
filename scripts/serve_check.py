"""`serve_check.py FUSEE FOLDER`: asks that command's server, over the folder's files, what the libraries are asked."""

import json
import subprocess
import sys
from typing import Any

import numpy as np
import openai
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

CHAT, EMBEDDING = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = ["Crème brûlée à Zürich", "Repeat these emoji: 🙂🦜🪐 東京", "far beyond the length " * 200]
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_large": {"type": "boolean"}},
    "required": ["city", "is_large"],
    "additionalProperties": False,
}


def check_chat(client: Any) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(CHAT)
    model = hf.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    for text in _TEXTS:
        messages = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=48)[0, inputs["input_ids"].shape[1] :]
        want, request = tokenizer.decode(tokens, skip_special_tokens=True), {"messages": messages, "max_tokens": 48}
        assert client.chat.completions.create(model="chat", **request).choices[0].message.content == want
        chunks = client.chat.completions.create(model="chat", stream=True, **request)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == want
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": _SCHEMA}}
    reply = client.chat.completions.create(model="chat", messages=messages, response_format=wanted)
    assert [*map(type, json.loads(reply.choices[0].message.content).values())] == [str, bool]


def check_embeddings(client: Any) -> None:
    got = [each.embedding for each in client.embeddings.create(model="minilm", input=_TEXTS).data]
    np.testing.assert_allclose(got, SentenceTransformer(EMBEDDING, device="cpu").encode(_TEXTS), atol=1e-5)


if __name__ == "__main__":
    words = [sys.argv[1], "serve", "chat.fusee", "minilm.fusee", "--port", "0"]
    with subprocess.Popen(words, cwd=sys.argv[2], stderr=subprocess.PIPE, text=True, env={}) as server:
        try:
            assert server.stderr and (line := server.stderr.readline()).startswith("Serving"), line
            for check in (check_chat, check_embeddings):
                check(openai.OpenAI(base_url=line.split()[-1], api_key="none"))
        finally:
            server.terminate()
